"""Attention over packed segments that share their ancestors, and its decoding step."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends.selection import Refusals, select
from rl_engine.backends.support import is_hopper
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import (
    guard,
    refuse_second_order,
    refuse_transforms,
    transformed,
    wants_gradient,
)
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.strides import dense_last, empty
from rl_engine.ops.tree_attention import limits, reference, sink
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree, tree_of

# Best first. On the CPU, all but the last two refuse the call.
BACKENDS = ("flash_attn", "sdpa", "triton", "native", "torch")
# Measured on Hopper, where our Triton kernels beat torch's fused ones in every dtype.
HOPPER_BACKENDS = ("flash_attn", "triton", "sdpa", "native", "torch")
DECODE_BACKENDS = ("triton", "native", "torch")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    parents: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of packed `q` `[N, Hq, D]` over `k` `[N, Hkv, D]` and `v` `[N, Hkv, Dv]`.

    The result is `[N, Hq, Dv]`, and the memory is linear in N.

    Segment `i` is rows `offsets[i]:offsets[i + 1]`. It sees itself and all of its ancestors, where
    `parents[i]` is an earlier segment or -1; both tensors are on the host. `window=w` keeps the
    last `w` keys along that path, the query's own included. Scores are `scale * q . k` (by default
    `D ** -0.5`), and `softcap * tanh(score / softcap)` with a cap. `sinks` `[Hq]`, of any float
    dtype, are one more logit in each query's softmax. They have no value, and are neither scaled
    nor capped.
    """
    heads = Heads(q, k, v, sinks)
    scoring = _check(heads, scale, window, softcap)
    refuse_transforms("attention", *heads)
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k must have {q.shape[0]} tokens, like q; got shape {list(k.shape)}")
    offsets = check.host_integers("offsets", offsets)
    if parents is not None:
        parents = check.host_integers("parents", parents)
        if parents.shape[0] != offsets.shape[0] - 1:
            raise ValueError(
                f"parents must have one entry for each of the {offsets.shape[0] - 1} segments of "
                f"offsets; got {parents.shape[0]}"
            )
    if torch.compiler.is_compiling():  # A traced call's tree is checked when it runs.
        backend = _backend(heads, offsets, parents, None, scoring)
        if k is q or v is q or v is k:
            k, v = k.view_as(k), v.view_as(v)  # A trace refuses one tensor in two places.
        settings = None, bool(causal), scoring, backend
        out = _Attention.apply(q, k, v, sinks, offsets, parents, *settings)
        return guard(out, first_order="attention")
    tree = tree_of(offsets, parents, q.shape[0])
    backend = _backend(heads, offsets, parents, tree, scoring)
    if wants_gradient(*heads):
        return _Attention.apply(*heads, offsets, parents, tree, bool(causal), scoring, backend)
    return _forward(backend, heads, tree, bool(causal), scoring)[0]


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """One new token's attention for each row of `q` `[R, Hq, D]`, over a cache.

    The cache is `k` `[S, Hkv, D]` and `v` `[S, Hkv, Dv]`, and the result is `[R, Hq, Dv]`.

    `spans` `[R, P, 2]` are int64 on the device of `q`: the `(start, end)` runs of the cache that a
    row sees, oldest first, ending with its own key. Neighbouring rows whose leading runs are equal
    read those keys together. Runs are cut to the cache, and a row that sees nothing gets 0. There
    is no gradient. The other arguments are those of `attention`.
    """
    heads = Heads(q, k, v, sinks)
    scoring = _check(heads, scale, window, softcap)
    device = q.device
    check.tensor("spans", spans, device=device)
    if spans.dtype != torch.int64:
        raise TypeError(f"spans must be int64; got {spans.dtype}")
    shape = spans.shape
    if len(shape) != 3 or shape[0] != q.shape[0] or shape[1] < 1 or shape[2] != 2:
        raise ValueError(f"spans must have shape [{q.shape[0]}, P, 2]; got {list(shape)}")
    refusals = limits.of_heads(_widest(heads), decoding=True)
    backend = select("decode_attention", DECODE_BACKENDS, device, q.dtype, refusals)
    if wants_gradient(*heads) or transformed():
        heads = Heads(q.detach(), k.detach(), v.detach(), None if sinks is None else sinks.detach())
    run = _traced_decode if torch.compiler.is_compiling() else _decode
    return run(backend, heads, spans, scoring)[0]


