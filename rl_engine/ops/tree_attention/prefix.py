"""Tree attention after a prefix that has keys and values but no queries.

The kernels take one query for each key, and there are two ways to give them that. T queries after
a prefix of P keys need T * P scores against it.

`_Padded` makes the prefix the tree's root, with queries of zeros, which wastes P * P / 2 scores.
`_Blocks` cuts the prefix into segments that are not causal, and deals all the real queries out over
the rows and heads of each. That wastes about a quarter of T * P at most. The segments' results are
then merged with the tree's own, as in `merging`.

Either way, nothing of the prefix's length is kept for the backward pass but the prefix itself.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_engine.ops.derivatives import refuse_second_order
from rl_engine.ops.tree_attention import _backend, _backward, _check, _forward
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree, tree_of

_MIN_BLOCK = 128  # keys; a smaller segment would not fill a kernel's tiles
_MIN_HEADS = 4  # query heads to a key head in a segment, of which the last is partly padding

Prefix = tuple[Tensor, Tensor]
"""Keys `[P, Hkv, D]` and values `[P, Hkv, Dv]`."""


def attention_after(
    prefix: Prefix,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    parents: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal `ops.attention`, in which every root of the tree follows `prefix`."""
    heads = Heads(q, k, v, sinks)
    scoring, length = _check(heads, scale, window, softcap), len(prefix[0])
    tree = tree_of(offsets, parents, len(q))
    if scoring.window >= length + tree.longest_path:
        scoring = scoring._replace(window=0)

    way: _Blocks | _Padded | None = None
    if length > max(len(q), _MIN_BLOCK) and not scoring.window:
        backend = _backend(heads, offsets, parents, tree, scoring)
        if backend != "torch":  # Its backward pass ignores a merged output.
            key = "deal", q.shape[1], prefix[0].shape
            way = _Blocks(backend, tree, tree.planned(key, partial(_Deal, q, prefix[0])), scoring)
    if way is None:
        seen = min(length, scoring.window or length)
        rooted = tree.planned(("rooted", seen), partial(_under_root, seen, offsets, parents))
        way = _Padded(_backend(heads, *rooted, scoring), rooted[2], scoring, seen)
    return _AttentionAfter.apply(way, *prefix, *heads)


def _under_root(rows: int, offsets: Tensor, parents: Tensor) -> tuple[Tensor, Tensor, SegmentTree]:
    """The offsets, parents and tree after a first segment of `rows` is put above every root."""
    offsets, parents = pad(offsets + rows, (1, 0)), pad(parents + 1, (1, 0), value=-1)
    return offsets, parents, tree_of(offsets, parents, int(offsets[-1]))


class _AttentionAfter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, way: "_Blocks | _Padded", keys: Tensor, values: Tensor, *heads: Any
    ) -> Tensor:
        out, log_sum = way.forward(Heads(*heads), (keys, values))
        ctx.save_for_backward(keys, values, *heads, out, log_sum)
        ctx.way = way
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("attention", d_out)
        keys, values, *heads, out, log_sum = ctx.saved_tensors
        per_query, sinks_train = (out, log_sum, d_out), ctx.needs_input_grad[-1]
        of_prefix, own = ctx.way.backward(Heads(*heads), (keys, values), per_query, sinks_train)
        return None, *of_prefix, *own


class _Padded(NamedTuple):
    """One call, on a tree whose root is the last `seen` keys of the prefix."""

    backend: str
    tree: SegmentTree
    scoring: Scoring
    seen: int

    def forward(self, heads: Heads, prefix: Prefix) -> tuple[Tensor, Tensor]:
        out, log_sum = _forward(*self._arguments(heads, prefix))
        return out[self.seen :].clone(), log_sum[self.seen :].clone()

    def backward(
        self, heads: Heads, prefix: Prefix, per_query: tuple[Tensor, ...], sinks_train: bool
    ) -> tuple[list[Tensor], Heads]:
        call = self._arguments(heads, prefix)
        padded = [_after_zeros(self.seen, x) for x in per_query]
        d_q, d_k, d_v, *d_sinks = _backward(*call, *padded, sinks_train=sinks_train)
        unseen = len(prefix[0]) - self.seen
        of_prefix = [_after_zeros(unseen, x[: self.seen]) for x in (d_k, d_v)]
        return of_prefix, Heads(*(x[self.seen :] for x in (d_q, d_k, d_v)), *d_sinks)

    def _arguments(self, heads: Heads, prefix: Prefix) -> tuple[Any, ...]:
        k, v = (torch.cat([a[-self.seen :], b]) for a, b in zip(prefix, heads[1:3], strict=True))
        joined = Heads(_after_zeros(self.seen, heads.q), k, v, heads.sinks)
        return self.backend, joined, self.tree, True, self.scoring


