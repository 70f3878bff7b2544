"""Pack samples into micro-batches as trees, so that a shared segment is computed once."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import compress, takewhile

import torch

from rl_engine.llm.batching import MicroBatch, Tree, assemble, integers
from rl_engine.llm.samples import Sample, Segment, by_prompt

# On a GPU a short segment still costs attention a whole tile, or a library a whole call.
_GPU_LEAST_EXTRA = 32


class _Pack:
    """Samples that run together."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.lengths: dict[Segment, int] = {}
        """How many tokens of each segment the model runs, at most."""
        self.size = 0

    def cost(self, sample: Sample) -> int:
        """The tokens that `sample` would add."""
        return sum(max(n - self.lengths.get(segment, 0), 0) for segment, n in _needs(sample))

    def add(self, sample: Sample) -> None:
        self.size += self.cost(sample)
        self.samples.append(sample)
        for segment, length in _needs(sample):
            self.lengths[segment] = max(length, self.lengths.get(segment, 0))


def packed_batches(
    places: dict[Sample, range], budget: int, device: torch.device
) -> Iterator[MicroBatch]:
    """Each sample once. A group stays whole if it fits, and a sample over the budget runs alone."""
    parts = [part for group in by_prompt(places) for part in _split(group, budget)]
    packs: list[_Pack] = []
    for part in sorted(parts, key=lambda part: -part.size):
        if pack := next((pack for pack in packs if pack.size + part.size <= budget), None):
            for sample in part.samples:
                pack.add(sample)
        else:
            packs.append(part)
    for pack in packs:
        yield _lay_out(pack, places, device)


def _needs(sample: Sample) -> Iterator[tuple[Segment, int]]:
    """The tokens to run of each segment: all but the sample's last, which predicts nothing."""
    left = len(sample.ids) - 1
    for segment in sample.segments:
        yield segment, min(left, len(segment.ids))
        left = max(left - len(segment.ids), 0)


def _split(group: list[Sample], budget: int) -> list[_Pack]:
    """As few parts as the budget allows, and as even as they can be, with relatives together."""
    rank = {s: i for i, s in enumerate(dict.fromkeys(s for x in group for s in x.segments))}
    group = sorted(group, key=lambda sample: [rank[segment] for segment in sample.segments])
    parts = _fill(group, budget)
    if 1 < len(parts) < len(group):
        least = bisect_left(range(budget), True, key=lambda n: len(_fill(group, n)) <= len(parts))
        return _fill(group, least)
    return parts


def _fill(samples: Iterable[Sample], budget: int) -> list[_Pack]:
    packs: list[_Pack] = []
    for sample in samples:
        if not packs or packs[-1].size + packs[-1].cost(sample) > budget:
            packs.append(_Pack())
        packs[-1].add(sample)
    return packs


def _shared(a: Sample, b: Sample, least_extra: int) -> int:
    """How many leading tokens the two can run as one: their equal segments, and what they have in
    common after those if that is at least `least_extra` tokens."""
    pairs = zip(a.segments, b.segments, strict=False)
    whole = sum(len(x.ids) for x, _ in takewhile(lambda pair: pair[0].ids == pair[1].ids, pairs))
    rest = zip(a.ids[whole:], b.ids[whole:], strict=False)
    extra = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], rest))
    return min(whole + extra * (extra >= least_extra), len(a.ids) - 1, len(b.ids) - 1)


def _lay_out(pack: _Pack, places: dict[Sample, range], device: torch.device) -> MicroBatch:
    """In sorted order, a sample shares most with the one before it, and adds only its other tokens.

    So a system prompt, or an opening that completions have in common, also runs once.
    """
    least_extra = 1 if device.type == "cpu" else _GPU_LEAST_EXTRA
    ids: list[int] = []
    positions: list[int] = []
    follows: dict[int, int] = {}  # the first row of each branch, and the row before it on its path
    rows_of: dict[Sample, list[int]] = {}
    before: Sample | None = None
    for sample in sorted(pack.samples, key=lambda sample: [s.ids for s in sample.segments]):
        rows = rows_of[before][: _shared(before, sample, least_extra)] if before else []
        new = range(len(rows), len(sample.ids) - 1)
        if new:
            follows[len(ids)] = rows[-1] if rows else -1
        rows_of[sample], before = [*rows, *range(len(ids), len(ids) + len(new))], sample
        ids += sample.ids[new.start : new.stop]
        positions += new

    offsets = sorted({len(ids), *follows, *(row + 1 for row in follows.values())})
    parents = [bisect_right(offsets, follows.get(start, start - 1)) - 1 for start in offsets[:-1]]
    predictors = [
        row for sample in pack.samples for row in compress(rows_of[sample], sample.loss_mask[1:])
    ]
    tree = Tree(integers([positions], device), torch.tensor(offsets), torch.tensor(parents))
    return assemble([ids], tree, predictors, {s: places[s] for s in pack.samples}, device)
