"""Runs a tree's calls on an attention library, and joins their results.

Forward weighs each call's output by its share of the softmax's denominator. Backward gives every
call the merged output and log-sum-exp: the library then rebuilds the true weights of its keys and
the true `out . d_out`, so the partial gradients simply add. No library knows of sinks, which are
merged in last.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_engine.ops.tree_attention import sink
from rl_engine.ops.tree_attention.decomposition import LibraryCall, Rows, calls
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree


class Library(NamedTuple):
    """Attention over the sequences of one call. A log-sum-exp is `[Hq, queries]` here."""

    attend: Callable[[Heads, LibraryCall], tuple[Tensor, Tensor]]
    """`(heads, call) -> (out, log_sum)`"""
    differentiate: Callable[[Heads, LibraryCall, Tensor, Tensor, Tensor], Heads]
    """`(heads, call, out, log_sum, d_out) -> gradients`"""
    one_head_size: bool = True
    """Whether values must have the keys' size, so that the smaller heads are padded."""

    def forward(
        self,
        heads: Heads,
        tree: SegmentTree,
        causal: bool,
        scoring: Scoring,
        out: Tensor,
        log_sum: Tensor,
    ) -> None:
        if len(out) == 0:
            return
        own, *shared = calls(tree, causal, scoring, out.device)
        heads, sinks = self._aligned_heads(heads), heads.sinks
        total, own_log = self.attend(heads, own)
        log_sum.copy_(own_log.T)
        if len(shared) + (sinks is not None) > 1:  # Each merge would round the result again.
            total = total.float()
        for call in shared:
            part, part_log = self.attend(_operands(heads, call), call)
            with _editing(total, call.queries) as rows, _editing(log_sum, call.queries) as logs:
                lead = (part_log.T - logs)[..., None]
                torch.addcmul(rows * (-lead).sigmoid(), part, lead.sigmoid(), out=rows)
                torch.logaddexp(logs, part_log.T, out=logs)
        if sinks is None:
            out.copy_(total[..., : out.shape[2]])
        else:
            sink.include(sinks, total[..., : out.shape[2]], log_sum, out)

    def backward(
        self,
        heads: Heads,
        tree: SegmentTree,
        causal: bool,
        scoring: Scoring,
        out: Tensor,
        log_sum: Tensor,
        d_out: Tensor,
        gradients: Heads,
    ) -> None:
        if len(out) == 0:
            return
        own, *shared = calls(tree, causal, scoring, out.device)
        if heads.sinks is not None and gradients.sinks is not None:
            gradients.sinks.copy_(sink.gradient_terms(heads.sinks, out, log_sum, d_out))
        heads = self._aligned_heads(heads)
        out, d_out = (_aligned(x, heads.v.shape[2]) for x in (out, d_out))

        def partial_gradients(call: LibraryCall) -> tuple[Tensor, ...]:
            rows = call.queries
            merged = _take(out, rows), _take(log_sum, rows).T.contiguous(), _take(d_out, rows)
            return self.differentiate(_operands(heads, call), call, *merged)[:3]

        totals = partial_gradients(own)
        if len(shared) > 1:  # A key is in one more call at most, but a query in one for each depth.
            totals = totals[0].float(), *totals[1:]
        for call in shared:
            places = call.queries, call.keys, call.keys
            for total, place, part in zip(totals, places, partial_gradients(call), strict=True):
                with _editing(total, place) as rows:
                    rows.add_(part)
        for gradient, total in zip(gradients[:3], totals, strict=True):
            gradient.copy_(total[..., : gradient.shape[2]])

    def _aligned_heads(self, heads: Heads) -> Heads:
        q, k, v, _ = heads
        keys, values = k.shape[2], v.shape[2]
        if self.one_head_size:
            keys = values = max(keys, values)
        return Heads(_aligned(q, keys), _aligned(k, keys), _aligned(v, values))


def _aligned(x: Tensor, size: int) -> Tensor:
    """Pads heads to at least `size`, and aligns them: the libraries load 16 bytes unchecked.

    The zeros that widen a head change no score.
    """
    if missing := size + -size % 8 - x.shape[2]:
        return pad(x, (0, missing))
    if x.data_ptr() % 16 or any(stride == 0 or stride % 8 for stride in x.stride()[:2]):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _take(x: Tensor, rows: Rows) -> Tensor:
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def _operands(heads: Heads, call: LibraryCall) -> Heads:
    return Heads(_take(heads.q, call.queries), _take(heads.k, call.keys), _take(heads.v, call.keys))


@contextmanager
def _editing(x: Tensor, rows: Rows) -> Iterator[Tensor]:
    """Yields some rows of `x` to change in place. No row comes twice, so it needs no atomics."""
    taken = _take(x, rows)
    yield taken
    if isinstance(rows, Tensor):
        words = torch.int64 if x.ndim == 3 else x.dtype  # A scatter moves one element a thread.
        x.view(words).index_copy_(0, rows, taken.view(words))
