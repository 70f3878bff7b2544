"""Micro-batches, and the padded ones that serve every model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.llm.samples import Sample


class Tree(NamedTuple):
    """How one row of packed tokens divides into segments."""

    positions: Tensor
    """`[1, T]`: each token's place along the path from its root."""
    offsets: Tensor
    parents: Tensor
    """Both on the host, as `ops.attention` takes them."""


@dataclass(frozen=True)
class MicroBatch:
    """B samples with N trained tokens in all.

    Only the policy reads `input_ids`, `tree` and `predictors`. A loss sees the trained tokens
    alone, laid end to end as `[N]`, so it does not depend on how the model gets the samples.
    """

    input_ids: Tensor
    """`[1, T]` with a tree. Else `[B, T]`, padded on the right, out of a causal model's sight."""
    tree: Tree | None
    predictors: Tensor
    """`[N]`: the place in the flattened `input_ids` that predicts each trained token."""
    tokens: Tensor
    """`[N]`: the trained tokens."""
    offsets: Tensor
    """`[B + 1]`, on the host: where each sample's tokens begin among the N."""
    index: Tensor
    """`[N]`: each token's place among the trained tokens of all the samples, in their order."""


def token_places(samples: Sequence[Sample]) -> dict[Sample, range]:
    """Where each sample's trained tokens lie among those of all the samples."""
    ends = accumulate(len(sample.logprobs) for sample in samples)
    return {s: range(end - len(s.logprobs), end) for s, end in zip(samples, ends, strict=True)}


def integers(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """A tensor on `device`, made without waiting for the work that is queued there."""
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=device.type == "cuda")


def assemble(
    input_ids: list[list[int]],
    tree: Tree | None,
    predictors: list[int],
    places: dict[Sample, range],
    device: torch.device,
) -> MicroBatch:
    """The micro-batch of the samples in `places`, in the order of `predictors`."""
    trained = (s for sample in places for s in sample.segments if s.logprobs is not None)
    return MicroBatch(
        input_ids=integers(input_ids, device),
        tree=tree,
        predictors=integers(predictors, device),
        tokens=integers([token for segment in trained for token in segment.ids], device),
        offsets=torch.tensor([0, *accumulate(map(len, places.values()))]),
        index=integers([place for own in places.values() for place in own], device),
    )


def padded_batches(
    places: dict[Sample, range], budget: int, device: torch.device, alone_above: int | None = None
) -> Iterator[MicroBatch]:
    """Each sample once, longest first. One that is over the budget by itself runs alone.

    So does one longer than `alone_above`, where a model's result depends on the width of its input.
    """
    order = sorted(places, key=lambda sample: -len(sample.ids))
    while order:
        width = len(order[0].ids) - 1  # the last token predicts nothing
        rows = max(budget // width, 1)
        if alone_above is not None and width >= alone_above:
            rows, width = 1, width + 1
        taken, order = order[:rows], order[rows:]
        input_ids = [(s.ids + s.ids[-1:] * width)[:width] for s in taken]
        predictors = [
            row * width + t - 1
            for row, sample in enumerate(taken)
            for t, chosen in enumerate(sample.loss_mask)
            if chosen
        ]
        yield assemble(input_ids, None, predictors, {s: places[s] for s in taken}, device)
