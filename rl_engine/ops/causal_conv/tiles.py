"""Cuts a tree into the tiles of the Triton kernels, each a run of tokens in one segment.

A tile's backward pass finishes the gradient of each token that only this tile reads. For the W - 1
inputs before it and its own last W - 1, it leaves partial sums in 2 (W - 1) rows of a workspace:
its edges. The gradients of the final states are numbered behind those of all tiles.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rl_engine.ops.causal_conv.arguments import Sequences, Window, count_roots, slide, windows

TOKENS = 32  # to a tile

_Tile = tuple[int, int, Window]  # its first token, its end, and the inputs before it


def tiles(inputs: Sequences, reach: int) -> Tensor:
    """A row `(start, end, *window)` for each tile, and then one with no token for each final."""

    def build() -> list[Tensor]:
        runs, finals = _cut(inputs, reach)
        rows = [(start, end, *window) for start, end, window in runs]
        return [_table(rows + [(0, 0, *window) for window in finals], 2 + reach)]

    name = "convolution's tiles", reach, inputs.finals
    return inputs.tree.cached(name, inputs.x.device, build)[0]


def edge_sums(inputs: Sequences, reach: int) -> list[Tensor]:
    """A row `(input, first, end)` for each input at an edge, and the list that those point into.

    An input's gradient is the sum of the edges `list[first:end]`. Every initial row has one.
    """

    def build() -> list[Tensor]:
        runs, finals = _cut(inputs, reach)
        tokens, initial_rows = inputs.x.shape[0], count_roots(inputs.tree) * reach
        edges: dict[int, list[int]] = {tokens + row: [] for row in range(initial_rows)}

        def add(window: Window, first: int) -> None:
            for edge, row in enumerate(window, first):
                edges.setdefault(row, []).append(edge)

        for i, (start, end, window) in enumerate(runs):
            add(window[: end - start], 2 * i * reach)  # The rest are still in the later window.
            add(slide(window, start, end), (2 * i + 1) * reach)
        for i, window in enumerate(finals):
            add(window, (2 * len(runs) + i) * reach)
        bounds = [0, *accumulate(map(len, edges.values()))]
        sums = [(row, bounds[i], bounds[i + 1]) for i, row in enumerate(edges)]
        return [_table(sums, 3), _table([(x,) for listed in edges.values() for x in listed], 1)]

    name = "convolution's edges", reach, inputs.finals
    return inputs.tree.cached(name, inputs.x.device, build)


def _cut(inputs: Sequences, reach: int) -> tuple[list[_Tile], list[Window]]:
    before, after = windows(inputs.tree, reach)
    runs = [
        (first, min(first + TOKENS, end), slide(window, start, first))
        for (start, end, _, _), window in zip(inputs.tree.segments, before, strict=True)
        for first in range(start, end, TOKENS)
    ]
    return runs, [after[segment] for segment in inputs.finals]


def _table(rows: Sequence[tuple[int, ...]], width: int) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, width)
