from contextlib import nullcontext

import pytest
import torch

_IS_REAL = torch.cuda.is_available()


@pytest.fixture(scope="session")
def gpu():
    """`with gpu():` has a `cuda` device: this machine's own, or else the stand-in.

    Keywords such as `bf16=False` describe the stand-in, and leave a real card as it is.
    """
    if _IS_REAL:
        return lambda **card: nullcontext()
    from tests.gpu import standin

    return standin.cuda