def _check(heads: Heads, scale: float | None, window: int | None, softcap: float | None) -> Scoring:
    q, k, v, sinks = heads
    if not _plainly_sound(q, k, v):
        _check_heads(q, k, v)
    if sinks is not None:
        check.floating("sinks", sinks, (q.shape[1],), q.device)
    return Scoring(
        q.shape[2] ** -0.5 if scale is None else check.number("scale", scale),
        0 if window is None else min(check.integer("window", window, 1), 2**31 - 1),
        0.0 if softcap is None else check.number("softcap", softcap, 0.0, 1e30, above=True),
    )


def _plainly_sound(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `_check_heads` would pass. This takes a third of its time, and names no fault."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return False
    if not q.layout == k.layout == v.layout == torch.strided:
        return False
    asking, keys, values = q.shape, k.shape, v.shape
    return (
        len(asking) == len(keys) == len(values) == 3
        and keys[0] == values[0]
        and keys[1] == values[1]
        and values[2] > 0
        and asking[2] == keys[2] > 0
        and asking[1] >= keys[1] > 0
        and asking[1] % keys[1] == 0
        and q.dtype == k.dtype == v.dtype in check.FLOATS
        and q.device == k.device == v.device
    )


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check.floating("q", q)
    check.floating("k", k, device=q.device)
    check.floating("v", v, device=q.device)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 3 or x.shape[1] == 0 or x.shape[2] == 0:
            raise ValueError(f"{name} must have shape [tokens, heads, D]; got {list(x.shape)}")
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have the dtype of q, {q.dtype}; got {x.dtype}")
    if k.shape[2] != q.shape[2] or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"k must have the D of q, {list(q.shape)}, and a number of heads that divides its; "
            f"got {list(k.shape)}"
        )
    if v.shape[:2] != k.shape[:2]:
        raise ValueError(
            f"v must have the tokens and the heads of k, {list(k.shape)}; got {list(v.shape)}"
        )


def _widest(heads: Heads) -> Tensor:
    """The one of `q` and `v` whose heads are larger. They decide what a back end can take."""
    return heads.q if heads.q.shape[2] >= heads.v.shape[2] else heads.v


def _backend(
    heads: Heads,
    offsets: Tensor,
    parents: Tensor | None,
    tree: SegmentTree | None,
    scoring: Scoring,
) -> str:
    """Selects the back end. `tree` is None in a trace."""
    x = _widest(heads)
    device, dtype = x.device, x.dtype

    if tree is None:
        order, refusals = _candidates(x, offsets, parents, tree, scoring)
    else:  # The layers of one pass give the same `offsets`, and a tensor is hashed by identity.
        key = "back ends", offsets, parents is None, scoring, device, dtype, x.shape[2]
        order, refusals = tree.planned(
            key, partial(_candidates, x, offsets, parents, tree, scoring)
        )
    # Every call selects, since a user may force a back end, or ask about it, at any time.
    return select("attention", order, device, dtype, refusals)


def _candidates(
    x: Tensor, offsets: Tensor, parents: Tensor | None, tree: SegmentTree | None, scoring: Scoring
) -> tuple[tuple[str, ...], Refusals]:
    order = HOPPER_BACKENDS if x.is_cuda and is_hopper(x.device) else BACKENDS
    return order, limits.of_libraries(x, offsets, parents, tree, scoring) + limits.of_heads(x)


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _readable(heads: Heads) -> Heads:
    q, k, v, sinks = heads
    if sinks is None and q.stride(2) == k.stride(2) == v.stride(2) == 1:
        return heads
    sinks = None if sinks is None else sink.readable(sinks, q)
    return Heads(dense_last(q), dense_last(k), dense_last(v), sinks)


def _allocate_output(heads: Heads, *_rest: Any) -> tuple[Tensor]:
    tokens, q_heads, _ = heads.q.shape
    return (heads.q.new_empty(tokens, q_heads, heads.v.shape[2]),)


