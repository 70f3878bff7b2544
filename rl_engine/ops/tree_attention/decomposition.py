"""A tree's attention as a few calls of a library that knows only independent sequences.

The first call is each segment against itself. Then, for each depth, the queries of all of an
ancestor's descendants are one sequence against that ancestor's keys, which are so read once.
No sequence is ever empty: libraries disagree on what such a row returns.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops.tree_attention.tree import Scoring, SegmentTree, TreeSegment, lasting_place

Rows = slice | Tensor


class LibraryCall(NamedTuple):
    queries: Rows
    keys: Rows
    lengths: list[tuple[int, int]]  # the queries and keys of each sequence
    bounds: tuple[Tensor, Tensor]  # their int32 running sums, on the device
    longest: tuple[int, int]  # no less than the largest of each
    scale: float
    softcap: float
    causal: bool = False
    lookback: int = -1  # how many keys before its own a query sees; -1 is all


class _Side:
    """The queries or the keys of one call: for each sequence, the segments that it joins."""

    def __init__(self, sequences: Sequence[Sequence[TreeSegment]]) -> None:
        self.lengths = [sum(s.end - s.start for s in sequence) for sequence in sequences]
        self.longest = max(self.lengths)
        self._segments = segments = [s for sequence in sequences for s in sequence]
        adjacent = all(a.end == b.start for a, b in pairwise(segments))
        self._view = slice(segments[0].start, segments[-1].end) if adjacent else None

    def on(self, device: torch.device, tree: SegmentTree, name: object) -> tuple[Rows, Tensor]:
        bounds, *index = tree.cached(name, device, self._tables)
        return self._view or index[0], bounds

    def _tables(self) -> list[Tensor]:
        bounds = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device="cpu")
        if self._view:
            return [bounds]
        runs = [torch.arange(s.start, s.end, device="cpu") for s in self._segments]
        return [bounds, torch.cat(runs)]


@functools.lru_cache(maxsize=16)
def _plan(tree: SegmentTree) -> list[tuple[_Side, _Side, list[tuple[int, int]]]]:
    filled = [s for s in tree.segments if s.end > s.start]
    levels: dict[int, dict[TreeSegment, list[TreeSegment]]] = defaultdict(lambda: defaultdict(list))
    for segment in filled:
        _, *ancestors = (s for s in tree.path(segment) if s.end > s.start)
        for depth, ancestor in enumerate(reversed(ancestors)):
            levels[depth][ancestor].append(segment)
    own = _Side([[s] for s in filled])
    sides = [(own, own)]
    sides += [(_Side([*level.values()]), _Side([[s] for s in level])) for level in levels.values()]
    return [(q, k, list(zip(q.lengths, k.lengths, strict=True))) for q, k in sides]


def calls(
    tree: SegmentTree, causal: bool, scoring: Scoring, device: torch.device
) -> list[LibraryCall]:
    """Splits a tree's attention into library calls.

    The tree must have tokens, and the window must be at least its `longest_shared_path`.
    """
    build = functools.partial(_calls, tree, causal, scoring, device)
    place = lasting_place(device)
    return build() if place is None else tree.planned(("calls", causal, scoring, place), build)


def _calls(
    tree: SegmentTree, causal: bool, scoring: Scoring, device: torch.device
) -> list[LibraryCall]:
    result = []
    for i, (q, k, lengths) in enumerate(_plan(tree)):
        queries, q_bounds = q.on(device, tree, ("queries", i))
        keys, k_bounds = (queries, q_bounds) if k is q else k.on(device, tree, ("keys", i))
        # With a maximum of one query, FlashAttention decodes and changes the log-sum-exp layout.
        longest = max(q.longest, 2), k.longest
        bounds = q_bounds, k_bounds
        result.append(
            LibraryCall(queries, keys, lengths, bounds, longest, scoring.scale, scoring.softcap)
        )
    lookback = scoring.window - 1 if scoring.window < result[0].longest[1] else -1
    return [result[0]._replace(causal=causal, lookback=lookback), *result[1:]]


@functools.lru_cache(maxsize=16)
def longest_shared_path(tree: SegmentTree) -> int:
    """The smallest window that hides no ancestor's key from any query."""
    shared = (s for s in tree.segments if s.position and s.end > s.start)
    return max((s.position + s.end - s.start for s in shared), default=0)
