"""Which matrix products run in our CPU kernel, and which in torch's BLAS.

The rule depends on the processor and the dtypes, and never on a timing, so a run repeats.
"""

import functools

import torch
from torch import Tensor

from rl_engine.backends import extension
from rl_engine.backends.selection import forced
from rl_engine.ops.dispatch import traced

KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.float16
_PLAIN = Tensor, torch.nn.Parameter


def is_native(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether `out = a @ b` should run in `matmul_kernel`."""
    return (
        a.is_cpu
        and not traced()
        and extension.module is not None
        and beats_torch(a.dtype, b.dtype, out.dtype)
        and type(a) in _PLAIN
        and type(b) in _PLAIN
        and type(out) in _PLAIN
        and forced() != "torch"
    )


def has_faster_product(dtype: torch.dtype) -> bool:
    """Whether products of CPU matrices that are all of this dtype would run in `matmul_kernel`."""
    return extension.module is not None and forced() != "torch" and beats_torch(dtype, dtype, dtype)


@functools.cache
def beats_torch(a: torch.dtype, b: torch.dtype, out: torch.dtype) -> bool:
    """Whether our kernel is the faster on large matrices of these dtypes."""
    if not all(dtype in KERNEL_DTYPES for dtype in (a, b, out)):
        return False
    isa, traits = extension.module.isa(), extension.module.cpu_traits()  # type: ignore[union-attr]
    if a != torch.float32:
        # Without matrix instructions, torch multiplies 16-bit matrices more slowly than fp32 ones.
        has_unit = a == torch.bfloat16 and ("amx" in traits or "bfmmla" in traits)
        return isa != "portable" and not has_unit
    if isa not in ("avx2", "avx512"):
        return False  # Apple's BLAS has a matrix unit, and Arm's others are tuned for each core.
    # MKL is tuned for Intel's processors alone, but it takes no 16-bit weight.
    return "intel" not in traits or not a == b == out
