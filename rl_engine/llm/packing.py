"""Pack samples into micro-batches as trees, so that a shared segment is computed once."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, compress

import torch

from rl_engine.llm import trie
from rl_engine.llm.batching import MicroBatch, assemble
from rl_engine.llm.samples import Sample, Segment, by_prompt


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


def _lay_out(pack: _Pack, places: dict[Sample, range], device: torch.device) -> MicroBatch:
    sequences = [[segment.ids for segment in sample.segments] for sample in pack.samples]
    ids, tree, rows = trie.lay_out(sequences, device, drop_last=True)
    trained = (sample.loss_mask[1:] for sample in pack.samples)
    predictors = [*chain(*map(compress, rows, trained))]
    return assemble([ids], tree, predictors, {s: places[s] for s in pack.samples}, device)
