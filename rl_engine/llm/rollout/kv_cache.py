"""The packed engine's paged KV cache: its memory, and which sequence holds which part of it.

The cache is an array of slots, and a slot holds one token's keys and values. Padding rows write to
slot 0. A prompt's slots are shared by its group, and a completion takes its own a block at a time.

Attention reads a sequence as runs of neighbouring slots, and is fastest with a few long runs. So a
block follows the one before it where it can, and a new run is placed where it has room to grow.
A sequence that would still have more than `MAX_RUNS` causes the cache to be compacted.

Convolutions and recurrences keep a state of a fixed size, and no keys. The cache has a pool of
those, of which each prompt and each running completion holds one. State 0 is always zeros.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.ops.upload import upload

MAX_RUNS = 4
_MOVED_BYTES = 32 << 20  # at a time, unless one head of one layer is more
_START = attrgetter("start")

Move = Callable[[Sequence[range], Sequence[range]], None]
"""Copies what some runs of slots hold to others, which may overlap them."""


def least_slots(prompt_tokens: int, new_tokens: int) -> int:
    """Return the size of the smallest cache in which any such completion can be sampled."""
    # Padding takes one slot. A completion's last token is never run, so it takes none.
    return prompt_tokens + new_tokens


def slots_of(runs: Sequence[range], device: torch.device) -> Tensor:
    """Return all the numbers in `runs`, on `device`."""
    return upload(torch.cat([torch.arange(run.start, run.stop) for run in runs]), device)


@dataclass(eq=False)
class Allocation:
    """The slots that one prompt or one completion holds."""

    limit: int
    """The most slots that it can ever need."""
    runs: list[range] = field(default_factory=list)
    """Its slots, in the order of its tokens."""
    size: int = 0
    state: int = 0
    """Its place in the pool of states, if it has one."""
    shift: int = 0
    """For a prompt, the position less the index of the tokens after it. Images may lower that."""

    def between(self, start: int, stop: int) -> list[range]:
        """Return the runs that hold its tokens from `start` up to `stop`."""
        found = []
        for run in self.runs:
            if part := run[max(start, 0) : max(stop, 0)]:
                found.append(part)
            start, stop = start - len(run), stop - len(run)
        return found


class BlockAllocator:
    """Hands out the slots of the cache. It holds no tensors.

    A block is cut short at a sequence's limit or at the end of a gap, so every slot can be used.

    Attributes:
        free: the number of slots that no one holds.
    """

    def __init__(self, slots: int, block_size: int, move: Move) -> None:
        self.free = slots - 1
        self._slots, self._block_size, self._move = slots, block_size, move
        self._gaps = [range(1, slots)] if slots > 1 else []  # in order, and never adjacent
        self._ending_at: dict[int, Allocation] = {}

    def grow(self, own: Allocation, size: int) -> None:
        """Add blocks to `own` until it has at least `size` slots. Enough must be free."""
        whole_blocks = min(size + -size % self._block_size, own.limit)
        while own.size < size:
            end = own.runs[-1].stop if own.runs else 0
            index = bisect_left(self._gaps, end, key=_START)
            if index < len(self._gaps) and self._gaps[index].start == end:
                taken = self._take(index, end, whole_blocks - own.size)
                own.runs[-1] = range(own.runs[-1].start, taken.stop)
            elif len(own.runs) == MAX_RUNS:
                self._compact(own, min(whole_blocks - own.size, self.free))
                continue
            else:
                wanted = whole_blocks - own.size
                taken = self._take(*self._place(wanted, own.limit - own.size), wanted)
                own.runs.append(taken)
            own.size += len(taken)
            self._ending_at.pop(end, None)
            self._ending_at[taken.stop] = own

    def release(self, own: Allocation) -> None:
        """Take back all the slots of `own`."""
        gaps = self._gaps
        for run in own.runs:
            self._ending_at.pop(run.stop, None)
            first = last = bisect_left(gaps, run.start, key=_START)
            start, stop = run.start, run.stop
            if first and gaps[first - 1].stop == start:
                first -= 1
                start = gaps[first].start
            if last < len(gaps) and gaps[last].start == stop:
                stop = gaps[last].stop
                last += 1
            gaps[first:last] = [range(start, stop)]
        self.free += own.size
        own.runs, own.size = [], 0

    def _place(self, wanted: int, limit: int) -> tuple[int, int]:
        """Return the gap and the first slot for a new run that may grow to `limit` slots."""
        gaps = self._gaps
        # The sequence that ends at a gap may yet grow into it.
        before = (self._ending_at.get(gap.start) for gap in gaps)
        spare = [len(g) - (x.limit - x.size if x else 0) for g, x in zip(gaps, before, strict=True)]
        if enough := [i for i in range(len(gaps)) if spare[i] >= limit]:
            index = min(enough, key=spare.__getitem__)
            return index, gaps[index].stop - spare[index]
        # Otherwise the two share a gap.
        shares = [
            max(n, len(g) // 2, min(len(g), wanted)) for g, n in zip(gaps, spare, strict=True)
        ]
        index = max(range(len(gaps)), key=shares.__getitem__)
        return index, gaps[index].stop - min(shares[index], limit)

    def _compact(self, growing: Allocation, wanted: int) -> None:
        """Give every sequence one run and room after it, of `wanted` more slots for `growing`."""
        held = sorted(self._ending_at.values(), key=lambda own: own.runs[0].start)
        share = (self.free - wanted) // sum(own.size < own.limit for own in held)
        share -= share % self._block_size
        sources, targets, start = [], [], 1
        self._gaps, self._ending_at = [], {}
        for own in held:
            run = range(start, start + own.size)
            if own.runs != [run]:
                sources += own.runs
                targets.append(run)
            own.runs, self._ending_at[run.stop] = [run], own
            room = min(share + (wanted if own is growing else 0), own.limit - own.size)
            start = self._slots if own is held[-1] else run.stop + room
            if start > run.stop:
                self._gaps.append(range(run.stop, start))
        self._move(sources, targets)

    def _take(self, index: int, start: int, most: int) -> range:
        gap = self._gaps[index]
        taken = range(start, min(start + most, gap.stop))
        left = range(gap.start, start), range(taken.stop, gap.stop)
        self._gaps[index : index + 1] = filter(None, left)
        self.free -= len(taken)
        return taken


class KVCache:
    """The keys and values of all attention layers, and the states of all recurrent ones.

    Attributes:
        slots: how many tokens it holds.
        layers: the keys `[slots, Hkv, D]` and the values `[slots, Hkv, Dv]` of each attention call
            in a pass. Calls that share keys have the same tensors.
        pool: how many states it holds.
        states: those of each recurrence in a pass, `[pool, ...]`.
    """

    def __init__(self, policy: LanguagePolicy, slots: int, pool: int = 0) -> None:
        layout = policy.cache_layout
        assert layout is not None
        self.slots, self.pool, self._device = slots, pool, policy.device
        self._tensors = _carve(slots, [*chain(*layout.heads)], policy.dtype, policy.device)
        self.layers = [self._tensors[2 * i : 2 * i + 2] for i in layout.calls]
        self.states = _carve(pool, layout.states, torch.float32, policy.device)
        for states in self.states:
            states[:1].zero_()

    def fork(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy these states of the pool to others."""
        old, new = (upload(torch.tensor(x), self._device) for x in (sources, targets))
        for states in self.states:
            states.index_copy_(0, new, states.index_select(0, old))

    def move(self, sources: Sequence[range], targets: Sequence[range]) -> None:
        """Copy the keys and values in `sources` to `targets`, which may overlap them."""
        old, new = (slots_of(runs, self._device) for runs in (sources, targets))
        for x in self._tensors:
            heads = max(_MOVED_BYTES // (len(old) * x.shape[2] * x.element_size()), 1)
            for part in x.split(heads, 1):
                part.index_copy_(0, new, part.index_select(0, old))


def _carve(
    rows: int, shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Return an empty tensor `[rows, *shape]` for each of `shapes`."""
    # They are parts of one, so that it is freed whole and leaves no holes in the heap. It is not
    # filled, so on the CPU a page takes memory only once it is written to.
    sizes = [rows * math.prod(shape) for shape in shapes]
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    return [part.view(rows, *shape) for part, shape in zip(parts, shapes, strict=True)]
