"""Attention over packed segments that share their ancestors, and its decoding step."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends.selection import Refusals, select
from rl_engine.backends.support import is_hopper
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import guard, refuse_second_order, refuse_transforms, transformed
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.strides import dense_last, empty
from rl_engine.ops.tree_attention import limits, reference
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
) -> Tensor:
    """Attention of packed `q` `[N, Hq, D]` over `k` and `v` `[N, Hkv, D]`, in memory linear in N.

    Segment `i` is rows `offsets[i]:offsets[i + 1]`. It sees itself and all of its ancestors, where
    `parents[i]` is an earlier segment or -1; both tensors are on the host. `window=w` keeps the
    last `w` keys along that path, the query's own included. Scores are `scale * q . k` (by default
    `D ** -0.5`), and `softcap * tanh(score / softcap)` with a cap.
    """
    scoring = _check(q, k, v, scale, window, softcap)
    refuse_transforms("attention", q, k, v)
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
        backend = _backend(q, offsets, parents, None, scoring)
        if k is q or v is q or v is k:
            k, v = k.view_as(k), v.view_as(v)  # A trace refuses one tensor in two places.
        out = _Attention.apply(q, k, v, offsets, parents, None, bool(causal), scoring, backend)
        return guard(out, first_order="attention")
    tree = tree_of(offsets, parents, q.shape[0])
    backend = _backend(q, offsets, parents, tree, scoring)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _Attention.apply(q, k, v, offsets, parents, tree, bool(causal), scoring, backend)
    return _forward(backend, Heads(q, k, v), tree, bool(causal), scoring)[0]


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """One new token's attention for each row of `q` `[R, Hq, D]`, over a cache `[S, Hkv, D]`.

    `spans` `[R, P, 2]` are int64 on the device of `q`: the `(start, end)` runs of the cache that a
    row sees, oldest first, ending with its own key. Neighbouring rows whose leading runs are equal
    read those keys together. Runs are cut to the cache, and a row that sees nothing gets 0. There
    is no gradient. The other arguments are those of `attention`.
    """
    scoring = _check(q, k, v, scale, window, softcap)
    device = q.device
    check.tensor("spans", spans, device=device)
    if spans.dtype != torch.int64:
        raise TypeError(f"spans must be int64; got {spans.dtype}")
    shape = spans.shape
    if len(shape) != 3 or shape[0] != q.shape[0] or shape[1] < 1 or shape[2] != 2:
        raise ValueError(f"spans must have shape [{q.shape[0]}, P, 2]; got {list(shape)}")
    backend = select("decode_attention", DECODE_BACKENDS, device, q.dtype, limits.of_heads(q))
    if q.requires_grad or k.requires_grad or v.requires_grad or transformed():
        q, k, v = q.detach(), k.detach(), v.detach()
    run = _traced_decode if torch.compiler.is_compiling() else _decode
    return run(backend, Heads(q, k, v), spans, scoring)[0]


def _check(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, softcap: float | None
) -> Scoring:
    if not _plainly_sound(q, k, v):
        _check_heads(q, k, v)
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
    asking, keys = q.shape, k.shape
    return (
        len(asking) == len(keys) == 3
        and keys == v.shape
        and asking[2] == keys[2] > 0
        and asking[1] >= keys[1] > 0
        and asking[1] % keys[1] == 0
        and q.dtype == k.dtype == v.dtype in check.FLOATS
        and q.device == k.device == v.device
    )


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check.floating("q", q)
    check.floating("k", k, device=q.device)
    check.floating("v", v, k.shape, q.device)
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


def _backend(
    q: Tensor, offsets: Tensor, parents: Tensor | None, tree: SegmentTree | None, scoring: Scoring
) -> str:
    """Selects the back end. `tree` is None in a trace."""
    device, dtype = q.device, q.dtype

    if tree is None:
        order, refusals = _candidates(q, offsets, parents, tree, scoring)
    else:  # The layers of one pass give the same `offsets`, and a tensor is hashed by identity.
        key = "back ends", offsets, parents is None, scoring, device, dtype, q.shape[2]
        order, refusals = tree.planned(
            key, partial(_candidates, q, offsets, parents, tree, scoring)
        )
    # Every call selects, since a user may force a back end, or ask about it, at any time.
    return select("attention", order, device, dtype, refusals)


def _candidates(
    q: Tensor, offsets: Tensor, parents: Tensor | None, tree: SegmentTree | None, scoring: Scoring
) -> tuple[tuple[str, ...], Refusals]:
    order = HOPPER_BACKENDS if q.is_cuda and is_hopper(q.device) else BACKENDS
    return order, limits.of_libraries(q, offsets, parents, tree, scoring) + limits.of_heads(q)


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _readable(heads: Heads) -> Heads:
    q, k, v = heads
    if q.stride(2) == k.stride(2) == v.stride(2) == 1:
        return heads
    return Heads(*map(dense_last, heads))


def _allocate(heads: Heads, *_: Any) -> tuple[Tensor, Tensor]:
    q = heads.q
    return empty(q), q.new_empty(q.shape[:2], dtype=check.result_dtype(q))


def _forward(
    backend: str, heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each query's softmax denominator."""
    out = _allocate(heads)
    _kernels(backend).forward(_readable(heads), tree, causal, scoring, *out)
    return out


def _allocate_gradients(heads: Heads, *_: Any) -> Heads:
    return Heads(empty(heads.q), empty(heads.k), empty(heads.v))


def _backward(
    backend: str,
    heads: Heads,
    tree: SegmentTree,
    causal: bool,
    scoring: Scoring,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, ...]:
    gradients = _allocate_gradients(heads)
    saved = _readable(heads), tree, causal, scoring, out, log_sum
    _kernels(backend).backward(*saved, dense_last(d_out), gradients)
    return gradients


def _decode(backend: str, heads: Heads, spans: Tensor, scoring: Scoring) -> tuple[Tensor]:
    out = empty(heads.q)
    _kernels(backend).decode(_readable(heads), spans.contiguous(), scoring, out)
    return (out,)


_traced_decode = opaque("decode_attention", lambda heads, *_: (empty(heads.q),), reads_values=True)(
    _decode
)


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
) -> tuple[Tensor, ...]:
    tree = tree_of(offsets, parents, heads.q.shape[0])
    return _backward(backend, heads, tree, causal, scoring, out, log_sum, d_out)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: Tensor,
        parents: Tensor | None,
        tree: SegmentTree | None,
        causal: bool,
        scoring: Scoring,
        backend: str,
    ) -> Tensor:
        heads = Heads(q, k, v)
        if tree is None:
            out, log_sum = _traced_forward(backend, heads, offsets, parents, causal, scoring)
        else:
            out, log_sum = _forward(backend, heads, tree, causal, scoring)
        ctx.save_for_backward(q, k, v, offsets, parents, out, log_sum)
        ctx.tree, ctx.causal, ctx.scoring, ctx.backend = tree, causal, scoring, backend
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("attention", d_out)
        q, k, v, offsets, parents, out, log_sum = ctx.saved_tensors
        heads, rest = Heads(q, k, v), (ctx.causal, ctx.scoring, out, log_sum, d_out)
        # Compiled autograd traces the backward pass of an eager call too.
        if torch.compiler.is_compiling() or ctx.tree is None:
            gradients = _traced_backward(ctx.backend, heads, offsets, parents, *rest)
        else:
            gradients = _backward(ctx.backend, heads, ctx.tree, *rest)
        return *gradients, None, None, None, None, None, None
