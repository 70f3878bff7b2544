"""Micro-batches, and how to make the padded ones that suit every model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.llm.samples import Sample, Segment, TokenLayout

Places = dict[Sample, range]
"""Where each sample's trained tokens lie among those of all the samples of a step."""

Row = Sequence[Sample]
"""The samples that one row of the data gave, such as a pair or a group."""


class Tree(NamedTuple):
    """How one row of packed tokens divides into segments."""

    positions: Tensor
    """`[1, T]`: each token's place along the path from its root."""
    offsets: Tensor
    parents: Tensor
    """Both on the host, as `ops.attention` takes them."""
    long_rope: bool = False
    """Whether its samples get the rotation that the model has for long sequences."""


class ImageSequence(NamedTuple):
    """Where a pass holds consecutive tokens of a sequence whose prompt has images."""

    prompt: Segment
    rows: Sequence[int]
    """Their places in the flattened input."""
    start: int = 0
    """The index of the first of them in the sequence: 0, or one that is past every image."""

    @property
    def holds_images(self) -> bool:
        return self.start == 0


@dataclass(eq=False)
class MicroBatch(TokenLayout):
    """B whole samples with N trained tokens in all.

    Only the policy reads `input_ids`, `tree`, `predictors`, `images` and `parts`. A loss sees the
    trained tokens alone, end to end as `[N]`, so it does not depend on how the model gets them.
    """

    samples: list[Sample]
    tokens: Tensor
    """`[N]`: the trained tokens."""
    offsets: Tensor
    """`[B + 1]`, on the host: where each sample's tokens begin among the N."""
    index: Tensor
    """`[N]`: each token's place among the trained tokens of the whole step."""
    input_ids: Tensor
    """`[1, T]` with a tree. Otherwise `[B, T]`, padded on the right."""
    tree: Tree | None
    predictors: Tensor
    """`[N]`: the place in the flattened `input_ids` that predicts each trained token."""
    last_tokens: Sequence[int] = ()
    """With a tree, the place in `input_ids` of the last token that is run of each sample."""
    images: Sequence[ImageSequence] = ()
    parts: Sequence["MicroBatch"] = ()
    """If there are any, the model runs on each of these in turn, and not on `input_ids`."""
    logprobs: Tensor | None = None
    """`[N]`: the log-probs that the policy last computed for it, without their gradient."""
    step_count: int = 0
    """How many tokens, samples or rows the step's loss is the mean of. The learner sets it."""


def token_places(samples: Sequence[Sample]) -> Places:
    ends = accumulate(len(sample.logprobs) for sample in samples)
    return {s: range(end - len(s.logprobs), end) for s, end in zip(samples, ends, strict=True)}


def unique_tokens(row: Row) -> int:
    """Count the tokens of some samples, with each shared segment once."""
    return sum(len(segment.ids) for segment in {s for sample in row for s in sample.segments})


def integers(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Make a tensor on `device`, without waiting for the work that is queued there."""
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=device.type == "cuda")


def assemble(
    input_ids: list[list[int]],
    tree: Tree | None,
    predictors: list[int],
    places: Places,
    device: torch.device,
    rows: Sequence[Sequence[int]] = (),
) -> MicroBatch:
    """Make the micro-batch of the samples in `places`, which are in the order of `predictors`.

    `rows` are the places of each sample's tokens in the flattened `input_ids`.
    """
    laid_out = zip(places, rows, strict=False)
    trained = (s for sample in places for s in sample.segments if s.logprobs is not None)
    return MicroBatch(
        samples=list(places),
        tokens=integers([token for segment in trained for token in segment.ids], device),
        offsets=torch.tensor([0, *accumulate(map(len, places.values()))]),
        index=integers([place for own in places.values() for place in own], device),
        input_ids=integers(input_ids, device),
        tree=tree,
        predictors=integers(predictors, device),
        last_tokens=[own[-1] for own in rows if own] if tree else (),
        images=[ImageSequence(s.segments[0], own) for s, own in laid_out if s.media],
    )


def padded_batches(
    places: Places, budget: int, device: torch.device, alone_above: int | None = None
) -> Iterator[MicroBatch]:
    """Yield each sample once, longest first. One that is over the budget by itself runs alone.

    So does one longer than `alone_above`, where a model's result depends on the width of its input.
    """
    order = sorted(places, key=lambda sample: -len(sample.ids))
    while order:
        width = len(order[0].ids) - 1  # The last token predicts nothing.
        count = max(budget // width, 1)
        if alone_above is not None and width >= alone_above:
            count, width = 1, width + 1
        taken, order = order[:count], order[count:]
        yield _padded({sample: places[sample] for sample in taken}, width, device)


def padded_row_batches(
    places: Places,
    rows: Sequence[Row],
    budget: int,
    device: torch.device,
    is_split: Callable[[Row], bool],
    alone_above: int | None,
) -> Iterator[MicroBatch]:
    """Yield whole rows, longest first. A row that `is_split` takes a pass for each sample."""

    def width_of(row: Row) -> int:
        return max(len(sample.ids) for sample in row) - 1

    taken: Places = {}
    width = 0
    for row in sorted(rows, key=width_of, reverse=True):
        own = {sample: places[sample] for sample in row}
        if is_split(row):
            whole = assemble([[]], None, [], own, device)
            whole.parts = [next(padded_batches({s: own[s]}, 1, device, alone_above)) for s in row]
            yield whole
            continue
        if taken and (len(taken) + len(row)) * width > budget:
            yield _padded(taken, width, device)
            taken = {}
        width = width if taken else width_of(row)
        taken |= own
    if taken:
        yield _padded(taken, width, device)


def rows_within(rows: Sequence[Row], budget: int) -> Iterator[list[Row]]:
    """Yield runs of rows that fit the budget when packed. A row over the budget runs alone."""
    part: list[Row] = []
    total = 0
    for row in rows:
        size = unique_tokens(row)
        if part and total + size > budget:
            yield part
            part, total = [], 0
        part.append(row)
        total += size
    if part:
        yield part


def _padded(places: Places, width: int, device: torch.device) -> MicroBatch:
    input_ids = [(s.ids + s.ids[-1:] * width)[:width] for s in places]
    predictors = [
        row * width + t - 1
        for row, sample in enumerate(places)
        for t, chosen in enumerate(sample.loss_mask)
        if chosen
    ]
    rows = [range(row * width, (row + 1) * width) for row in range(len(places))]
    return assemble(input_ids, None, predictors, places, device, rows)
