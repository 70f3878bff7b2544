"""Pack samples into micro-batches as prefix trees, so that shared tokens are computed once."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, takewhile
from typing import NamedTuple

import torch

from rl_engine.llm.model.batching import MicroBatch, Tree, assemble, integers
from rl_engine.llm.samples import Media, Sample, Segment, by_prompt

# The fixed cost of a pass, as a number of tokens that would take as long.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 64, 512


class _Pack:
    """The samples of one micro-batch."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.lengths: dict[Segment, int] = {}
        """How many tokens of each segment the model runs, at most."""
        self.size = 0

    def cost(self, sample: Sample) -> int:
        """Return the number of tokens that `sample` would add."""
        return sum(
            max(n - self.lengths.get(segment, 0), 0) for segment, n in _tokens_to_run(sample)
        )

    def add(self, sample: Sample) -> None:
        self.size += self.cost(sample)
        self.samples.append(sample)
        for segment, length in _tokens_to_run(sample):
            self.lengths[segment] = max(length, self.lengths.get(segment, 0))


class Run(NamedTuple):
    """Consecutive micro-batches."""

    batches: Iterator[MicroBatch]
    shared: int = 0
    """How many tokens all of them begin with, which are worth a pass of their own."""


def packed_batches(
    places: dict[Sample, range], budget: int, device: torch.device
) -> Iterator[MicroBatch]:
    """Yield micro-batches of at most `budget` tokens that hold each sample once.

    A group stays whole if it fits, and a sample over the budget runs alone.
    """
    parts = [part for group in by_prompt(places) for part in _split(group, budget)]
    return _batches(_merged(parts, budget), places, device)


def packed_runs(places: dict[Sample, range], budget: int, device: torch.device) -> list[Run]:
    """Divide `places` as `packed_batches` does, but give a run to each group that is split.

    A group whose prompt is cheaper to repeat goes in the last run, with those that fit.
    """
    # Where the budget is small, tokens are dear.
    least = min(_CPU_PASS_TOKENS if device.type == "cpu" else _GPU_PASS_TOKENS, budget // 8)
    runs, others = [], []
    for group in by_prompt(places):
        parts = _split(group, budget)
        shared = _shared_prompt(group) if len(parts) > 1 else 0
        if shared * (len(parts) - 1) > least:
            runs.append(Run(_batches(parts, places, device), shared))
        else:
            others += parts
    return [*runs, Run(_batches(_merged(others, budget), places, device))]


def _merged(parts: list[_Pack], budget: int) -> list[_Pack]:
    """Put each part, largest first, in the first pack that has room for it."""
    packs: list[_Pack] = []
    for part in sorted(parts, key=lambda part: -part.size):
        if pack := next((pack for pack in packs if pack.size + part.size <= budget), None):
            for sample in part.samples:
                pack.add(sample)
        else:
            packs.append(part)
    return packs


def _batches(
    packs: list[_Pack], places: dict[Sample, range], device: torch.device
) -> Iterator[MicroBatch]:
    for pack in packs:
        yield packed_batch({sample: places[sample] for sample in pack.samples}, device)


def _shared_prompt(group: list[Sample]) -> int:
    """Count the tokens that all the samples begin with, short of the first that predicts one.

    Every part of the group lays these out first, and has at least one more token to run.
    """
    length = 0
    for first, *others in zip(*(sample.segments for sample in group), strict=False):
        if first.logprobs is not None or any(other is not first for other in others):
            break
        length += len(first.ids)
    return max(min(length - 1, *(len(sample.ids) - 2 for sample in group)), 0)


def packed_batch(places: dict[Sample, range], device: torch.device) -> MicroBatch:
    """Pack exactly the samples of `places`, in that order, into one micro-batch."""
    sequences = [[segment.ids for segment in sample.segments] for sample in places]
    ids, tree, rows = lay_out(sequences, [s.media for s in places], device, drop_last=True)
    trained = (sample.loss_mask[1:] for sample in places)
    predictors = [*chain(*map(compress, rows, trained))]
    return assemble([ids], tree, predictors, places, device, rows)


def _tokens_to_run(sample: Sample) -> Iterator[tuple[Segment, int]]:
    """Yield each segment with its number of tokens to run. A sample's last predicts nothing."""
    left = len(sample.ids) - 1
    for segment in sample.segments:
        yield segment, min(left, len(segment.ids))
        left = max(left - len(segment.ids), 0)


def _split(group: list[Sample], budget: int) -> list[_Pack]:
    """Split a group into as few packs as the budget allows, and as evenly as possible.

    Samples that share segments stay together.
    """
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


# On a GPU a short segment still costs attention a whole tile, or a library a whole call.
_GPU_MIN_SHARED = 32

Parts = list[list[int]]
"""A sequence, as its prompt and whatever follows it."""


class Trie(NamedTuple):
    """Sequences laid out as one row of `ids`, in which each shared prefix appears once."""

    ids: list[int]
    tree: Tree
    rows: list[list[int]]
    """For each sequence, where in `ids` its tokens lie."""


def lay_out(
    sequences: Sequence[Parts],
    media: Sequence[Media | None],
    device: torch.device,
    *,
    drop_last: bool = False,
) -> Trie:
    """Build the prefix tree of the sequences, without their last tokens if `drop_last`.

    In sorted order, a sequence shares most with the one before it, and adds only its other tokens.
    So a group's prompt, a system prompt and the common opening of answers all run once. Sequences
    share nothing unless their prompts have the same `media`.
    """
    images = [own.key if own else "" for own in media]
    least = 1 if device.type == "cpu" else _GPU_MIN_SHARED
    ids: list[int] = []
    positions: list[int] = []
    follows: dict[int, int] = {}  # the first row of each branch, and the row before it on its path
    rows: list[list[int]] = [[] for _ in sequences]
    before = None
    for i in sorted(range(len(sequences)), key=lambda i: (images[i], sequences[i])):
        tokens = [*chain(*sequences[i])][: -1 if drop_last else None]
        if before is not None and images[before] == images[i]:
            shared = _shared_length(sequences[before], sequences[i], least)
            rows[i] = rows[before][: min(shared, len(tokens))]
        if new := range(len(rows[i]), len(tokens)):
            follows[len(ids)] = rows[i][-1] if rows[i] else -1
        rows[i] += range(len(ids), len(ids) + len(new))
        ids += tokens[new.start :]
        positions += new
        before = i

    offsets = sorted({len(ids), *follows} | {row + 1 for row in follows.values()})
    parents = [bisect_right(offsets, follows.get(start, start - 1)) - 1 for start in offsets[:-1]]
    tree = Tree(integers([positions], device), torch.tensor(offsets), torch.tensor(parents))
    return Trie(ids, tree, rows)


def _shared_length(a: Parts, b: Parts, least: int) -> int:
    """Count the tokens of the equal parts, and those in common after them if at least `least`."""
    whole = _common_length(a, b)
    extra = _common_length([*chain(*a[whole:])], [*chain(*b[whole:])])
    return sum(map(len, a[:whole])) + (extra if extra >= least else 0)


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
