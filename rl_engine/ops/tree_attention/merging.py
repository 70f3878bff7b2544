"""Runs a tree's calls on an attention library, and joins their results.

Forward weighs each call's output by its share of the softmax's denominator. Backward gives every
call the merged output and log-sum-exp: the library then rebuilds the true weights of its keys and
the true `out . d_out`, so the partial gradients simply add.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_engine.ops.tree_attention.decomposition import LibraryCall, Rows, calls
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree


class Library(NamedTuple):
    """Attention over the sequences of one call. A log-sum-exp is `[Hq, queries]` here."""

    attend: Callable[[Heads, LibraryCall], tuple[Tensor, Tensor]]
    """`(heads, call) -> (out, log_sum)`"""
    differentiate: Callable[[Heads, LibraryCall, Tensor, Tensor, Tensor], Heads]
    """`(heads, call, out, log_sum, d_out) -> gradients`"""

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
        heads = Heads(*map(_aligned, heads))
        total, own_log = self.attend(heads, own)
        log_sum.copy_(own_log.T)
        if len(shared) > 1:  # Otherwise each depth would round the running result again.
            total = total.float()
        for call in shared:
            part, part_log = self.attend(_operands(heads, call), call)
            with _editing(total, call.queries) as rows, _editing(log_sum, call.queries) as logs:
                lead = (part_log.T - logs)[..., None]
                torch.addcmul(rows * (-lead).sigmoid(), part, lead.sigmoid(), out=rows)
                torch.logaddexp(logs, part_log.T, out=logs)
        out.copy_(total[..., : out.shape[2]])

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
        heads, out, d_out = Heads(*map(_aligned, heads)), _aligned(out), _aligned(d_out)

        def partial_gradients(call: LibraryCall) -> Heads:
            rows = call.queries
            merged = _take(out, rows), _take(log_sum, rows).T.contiguous(), _take(d_out, rows)
            return self.differentiate(_operands(heads, call), call, *merged)

        totals = partial_gradients(own)
        if len(shared) > 1:  # A key is in one more call at most, but a query in one for each depth.
            totals = totals._replace(q=totals.q.float())
        for call in shared:
            places = call.queries, call.keys, call.keys
            for total, place, part in zip(totals, places, partial_gradients(call), strict=True):
                with _editing(total, place) as rows:
                    rows.add_(part)
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total[..., : gradient.shape[2]])


def _aligned(x: Tensor) -> Tensor:
    """Aligns and pads heads for the libraries, which load 16 bytes at a time unchecked.

    The zeros that widen a head change no score.
    """
    if missing := -x.shape[2] % 8:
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
