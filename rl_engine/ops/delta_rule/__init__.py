"""The gated delta rule and gated linear attention, over packed segments that share ancestors."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.delta_rule import limits, reference
from rl_engine.ops.delta_rule.call import Gradients, Operands, Runs, Settings
from rl_engine.ops.derivatives import (
    allow_missing_gradients,
    guard,
    refuse_second_order,
    refuse_transforms,
    wants_gradient,
)
from rl_engine.ops.dispatch import load, opaque, spread
from rl_engine.ops.recurrent import OutputStates, Segments, checked_segments
from rl_engine.ops.strides import empty
from rl_engine.ops.tree_attention.tree import tree_of

# Best first. The library refuses CPU tensors.
CPU_BACKENDS = ("fla", "native", "torch")
GPU_BACKENDS = ("fla", "torch")


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    offsets: Tensor,
    *,
    parents: Tensor | None = None,
    initial: Tensor | None = None,
    finals: Sequence[int] = (),
    scale: float | None = None,
    normalize: bool = False,
) -> OutputStates:
    """The recurrence of Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024) over a tree of segments.

    `q` and `k` are `[N, Hk, K]` and `v` is `[N, Hv, V]`, where a key head serves `Hv / Hk`
    consecutive value heads. The log decay `g`, from -inf to 0, and `beta` are `[N, Hv]`. Each value
    head has a state `S` `[K, V]`, which each token updates and reads:

        S = exp(g) * S
        S = S + outer(k, beta * (v - S.T @ k))
        out = scale * S.T @ q

    `scale` is `K ** -0.5` by default. With `normalize`, `q` and `k` are first multiplied by
    `rsqrt(sum(x ** 2) + 1e-6)`. `out` has the shape and dtype of `v`.

    `offsets` and `parents` are those of `attention`, and a segment starts from its parent's final
    state. The roots start in order from `initial` `[roots, Hv, K, V]`, or from zeros. `states`
    `[len(finals), Hv, K, V]` are the final states of the segments that `finals` numbers. States are
    float32, or float64 if an input is. The backward pass keeps only the inputs.
    """
    check.tensor("beta", beta)
    x = Operands(q, k, v, g, beta, initial)
    return _recur(x, offsets, parents, finals, scale, bool(normalize))


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    offsets: Tensor,
    *,
    parents: Tensor | None = None,
    initial: Tensor | None = None,
    finals: Sequence[int] = (),
    scale: float | None = None,
) -> OutputStates:
    """`gated_delta_rule` with the update `S = exp(g) * S + outer(k, v)`.

    This is the scan of Mamba-2 (Dao and Gu, 2024), with `q = C`, `k = B`, `v = x * dt`,
    `g = A * dt` and a scale of 1.
    """
    return _recur(Operands(q, k, v, g, None, initial), offsets, parents, finals, scale, False)


class _Wanted(NamedTuple):
    q: bool
    k: bool
    v: bool
    g: bool
    beta: bool
    initial: bool


def _name(x: Operands) -> str:
    return "gated_linear_attention" if x.beta is None else "gated_delta_rule"


def _recur(
    x: Operands,
    offsets: Tensor,
    parents: Tensor | None,
    finals: Sequence[int],
    scale: float | None,
    normalize: bool,
) -> OutputStates:
    op = _name(x)
    _check_operands(x)
    refuse_transforms(op, *x)
    tree = checked_segments(offsets, parents, finals)
    scale = x.k.shape[2] ** -0.5 if scale is None else check.number("scale", scale)
    settings = Settings(scale, normalize)
    order = CPU_BACKENDS if x.v.is_cpu else GPU_BACKENDS
    refusals = limits.of_library(x, None if torch.compiler.is_compiling() else _runs(x, tree))
    backend = select(op, order, x.v.device, check.kernel_dtype(x.v, *x), refusals)
    if x.initial is not None:
        x = Operands(x.q, x.k, x.v, x.g, x.beta, x.initial.to(check.result_dtype(*x)))
    if not wants_gradient(*x):
        return OutputStates(*_forward(backend, x, tree, settings))
    if not torch.compiler.is_compiling():
        return OutputStates(*_Recurrence.apply(*x, *tree, settings, backend))
    views = [y if y is None else y.view_as(y) for y in x]  # A trace refuses one tensor twice.
    results = _Recurrence.apply(*views, *tree, settings, backend)
    return OutputStates(*[guard(y, *x, first_order=op) for y in results])


def _check_operands(x: Operands) -> None:
    check.floating("q", x.q)
    device = x.q.device
    check.floating("k", x.k, x.q.shape, device)
    check.floating("v", x.v, device=device)
    for name, heads in (("q", x.q), ("v", x.v)):
        if heads.ndim != 3 or heads.shape[1] == 0 or heads.shape[2] == 0:
            raise ValueError(f"{name} must have shape [tokens, heads, D]; got {list(heads.shape)}")
    if x.v.shape[0] != x.k.shape[0] or x.v.shape[1] % x.k.shape[1]:
        raise ValueError(
            f"v must have the tokens of k, {list(x.k.shape)}, and a multiple of its heads; "
            f"got {list(x.v.shape)}"
        )
    check.floating("g", x.g, x.v.shape[:2], device)
    if x.beta is not None:
        check.floating("beta", x.beta, x.v.shape[:2], device)
    if x.initial is not None:
        check.floating("initial", x.initial, device=device)
        state = x.v.shape[1], x.k.shape[2], x.v.shape[2]
        if x.initial.shape[1:] != state:
            raise ValueError(
                f"initial must have shape [roots, {state[0]}, {state[1]}, {state[2]}]; "
                f"got {list(x.initial.shape)}"
            )


def _runs(x: Operands, given: Segments) -> Runs:
    tree, finals = tree_of(given.offsets, given.parents, len(x.q)), tuple(given.finals.tolist())
    runs = tree.planned(("runs", finals), lambda: Runs(tree, finals))
    if x.initial is not None and len(x.initial) != runs.roots:
        raise ValueError(
            f"initial must have one state for each of the {runs.roots} roots; got {len(x.initial)}"
        )
    return runs


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _allocate(x: Operands, tree: Segments, *_: Any) -> tuple[Tensor, Tensor]:
    shape = tree.finals.shape[0], x.v.shape[1], x.k.shape[2], x.v.shape[2]
    return empty(x.v), x.v.new_empty(shape, dtype=check.result_dtype(*x))


@opaque("recurrence", _allocate, reads_values=True)
def _forward(
    backend: str, x: Operands, tree: Segments, settings: Settings
) -> tuple[Tensor, Tensor]:
    results = _allocate(x, tree)
    _kernels(backend).forward(x, _runs(x, tree), settings, *results)
    return results


def _allocate_gradients(x: Operands, wanted: _Wanted, *_: Any) -> tuple[Tensor, ...]:
    return tuple([empty(y) for y, want in zip(x, wanted, strict=True) if want and y is not None])


@opaque("recurrence_backward", _allocate_gradients, reads_values=True)
def _backward(
    backend: str,
    x: Operands,
    wanted: _Wanted,
    tree: Segments,
    settings: Settings,
    d_out: Tensor,
    d_states: Tensor | None,
) -> tuple[Tensor, ...]:
    results = _allocate_gradients(x, wanted)
    into = Gradients(*spread(wanted, results))
    _kernels(backend).backward(x, _runs(x, tree), settings, d_out, d_states, into)
    return results


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        initial: Tensor | None,
        offsets: Tensor,
        parents: Tensor | None,
        finals: Tensor,
        settings: Settings,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        allow_missing_gradients(ctx)
        ctx.save_for_backward(q, k, v, g, beta, initial, offsets, parents, finals)
        ctx.settings, ctx.backend = settings, backend
        x, tree = Operands(q, k, v, g, beta, initial), Segments(offsets, parents, finals)
        return _forward(backend, x, tree, settings)

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_states: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        x, tree = Operands(*saved[:6]), Segments(*saved[6:])
        refuse_second_order(_name(x), *[y for y in (d_out, d_states) if y is not None])
        if d_out is None:
            d_out = x.v.new_zeros(x.v.shape[2]).expand(x.v.shape)
        wanted = _Wanted(*ctx.needs_input_grad[:6])
        found = _backward(ctx.backend, x, wanted, tree, ctx.settings, d_out, d_states)
        return *spread(wanted, found), None, None, None, None, None
