"""The fastest product of two matrices, with no gradient."""

import functools

import torch
from torch import Tensor

from rl_engine.backends.support import constant_when_traced
from rl_engine.ops.cpu_products import is_native
from rl_engine.ops.frozen_linear import slab_product
from rl_engine.ops.native import kernels


def product(
    a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False, alpha: float = 1.0
) -> Tensor:
    """Write `alpha * a @ b` to `out`, or with `add` add it to `out`, and return `out`.

    `a` is `[M, K]` and `b` `[K, N]`, with any strides. `b` is read in the dtype of `a`, with no
    whole converted copy. `out` may have another dtype, and by default is new and has that of `a`.
    It must not overlap the operands. Autocast and autograd see nothing of the call.
    """
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    shape = a.shape[0], b.shape[1]
    if out is None:
        if add:
            raise ValueError("add needs the tensor `out` to add to")
        out = a.new_empty(shape)
    elif out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}; got {list(out.shape)}")
    if is_native(a, b, out):
        kernels.matmul_kernel.default(a, b, add, out, alpha)
    elif torch.is_grad_enabled():
        with torch.no_grad():
            with_torch(a, b, out, add, alpha)
    else:
        with_torch(a, b, out, add, alpha)
    return out


def with_torch(a: Tensor, b: Tensor, out: Tensor, add: bool, alpha: float) -> None:
    """Every product here is given its output, which keeps it out of autocast's reach."""
    widens = out.dtype == torch.float32 and has_widening_products(a.device, a.dtype)
    if a.dtype == b.dtype and (a.dtype == out.dtype or widens):
        options = {"out_dtype": out.dtype} if widens else {}
        if add or alpha != 1:
            torch.addmm(out, a, b, **options, beta=int(add), alpha=alpha, out=out)
        else:
            torch.mm(a, b, **options, out=out)
        return
    if out.dtype.itemsize > a.dtype.itemsize:  # The sums must not be rounded to a's dtype.
        a = a.to(out.dtype)
    result = slab_product(a, b.T)
    if add:
        out.add_(result, alpha=alpha)
    else:
        torch.mul(result, alpha, out=out)


@constant_when_traced
def has_widening_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the BLAS multiplies 16-bit matrices into fp32. Old GPUs and ROCm builds do not."""
    return device.type == "cuda" and dtype.itemsize == 2 and _try_widening(device, dtype)


@functools.cache
def _try_widening(device: torch.device, dtype: torch.dtype) -> bool:
    x = torch.zeros(8, 8, device=device, dtype=dtype)
    try:
        torch.mm(x, x, out_dtype=torch.float32, out=x.float())
    except RuntimeError as error:
        if "support" not in str(error):
            raise
        return False
    return True
