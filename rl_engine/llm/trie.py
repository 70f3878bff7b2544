"""Lays sequences out as one row in which the tokens that open several of them stand once."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain, takewhile
from typing import NamedTuple

import torch

from rl_engine.llm.batching import Tree, integers

# On a GPU a short segment still costs attention a whole tile, or a library a whole call.
_GPU_LEAST_SHARED = 32

Parts = list[list[int]]
"""A sequence, as its prompt and whatever follows it."""


class Trie(NamedTuple):
    ids: list[int]
    tree: Tree
    rows: list[list[int]]
    """For each sequence, where in `ids` its tokens lie."""


def lay_out(sequences: Sequence[Parts], device: torch.device, *, drop_last: bool = False) -> Trie:
    """In sorted order, a sequence shares most with the one before it, and adds only its other
    tokens. So a group's prompt, a system prompt and the common opening of answers all run once.
    """
    least = 1 if device.type == "cpu" else _GPU_LEAST_SHARED
    ids: list[int] = []
    positions: list[int] = []
    follows: dict[int, int] = {}  # the first row of each branch, and the row before it on its path
    rows: list[list[int]] = [[] for _ in sequences]
    before = None
    for i in sorted(range(len(sequences)), key=sequences.__getitem__):
        tokens = [*chain(*sequences[i])][: -1 if drop_last else None]
        if before is not None:
            shared = _shared(sequences[before], sequences[i], least)
            rows[i] = rows[before][: min(shared, len(tokens))]
        if new := range(len(rows[i]), len(tokens)):
            follows[len(ids)] = rows[i][-1] if rows[i] else -1
        rows[i] += range(len(ids), len(ids) + len(new))
        ids += tokens[new.start :]
        positions += new
        before = i

    offsets = sorted({len(ids), *follows, *(row + 1 for row in follows.values())})
    parents = [bisect_right(offsets, follows.get(start, start - 1)) - 1 for start in offsets[:-1]]
    tree = Tree(integers([positions], device), torch.tensor(offsets), torch.tensor(parents))
    return Trie(ids, tree, rows)


def _shared(a: Parts, b: Parts, least: int) -> int:
    """The tokens of their equal parts, and those in common after that if there are `least`."""
    whole = _common_length(a, b)
    extra = _common_length([*chain(*a[whole:])], [*chain(*b[whole:])])
    return sum(map(len, a[:whole])) + extra * (extra >= least)


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
