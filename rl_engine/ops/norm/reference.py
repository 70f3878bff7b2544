"""The PyTorch path, which defines the op.

Every back end has a `forward` and a `backward` with these arguments. Inputs `[..., H]` come from
`dense_rows` and are not empty. The weight `[H]` and all outputs are contiguous. Each tensor has a
dtype of its own.
"""

import torch
from torch import Tensor

from rl_engine.ops import checks as check


def normalized(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """The norm in the dtype of `x`, in ops that torch can differentiate in any mode."""
    return x * _inverse_rms(x, eps) * (weight.to(x.dtype) + offset)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


def differentiable(
    x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    wide = dtype if dtype == torch.float64 else check.result_dtype(x, weight)
    return normalized(x.to(wide), weight, eps, offset).to(dtype)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    out: Tensor,
    total: Tensor | None,
) -> None:
    """Writes the norm to `out`. With a residual, that is the norm of `total = x + residual`."""
    if residual is not None and total is not None:
        x = total.copy_(x + residual)
    out.copy_(differentiable(x, weight, eps, offset, out.dtype))


def weight_gradient(x: Tensor, eps: float, d_out: Tensor) -> Tensor:
    return (d_out * (x * _inverse_rms(x, eps))).reshape(-1, x.shape[-1]).sum(0)


def input_gradient(x: Tensor, weight: Tensor, eps: float, offset: float, d_out: Tensor) -> Tensor:
    """`r * (g - u * mean(g * u))`, with `u = r * x` and `g = d_out * (offset + weight)`.

    This form stays in range where the cube of the inverse RMS `r` would not.
    """
    r = _inverse_rms(x, eps)
    u, g = x * r, d_out * (weight.to(x.dtype) + offset)
    return (g - u * (g * u).mean(-1, keepdim=True)) * r


def backward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    d_out: Tensor,
    d_total: Tensor | None,
    d_x: Tensor | None,
    d_copy: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    """Writes each gradient that is not None. `x` is what was normalised: the sum, if there was one.

    `d_total` has the dtype of `x`, and is added to `d_x` before rounding. `d_copy` gets the same
    values as `d_x` in another dtype, and comes only with it.
    """
    wide = check.result_dtype(x, weight, d_out)
    x, d_out = x.to(wide), d_out.to(wide)
    if d_x is not None:
        d = input_gradient(x, weight, eps, offset, d_out)
        d = d if d_total is None else d + d_total
        d_x.copy_(d)
        if d_copy is not None:
            d_copy.copy_(d)
    if d_weight is not None:
        d_weight.copy_(weight_gradient(x, eps, d_out))