def _allocate(heads: Heads, *_: Any) -> tuple[Tensor, Tensor]:
    q = heads.q
    return *_allocate_output(heads), q.new_empty(q.shape[:2], dtype=check.result_dtype(q))


def _forward(
    backend: str, heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each query's softmax denominator."""
    out = _allocate(heads)
    _kernels(backend).forward(_readable(heads), tree, causal, scoring, *out)
    return out


def _allocate_gradients(heads: Heads, *rest: Any) -> tuple[Tensor, ...]:
    """Empty tensors like the results of `_backward`, whose last argument ends `rest`."""
    return tuple(empty(x) for x in heads[: 4 if rest[-1] else 3] if x is not None)


def _backward(
    backend: str,
    heads: Heads,
    tree: SegmentTree,
    causal: bool,
    scoring: Scoring,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    *,
    sinks_train: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and then that of the sinks if they train."""
    terms = empty(log_sum) if sinks_train else None
    gradients = Heads(empty(heads.q), empty(heads.k), empty(heads.v), terms)
    saved = _readable(heads), tree, causal, scoring, out, log_sum
    _kernels(backend).backward(*saved, dense_last(d_out), gradients)
    if terms is None or heads.sinks is None:
        return gradients[:3]
    return *gradients[:3], terms.sum(0).to(heads.sinks.dtype)


def _decode(backend: str, heads: Heads, spans: Tensor, scoring: Scoring) -> tuple[Tensor]:
    (out,) = _allocate_output(heads)
    _kernels(backend).decode(_readable(heads), spans.contiguous(), scoring, out)
    return (out,)


_traced_decode = opaque("decode_attention", _allocate_output, reads_values=True)(_decode)


@opaque("attention", _allocate, reads_values=True)
def _traced_forward(
    backend: str,
    heads: Heads,
    offsets: Tensor,
    parents: Tensor | None,
    causal: bool,
    scoring: Scoring,
) -> tuple[Tensor, Tensor]:
    return _forward(backend, heads, tree_of(offsets, parents, heads.q.shape[0]), causal, scoring)


@opaque("attention_backward", _allocate_gradients, reads_values=True)
def _traced_backward(
    backend: str,
    heads: Heads,
    offsets: Tensor,
    parents: Tensor | None,
    causal: bool,
    scoring: Scoring,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    sinks_train: bool,
) -> tuple[Tensor, ...]:
    tree = tree_of(offsets, parents, heads.q.shape[0])
    return _backward(
        backend, heads, tree, causal, scoring, out, log_sum, d_out, sinks_train=sinks_train
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        offsets: Tensor,
        parents: Tensor | None,
        tree: SegmentTree | None,
        causal: bool,
        scoring: Scoring,
        backend: str,
    ) -> Tensor:
        heads = Heads(q, k, v, sinks)
        if tree is None:
            out, log_sum = _traced_forward(backend, heads, offsets, parents, causal, scoring)
        else:
            out, log_sum = _forward(backend, heads, tree, causal, scoring)
        ctx.save_for_backward(q, k, v, sinks, offsets, parents, out, log_sum)
        ctx.tree, ctx.causal, ctx.scoring, ctx.backend = tree, causal, scoring, backend
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("attention", d_out)
        q, k, v, sinks, offsets, parents, out, log_sum = ctx.saved_tensors
        if not any(ctx.needs_input_grad[:3]):
            d_sinks = sink.gradient_terms(sinks, out, log_sum, d_out).sum(0).to(sinks.dtype)
            return None, None, None, d_sinks, *[None] * 6
        heads, sinks_train = Heads(q, k, v, sinks), sinks is not None and ctx.needs_input_grad[3]
        rest = ctx.causal, ctx.scoring, out, log_sum, d_out
        # Compiled autograd traces the backward pass of an eager call too.
        if torch.compiler.is_compiling() or ctx.tree is None:
            gradients = _traced_backward(ctx.backend, heads, offsets, parents, *rest, sinks_train)
        else:
            gradients = _backward(ctx.backend, heads, ctx.tree, *rest, sinks_train=sinks_train)
        return *gradients, *[None] * (6 if sinks_train else 7)
