import pytest
import torch


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    original = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original)
