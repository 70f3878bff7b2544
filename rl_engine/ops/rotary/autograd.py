"""The forward and backward passes of `rotary_embedding`, on any back end."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.ops.derivatives import (
    allow_missing_gradients,
    backward_is_transformed,
    differentiable_gradients,
)
from rl_engine.ops.dispatch import load, opaque, spread
from rl_engine.ops.rotary import reference
from rl_engine.ops.rotary.arguments import Gradients, Rotation
from rl_engine.ops.strides import dense_last, empty


def kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load("rl_engine.ops.rotary", backend)


def dense(rotation: Rotation) -> Rotation:
    """`rotation` with every tensor dense in its last dimension."""
    for x in rotation[:4]:
        if x is not None and x.stride()[-1] != 1:
            cos, sin, q_weight, k_weight = [_dense(x) for x in rotation[:4]]
            return Rotation(cos, sin, q_weight, k_weight, rotation.eps, rotation.offset)
    return rotation


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense_last(x)


@opaque("rotary_embedding", lambda q, k, _: (empty(q), empty(k)))
def forward(backend: str, q: Tensor, k: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    q_out, k_out = empty(q), empty(k)
    if q.shape[0]:
        kernels(backend).forward(dense_last(q), dense_last(k), dense(rotation), q_out, k_out)
    return q_out, k_out


class _Wanted(NamedTuple):
    """Which gradients to form."""

    q: bool
    k: bool
    q_weight: bool
    k_weight: bool


def _allocate_gradients(
    rotation: Rotation, wanted: _Wanted, d_q: Tensor | None, d_k: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    likes = zip((d_q, d_k, rotation.q_weight, rotation.k_weight), wanted, strict=True)
    return tuple([empty(like) for like, want in likes if want and like is not None])


@opaque("rotary_embedding_backward", _allocate_gradients)
def _backward(
    backend: str,
    rotation: Rotation,
    wanted: _Wanted,
    d_q: Tensor | None,
    d_k: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
) -> tuple[Tensor, ...]:
    results = _allocate_gradients(rotation, wanted, d_q, d_k)
    if any(d is not None and d.shape[0] == 0 for d in (d_q, d_k)):
        return tuple([result.zero_() for result in results])
    outputs = spread(wanted, results)
    queries = Gradients(None if d_q is None else _dense(q), _dense(d_q), outputs[0], outputs[2])
    keys = Gradients(None if d_k is None else _dense(k), _dense(d_k), outputs[1], outputs[3])
    kernels(backend).backward(dense(rotation), queries, keys)
    return results


def _differentiable_backward(
    x: Tensor | None, weight: Tensor | None, rotation: Rotation, d_out: Tensor | None
) -> list[Tensor | None]:
    """The gradients of `x` and `weight`, in a form that can be differentiated again."""
    if d_out is None:
        return [None, None]
    if weight is None:
        return [reference.unrotated(d_out, rotation).to(d_out.dtype), None]
    return differentiable_gradients(
        lambda x, weight: reference.differentiable(x, weight, rotation), [x, weight], d_out
    )


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        offset: float,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        q_out, k_out = forward(backend, q, k, Rotation(cos, sin, q_weight, k_weight, eps, offset))
        # The rotation is linear, so only a norm needs its input again.
        inputs = None if q_weight is None else q, None if k_weight is None else k
        ctx.save_for_backward(*inputs, cos, sin, q_weight, k_weight)
        ctx.eps, ctx.offset, ctx.backend = eps, offset, backend
        needs = ctx.needs_input_grad
        if not (needs[0] or needs[4]):
            ctx.mark_non_differentiable(q_out)
        elif not (needs[1] or needs[5]):
            ctx.mark_non_differentiable(k_out)
        allow_missing_gradients(ctx)
        return q_out, k_out

    @staticmethod
    def backward(ctx: Any, d_q: Tensor | None, d_k: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, cos, sin, q_weight, k_weight = ctx.saved_tensors
        rotation = Rotation(cos, sin, q_weight, k_weight, ctx.eps, ctx.offset)
        needs = ctx.needs_input_grad
        d_q, d_k = d_q if needs[0] or needs[4] else None, d_k if needs[1] or needs[5] else None
        upstream = [d for d in (d_q, d_k) if d is not None]
        if not upstream or backward_is_transformed(*upstream):
            d_q, d_q_weight = _differentiable_backward(q, q_weight, rotation, d_q)
            d_k, d_k_weight = _differentiable_backward(k, k_weight, rotation, d_k)
        else:
            has_q, has_k = d_q is not None, d_k is not None
            wanted = _Wanted(
                has_q and needs[0], has_k and needs[1], has_q and needs[4], has_k and needs[5]
            )
            found = _backward(ctx.backend, rotation, wanted, d_q, d_k, q, k)
            d_q, d_k, d_q_weight, d_k_weight = spread(wanted, found)
        return d_q, d_k, None, None, d_q_weight, d_k_weight, None, None, None
