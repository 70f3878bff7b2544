"""What the convolution's kernels take, on every back end."""

from typing import NamedTuple

from torch import Tensor

from rl_engine.ops.tree_attention.tree import SegmentTree


class Filter(NamedTuple):
    weight: Tensor  # [C, W], contiguous
    bias: Tensor | None  # [C], contiguous
    silu: bool


class Sequences(NamedTuple):
    """The inputs over a tree. Both tensors are dense in their last dimension."""

    x: Tensor  # [N, C]
    initial: Tensor | None  # [roots, W - 1, C]
    tree: SegmentTree
    finals: tuple[int, ...]


class Gradients(NamedTuple):
    """Contiguous tensors to fill. One that is not wanted is None."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    initial: Tensor | None


Window = tuple[int, ...]
"""The last W - 1 inputs, oldest first, numbered among the rows of `x` and then of `initial`."""


def windows(tree: SegmentTree, reach: int) -> tuple[list[Window], list[Window]]:
    """The window of `reach` inputs before each segment, and the one after it."""
    before: list[Window] = []
    after: list[Window] = []
    unused = tree.segments[-1].end if tree.segments else 0
    for start, end, parent, _ in tree.segments:
        if parent < 0:
            before.append(tuple(range(unused, unused + reach)))
            unused += reach
        else:
            before.append(after[parent])
        after.append(slide(before[-1], start, end))
    return before, after


def slide(window: Window, start: int, end: int) -> Window:
    """`window` once the tokens `start:end` have entered it."""
    return (*window[end - start :], *range(max(start, end - len(window)), end))


def count_roots(tree: SegmentTree) -> int:
    return tree.planned("roots", lambda: sum(segment.parent < 0 for segment in tree.segments))
