"""RMSNorm (Zhang and Sennrich, 2019), alone or after a residual connection."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import (
    allow_missing_gradients,
    backward_is_transformed,
    differentiable_gradients,
    guard,
    transformed,
    wants_gradient,
)
from rl_engine.ops.dispatch import load, opaque, spread
from rl_engine.ops.norm import reference
from rl_engine.ops.strides import dense_last, dense_rows, empty

BACKENDS = ("native", "triton", "torch")


class NormedSum(NamedTuple):
    normed: Tensor
    sum: Tensor


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x * rsqrt(mean(x^2, -1) + eps) * (offset + weight)`, for `x` `[..., H]` and `weight` `[H]`.

    Gemma has `offset=1`. The result is rounded once to `dtype`, which is that of `x` by default.
    """
    _check(x, weight)
    return _norm("rms_norm", x, None, weight, eps, offset, x.dtype if dtype is None else dtype)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> NormedSum:
    """`rms_norm(x + residual, ...)` and that sum, in one pass over `x` and `residual` `[..., H]`.

    The sum has their promoted dtype, and is rounded to it before the norm. That is the default
    `dtype` too. The backward pass keeps the sum, so do not change it in place.
    """
    _check(x, weight)
    check.floating("residual", residual, x.shape, x.device)
    dtype = _promoted(x, residual) if dtype is None else dtype
    return NormedSum(*_norm("add_rms_norm", x, residual, weight, eps, offset, dtype))


def _check(x: Tensor, weight: Tensor) -> None:
    check.floating("x", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., H] with H >= 1; got {list(x.shape)}")
    check.floating("weight", weight, (x.shape[-1],), x.device)


def _promoted(x: Tensor, residual: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == residual.dtype else check.result_dtype(x, residual)


def _norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The norm, followed by the sum if there is a residual."""
    eps, offset = check.number("eps", eps, 0.0), check.number("offset", offset)
    if dtype not in check.FLOATS:
        raise TypeError(f"dtype must be float32, bfloat16, float16 or float64; got {dtype}")
    kind = dtype if dtype == torch.float64 else check.kernel_dtype(x, residual, weight)
    if transformed():
        select(op, ("torch",), x.device, kind)
        total = x if residual is None else x + residual
        out = guard(reference.differentiable(total, weight, eps, offset, dtype))
        return (out,) if residual is None else (out, guard(total))
    backend = select(op, BACKENDS, x.device, kind)
    if not wants_gradient(x, residual, weight):
        return _forward(backend, x, residual, weight, eps, offset, dtype)
    results = _Norm.apply(x, residual, weight, eps, offset, dtype, backend)
    name = f"{op} under torch.compile"
    return tuple([guard(y, x, residual, weight, first_order=name) for y in results])


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _allocate(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    out = empty(x, dtype)
    return (out,) if residual is None else (out, empty(x, _promoted(x, residual)))


@opaque("rms_norm", _allocate)
def _forward(
    backend: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    results = _allocate(x, residual, weight, eps, offset, dtype)
    if x.numel():
        residual, total = (None, None) if residual is None else (dense_rows(residual), results[1])
        inputs = dense_rows(x), residual, dense_last(weight)
        _kernels(backend).forward(*inputs, eps, offset, results[0], total)
    return results


class _Wanted(NamedTuple):
    """Which gradients to form. `copy` is that of `x` again, for an addend of another dtype."""

    x: bool
    copy: bool
    weight: bool
    x_dtype: torch.dtype
    copy_dtype: torch.dtype


def _allocate_gradients(x: Tensor, weight: Tensor, wanted: _Wanted, *_: Any) -> tuple[Tensor, ...]:
    kinds = (x, wanted.x_dtype), (x, wanted.copy_dtype), (weight, weight.dtype)
    return tuple([empty(*kind) for kind, want in zip(kinds, wanted[:3], strict=True) if want])


@opaque("rms_norm_backward", _allocate_gradients)
def _backward(
    backend: str,
    x: Tensor,
    weight: Tensor,
    wanted: _Wanted,
    eps: float,
    offset: float,
    d_out: Tensor,
    d_total: Tensor | None,
) -> tuple[Tensor, ...]:
    results = _allocate_gradients(x, weight, wanted)
    if not x.numel():
        return tuple([result.zero_() for result in results])
    upstream = dense_rows(d_out), dense_rows(d_total) if d_total is not None and wanted.x else None
    outputs = spread(wanted[:3], results)
    _kernels(backend).backward(dense_rows(x), dense_last(weight), eps, offset, *upstream, *outputs)
    return results


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        offset: float,
        dtype: torch.dtype,
        backend: str,
    ) -> tuple[Tensor, ...]:
        results = _forward(backend, x, residual, weight, eps, offset, dtype)
        ctx.save_for_backward(x if residual is None else results[1], weight)
        ctx.eps, ctx.offset, ctx.backend = eps, offset, backend
        ctx.dtypes = x.dtype, x.dtype if residual is None else residual.dtype
        if residual is not None and not (ctx.needs_input_grad[0] or ctx.needs_input_grad[1]):
            ctx.mark_non_differentiable(results[1])
        allow_missing_gradients(ctx)
        return results

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_total: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_residual, wants_weight = ctx.needs_input_grad[:3]
        d_copy = None
        # On the first two paths, autograd itself rounds the gradient to each addend's dtype.
        if d_out is None:
            d_x, d_weight = d_total, None
        elif backward_is_transformed(*[d for d in (d_out, d_total) if d is not None]):
            options = {"eps": ctx.eps, "offset": ctx.offset, "dtype": d_out.dtype}
            define = partial(reference.differentiable, **options)
            d_x, d_weight = differentiable_gradients(define, [x, weight], d_out)
            d_x = d_x if d_x is None or d_total is None else d_x + d_total
        else:
            first, second = ctx.dtypes
            copy = wants_x and wants_residual and first != second
            first = first if wants_x else second
            wanted = _Wanted(wants_x or wants_residual, copy, wants_weight, first, second)
            found = _backward(ctx.backend, x, weight, wanted, ctx.eps, ctx.offset, d_out, d_total)
            d_x, d_copy, d_weight = spread(wanted[:3], found)
        d_residual = (d_x if d_copy is None else d_copy) if wants_residual else None
        return d_x if wants_x else None, d_residual, d_weight, None, None, None, None
