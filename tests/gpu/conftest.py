from contextlib import nullcontext

import pytest
import torch

_IS_REAL = torch.cuda.is_available()
# These start first, so that no worker is left with one of them after the other has finished.
_LONGEST = ("triton_compiled", "compiled_cuda", "emulated", "triton_interpreted", "compiled_rocm")


def pytest_collection_modifyitems(items):
    order = {f"test_{name}.py": i for i, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


@pytest.fixture(scope="session")
def gpu():
    """`with gpu():` has a `cuda` device: this machine's own, or else the stand-in.

    Keywords such as `bf16=False` describe the stand-in, and leave a real card as it is.
    """
    if _IS_REAL:
        return lambda **card: nullcontext()
    from tests.gpu import standin

    return standin.cuda