def _after_zeros(rows: int, x: Tensor) -> Tensor:
    return pad(x, (0, 0) * (x.ndim - 1) + (rows, 0))


class _Blocks(NamedTuple):
    """One call on the tree alone, with any sinks, and one on the segments of the prefix."""

    backend: str
    tree: SegmentTree
    deal: "_Deal"
    scoring: Scoring

    def forward(self, heads: Heads, prefix: Prefix) -> tuple[Tensor, Tensor]:
        deal = self.deal
        own, own_log = _forward(*self._on_tree(heads))
        parts, logs = map(deal.collect, _forward(*self._on_prefix(heads.q, prefix)))
        log_sum = torch.logaddexp(own_log, logs.logsumexp(0))
        out = (parts * (logs - log_sum).exp()[..., None]).sum(0)
        out.addcmul_(own, (own_log - log_sum).exp()[..., None])
        return own.copy_(out), own_log.copy_(log_sum)  # These have the kernels' dtypes and layout.

    def backward(
        self, heads: Heads, prefix: Prefix, per_query: tuple[Tensor, ...], sinks_train: bool
    ) -> tuple[list[Tensor], Heads]:
        deal = self.deal
        d_q, *others = _backward(*self._on_tree(heads), *per_query, sinks_train=sinks_train)
        dealt = map(deal.spread, per_query)
        parts, *of_prefix = _backward(*self._on_prefix(heads.q, prefix), *dealt)
        total = deal.collect(parts).sum(0, dtype=per_query[1].dtype).add_(d_q)
        return of_prefix, Heads(total.to(d_q.dtype), *others)

    def _on_tree(self, heads: Heads) -> tuple[Any, ...]:
        return self.backend, heads, self.tree, True, self.scoring

    def _on_prefix(self, q: Tensor, prefix: Prefix) -> tuple[Any, ...]:
        heads = Heads(self.deal.spread(q), *prefix)
        return self.backend, heads, self.deal.tree, False, self.scoring


class _Deal:
    """Places all the queries of each key head in the rows and heads of every segment of a prefix.

    The first `longer` segments have one row more than `rows`. Places that are left over hold zeros,
    and so add nothing to any gradient.
    """

    def __init__(self, q: Tensor, keys: Tensor) -> None:
        length, self._key_heads, _ = keys.shape
        self._tokens, self._queries = len(q), len(q) * q.shape[1] // self._key_heads
        self._count = max(min(-(-_MIN_HEADS * length // self._queries), length // _MIN_BLOCK), 1)
        self._rows, self._longer = divmod(length, self._count)
        self._heads = -(-self._queries // self._rows)
        starts = [i * self._rows + min(i, self._longer) for i in range(self._count + 1)]
        self.tree = tree_of(torch.tensor(starts, device="cpu"), None, length)

    def spread(self, x: Tensor) -> Tensor:
        """`[T, Hq, ...]` as `[P, Hkv * heads, ...]`."""
        rest, places = x.shape[2:], (self._rows + 1) * self._heads
        by_key_head = x.reshape(self._tokens, self._key_heads, -1, rest.numel()).transpose(0, 1)
        filled = pad(by_key_head.flatten(1, 2), (0, 0, 0, places - self._queries))
        block = filled.unflatten(1, (-1, self._heads)).transpose(0, 1)
        block = block.reshape(self._rows + 1, -1, *rest)
        return torch.cat([block] * self._longer + [block[:-1]] * (self._count - self._longer))

    def collect(self, x: Tensor) -> Tensor:
        """`[P, Hkv * heads, ...]` as `[segments, T, Hq, ...]`."""
        rest, edge = x.shape[2:], self._longer * (self._rows + 1)
        longer = x[:edge].unflatten(0, (self._longer, self._rows + 1))[:, :-1]
        blocks = torch.cat([longer, x[edge:].unflatten(0, (-1, self._rows))])
        by_key_head = blocks.unflatten(2, (self._key_heads, -1)).transpose(1, 2).flatten(2, 3)
        asked = by_key_head[:, :, : self._queries].unflatten(2, (self._tokens, -1))
        return asked.transpose(1, 2).reshape(self._count, self._tokens, -1, *rest)
