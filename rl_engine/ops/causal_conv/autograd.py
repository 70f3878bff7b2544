"""The forward and backward passes of `causal_conv`, on any back end."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.causal_conv import reference
from rl_engine.ops.causal_conv.arguments import Filter, Gradients, Sequences, count_roots
from rl_engine.ops.derivatives import refuse_second_order
from rl_engine.ops.dispatch import load, opaque, spread
from rl_engine.ops.recurrent import Segments
from rl_engine.ops.strides import dense_last, empty
from rl_engine.ops.tree_attention.tree import tree_of


class _Wanted(NamedTuple):
    x: bool
    weight: bool
    bias: bool
    initial: bool


def kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load("rl_engine.ops.causal_conv", backend)


def sequences(x: Tensor, initial: Tensor | None, segments: Segments) -> Sequences:
    """Checks the tree's values. A traced call does this when it runs."""
    tree = tree_of(segments.offsets, segments.parents, x.shape[0])
    if initial is not None:
        if initial.shape[0] != count_roots(tree):
            raise ValueError(
                f"initial must have one state for each of the {count_roots(tree)} roots; "
                f"got shape {list(initial.shape)}"
            )
        initial = dense_last(initial)
    return Sequences(dense_last(x), initial, tree, tuple(segments.finals.tolist()))


def _allocate(x: Tensor, taps: Filter, _: Any, segments: Segments) -> tuple[Tensor, Tensor]:
    shape = segments.finals.shape[0], taps.weight.shape[1] - 1, x.shape[1]
    return empty(x), x.new_empty(shape, dtype=check.result_dtype(x, taps.weight, taps.bias))


@opaque("causal_conv", _allocate, reads_values=True)
def forward(
    backend: str, x: Tensor, taps: Filter, initial: Tensor | None, segments: Segments
) -> tuple[Tensor, Tensor]:
    results = _allocate(x, taps, initial, segments)
    kernels(backend).forward(sequences(x, initial, segments), taps, *results)
    return results


def _allocate_gradients(
    x: Tensor, taps: Filter, initial: Tensor | None, wanted: _Wanted, *_: Any
) -> tuple[Tensor, ...]:
    likes = zip((x, taps.weight, taps.bias, initial), wanted, strict=True)
    return tuple([empty(like) for like, want in likes if want and like is not None])


@opaque("causal_conv_backward", _allocate_gradients, reads_values=True)
def _backward(
    backend: str,
    x: Tensor,
    taps: Filter,
    initial: Tensor | None,
    wanted: _Wanted,
    segments: Segments,
    d_out: Tensor,
    d_states: Tensor,
) -> tuple[Tensor, ...]:
    results = _allocate_gradients(x, taps, initial, wanted)
    upstream, gradients = (dense_last(d_out), d_states.contiguous()), spread(wanted, results)
    kernels(backend).backward(
        sequences(x, initial, segments), taps, *upstream, Gradients(*gradients)
    )
    return results


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        initial: Tensor | None,
        offsets: Tensor,
        parents: Tensor | None,
        finals: Tensor,
        silu: bool,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        taps, segments = Filter(weight, bias, silu), Segments(offsets, parents, finals)
        out, states = forward(backend, x, taps, initial, segments)
        ctx.save_for_backward(x, weight, bias, initial, offsets, parents, finals)
        ctx.silu, ctx.backend = silu, backend
        if not (ctx.needs_input_grad[0] or ctx.needs_input_grad[3]):
            ctx.mark_non_differentiable(states)
        return out, states

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_states: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("causal_conv", d_out, d_states)
        x, weight, bias, initial, *segments = ctx.saved_tensors
        taps, wanted = Filter(weight, bias, ctx.silu), _Wanted(*ctx.needs_input_grad[:4])
        found = _backward(
            ctx.backend, x, taps, initial, wanted, Segments(*segments), d_out, d_states
        )
        return *spread(wanted, found), None, None, None, None, None
