"""One call of a recurrence over a tree, in the form that every back end takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops.tree_attention.tree import SegmentTree

NORM_EPS = 1e-6


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None  # None in linear attention
    initial: Tensor | None


class Gradients(NamedTuple):
    """Contiguous tensors to fill, and None for those that are not wanted."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    g: Tensor | None
    beta: Tensor | None
    initial: Tensor | None


class Settings(NamedTuple):
    scale: float
    normalize: bool


class Run(NamedTuple):
    """Rows `start:end`, which continue from the final state of the run `parent`."""

    start: int
    end: int
    parent: int


class Runs:
    """A tree of segments, reduced to the places where a state forks or is asked for.

    Each root is an empty run with parent -1, whose state is the initial one. No other run is empty,
    and a segment that only continues the rows before it is part of their run. The order is depth
    first with the largest child last, so a walk holds few states at once.
    """

    def __init__(self, tree: SegmentTree, finals: tuple[int, ...]) -> None:
        runs, ends_in = _without_empty_segments(tree)
        children: list[list[int]] = [[] for _ in runs]
        tokens = [run.end - run.start for run in runs]
        for i, run in reversed(list(enumerate(runs))):
            if run.parent >= 0:
                children[run.parent].append(i)
                tokens[run.parent] += tokens[i]

        asked = {ends_in[i] for i in finals}
        pending = [i for i, run in enumerate(runs) if run.parent < 0][::-1]
        place = {-1: -1}
        self.roots = len(pending)
        self.runs: list[Run] = []
        while pending:
            i = pending.pop()
            start, end, parent = runs[i]
            while parent >= 0 and i not in asked and [runs[c].start for c in children[i]] == [end]:
                i = children[i][0]
                end = runs[i].end
            place[i] = len(self.runs)
            self.runs.append(Run(start, end, place[parent]))
            pending += sorted(children[i], key=tokens.__getitem__, reverse=True)

        depths: list[int] = []
        for run in self.runs:
            depths.append(0 if run.parent < 0 else depths[run.parent] + 1)
        self.tree, self.levels = tree, max(depths, default=0)
        self.finals = [place[ends_in[i]] for i in finals]
        with torch.inference_mode(False):
            self.table = torch.tensor(self.runs, dtype=torch.int64, device="cpu").view(-1, 3)
            self.final_table = torch.tensor(self.finals, dtype=torch.int64, device="cpu")


def _without_empty_segments(tree: SegmentTree) -> tuple[list[Run], list[int]]:
    """A run for each root and each segment with tokens, and the run in which each segment ends."""
    runs: list[Run] = []
    ends_in: list[int] = []
    for segment in tree.segments:
        if segment.parent < 0:
            runs.append(Run(segment.start, segment.start, -1))
        last = len(runs) - 1 if segment.parent < 0 else ends_in[segment.parent]
        if segment.end > segment.start:
            runs.append(Run(segment.start, segment.end, last))
            last = len(runs) - 1
        ends_in.append(last)
    return runs, ends_in
