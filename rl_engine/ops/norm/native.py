"""The C++ kernels of RMSNorm."""

from torch import Tensor

from rl_engine.ops.native import kernels, stream

_forward, _backward = kernels.norm_forward_kernel.default, kernels.norm_backward_kernel.default


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    out: Tensor,
    total: Tensor | None,
) -> None:
    _forward(x, residual, weight, eps, offset, out, total, stream(x))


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
    _backward(x, weight, eps, offset, d_out, d_total, d_x, d_copy, d_weight, stream(x))
