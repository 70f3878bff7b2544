"""A linear layer with one weight for each group of rows, as the experts of a mixture have."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends import support
from rl_engine.backends.selection import Refusals, select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import guard, refuse_second_order, refuse_transforms, wants_gradient
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.grouped import reference

# From this many rows a group, arithmetic bounds the product, and torch's tuned kernel comes first.
_MANY_ROWS = 128
# A bias's gradient is that of a weight whose input is ones. Eight columns keep them aligned.
_ONES = 8


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    max_rows: int | None = None,
) -> Tensor:
    """`x[a:b] @ weight[g].T + bias[g]` for each group g, where `a, b = offsets[g : g + 2]`.

    `x` is `[N, I]`, `weight` `[G, O, I]` with any strides, and `bias` `[G, O]`. The result `[N, O]`
    has the dtype of `x`, to which the weight and the bias are rounded as they are read. `offsets`
    `[G + 1]` rise from 0 to N. They are on the device of `x`, and are checked only on the CPU.

    The kernels read only the weights of groups that have rows, and never wait for the device. On
    a GPU the PyTorch path does wait, unless `max_rows` promises that no group has more rows than
    that. It then pads each group to that size, and a row that breaks the promise gives NaN.
    """
    check.floating("x", x)
    check.floating("weight", weight, device=x.device)
    if x.ndim != 2 or weight.ndim != 3 or weight.shape[2] != x.shape[1] or not weight.shape[0]:
        raise ValueError(
            "x and weight must have shapes [N, I] and [G, O, I] with G >= 1; got "
            f"{list(x.shape)} and {list(weight.shape)}"
        )
    if bias is not None:
        check.floating("bias", bias, weight.shape[:2], x.device)
    check.tensor("offsets", offsets, (weight.shape[0] + 1,), x.device)
    if offsets.dtype not in check.INTEGERS:
        raise TypeError(f"offsets must have an integer dtype; got {offsets.dtype}")
    offsets = check.offsets(offsets, x.shape[0]) if x.is_cpu else offsets.long().contiguous()
    limit = 0 if max_rows is None else check.integer("max_rows", max_rows, 1)
    refuse_transforms("grouped_linear", x, weight, bias)
    backend = _select(x, weight, bias)
    if not wants_gradient(x, weight, bias):
        return _forward(backend, x, weight, offsets, bias, limit)[0]
    out = _Grouped.apply(x, weight, offsets, bias, limit, backend)
    return guard(out, x, weight, bias, first_order="grouped_linear")


def _select(x: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    order: tuple[str, ...] = ("native", "triton", "torch")
    refusals: Refusals = ()
    if x.is_cuda:
        many = x.shape[0] >= _MANY_ROWS * weight.shape[0] and reference.has_kernel(x, weight)
        order = ("torch", "triton") if many else ("triton", "torch")
        if support.is_before_ampere(x.device):
            refusals = (("triton", "uses the tensor cores of NVIDIA GPUs only from Ampere on"),)
    return select("grouped_linear", order, x.device, check.kernel_dtype(x, weight, bias), refusals)


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _allocate(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor]:
    return (x.new_empty(x.shape[0], weight.shape[1]),)


@opaque("grouped_linear", _allocate, reads_values=True)
def _forward(
    backend: str, x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, max_rows: int
) -> tuple[Tensor]:
    (out,) = _allocate(x, weight)
    if out.numel():
        _kernels(backend).forward(x, weight, offsets, bias, max_rows, out)
    return (out,)


def _allocate_gradient(
    x: Tensor, d_out: Tensor, offsets: Tensor, dtype: torch.dtype
) -> tuple[Tensor]:
    return (x.new_empty(offsets.shape[0] - 1, d_out.shape[1], x.shape[1], dtype=dtype),)


@opaque("grouped_linear_backward", _allocate_gradient, reads_values=True)
def _weight_gradient(
    backend: str, x: Tensor, d_out: Tensor, offsets: Tensor, dtype: torch.dtype
) -> tuple[Tensor]:
    (out,) = _allocate_gradient(x, d_out, offsets, dtype)
    if out.numel():
        _kernels(backend).weight_gradient(x, d_out, offsets, out)
    return (out,)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor,
        bias: Tensor | None,
        max_rows: int,
        backend: str,
    ) -> Tensor:
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None, offsets)
        ctx.backend, ctx.max_rows = backend, max_rows
        ctx.dtypes = weight.dtype, None if bias is None else bias.dtype
        ctx.transposed = weight.stride(1) < weight.stride(2)
        return _forward(backend, x, weight, offsets, bias, max_rows)[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("grouped_linear", d_out)
        (x, weight, offsets), backend = ctx.saved_tensors, ctx.backend
        d_out = d_out.contiguous()
        d_x = d_weight = d_bias = None
        if weight is not None:
            (d_x,) = _forward(backend, d_out, weight.mT, offsets, None, ctx.max_rows)
        if x is not None and ctx.transposed:  # In the weight's own layout, autograd makes no copy.
            d_weight = _weight_gradient(backend, d_out, x, offsets, ctx.dtypes[0])[0].mT
        elif x is not None:
            (d_weight,) = _weight_gradient(backend, x, d_out, offsets, ctx.dtypes[0])
        if ctx.needs_input_grad[3]:
            ones = d_out.new_ones(d_out.shape[0], _ONES)
            d_bias = _weight_gradient(backend, ones, d_out, offsets, ctx.dtypes[1])[0][..., 0]
        return d_x, d_weight, None, d_bias, None, None
