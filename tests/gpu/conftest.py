from contextlib import nullcontext

import pytest
import torch

_IS_REAL = torch.cuda.is_available()


@pytest.fixture(scope="session")
def gpu():
    """`with gpu():` has a `cuda` device: this machine's own, or else the stand-in."""
    if _IS_REAL:
        return nullcontext
    from tests.gpu import standin

    return standin.cuda
