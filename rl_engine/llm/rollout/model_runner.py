"""The packed engine's model runner: it prefills prompts into the KV cache, and decodes from it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model import packing
from rl_engine.llm.model.attention_patch import Attend, CachedAttend
from rl_engine.llm.model.batching import integers
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.chunked_prefill import Chunk, chunk_attention
from rl_engine.llm.rollout.cuda_graphs import CudaGraphs, padded_size
from rl_engine.llm.rollout.kv_cache import MAX_RUNS, Allocation, KVCache, slots_of, store
from rl_engine.llm.rollout.scheduler import Row

# The table has an entry for each row that decodes: its token, its position, its slot, and the
# (start, end) of each run that it attends to. The run that is growing comes last, after any empty
# ones. An entry of zeros is padding, which writes to slot 0 and attends to nothing.
_TOKEN, _POSITION, _SLOT, _SPANS = range(4)
_WIDTH = _SPANS + 2 * 2 * MAX_RUNS


class _Pending(NamedTuple):
    """The tokens `ids` have yet to be run. They go to `own` from `start` on, after `prompt`."""

    ids: list[int]
    prompt: Allocation | None
    own: Allocation
    start: int


class ModelRunner:
    """Computes the logits of the scheduler's rows.

    The inputs of a decoding step stay at fixed addresses, so that a CUDA graph can replay it.
    """

    def __init__(
        self, policy: LanguagePolicy, cache: KVCache, batch_size: int, graphs: CudaGraphs
    ) -> None:
        self.cache, self.batch_size = cache, batch_size
        self._policy, self._graphs = policy, graphs
        # What a step adds to each entry, for each number of columns in use.
        self._advance = {
            width: integers([0, 1, 1, *[0] * (width - _SPANS - 1), 1], policy.device)
            for width in range(_SPANS + 2, _WIDTH + 1, 2)
        }
        self._table = self._advance[_WIDTH].new_zeros(padded_size(batch_size), _WIDTH)
        self._rows: Sequence[Row] = ()
        self._width = self._room = 0

    def prefill(self, rows: Sequence[Row], budget: int) -> Tensor:
        """Store the prompts of these R rows, and return the logits `[R, V]` that follow them."""
        policy, device, self._rows = self._policy, self._policy.device, ()
        if sum(row.prompt.size for row in rows) > budget:
            prompts = (_Pending(row.completion.context, None, row.prompt, 0) for row in rows)
            return self._run_in_chunks(prompts, budget)
        ids, tree, places = packing.lay_out([[row.completion.context] for row in rows], device)
        sources = integers([place for own in places for place in own], device)
        slots = slots_of([run for row in rows for run in row.prompt.runs], device)
        layers = iter(self.cache.layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
            store(next(layers), slots, k.index_select(0, sources), v.index_select(0, sources))
            return ops.attention(q, k, v, tree.offsets, parents=tree.parents, **scoring)

        forward = partial(policy.logits, integers([ids], device), tree.positions, attend)
        return policy.logits_at(forward, integers([own[-1] for own in places], device))

    def extend(self, rows: Sequence[Row], budget: int) -> Tensor:
        """Run the tokens that the cache lacks of these R rows, and return the logits `[R, V]`.

        Those are a reply's, or all that a row had when it was preempted.
        """
        self._rows = ()
        pending = (_Pending(x.completion.since(x.cached), x.prompt, x.own, x.cached) for x in rows)
        return self._run_in_chunks(pending, budget)

    def _run_in_chunks(self, pending: Iterable[_Pending], budget: int) -> Tensor:
        policy, device, logits = self._policy, self._policy.device, []
        for chunks, unfinished in _passes(pending, budget):
            ids = integers([[*chain(*(chunk.ids for chunk in chunks))]], device)
            positions = slots_of([chunk.positions for chunk in chunks], device)[None]
            slots = slots_of([run for chunk in chunks for run in chunk.new], device)
            attention = chunk_attention(chunks, budget, device)
            forward = partial(self._run, ids, positions, slots, attention)
            ends = [end - 1 for end in accumulate(len(chunk.ids) for chunk in chunks)]
            last = policy.logits_at(forward, integers(ends, device))
            if not unfinished:
                logits.append(last)
        return torch.cat(logits)

    def load(self, rows: Sequence[Row]) -> int:
        """Make these rows the decoding batch. The newest token of each has yet to be run.

        Return how many steps they can take before one of them leaves its run of slots.
        """
        if rows == self._rows and self._room:
            return self._room
        entries, rooms = zip(*map(_entry, rows), strict=True)
        # A graph reads all the columns. Otherwise those that no row uses are left out.
        self._width = _WIDTH if self._graphs.enabled else max(map(len, entries))
        for entry in entries:
            entry[-2:-2] = [0] * (self._width - len(entry))
        self._table[: len(rows), : self._width] = integers(entries, self._table.device)
        self._table[len(rows) :] = 0
        self._rows, self._room = rows, min(rooms)
        return self._room

    def next_logits(self) -> Tensor:
        """Run one decoding step. The logits `[R, V]` are valid until the next call."""
        return self._graphs.run(self._step, len(self._rows))[: len(self._rows)]

    def append(self, tokens: Tensor) -> None:
        """Advance each row by one position, with `tokens` `[R]` as the next to run."""
        table = self._table[: len(self._rows), : self._width]
        table += self._advance[self._width]
        table[:, _TOKEN] = tokens
        self._room -= 1

    def move(self, sources: Sequence[range], targets: Sequence[range]) -> None:
        """Move keys and values within the cache, between steps."""
        self.cache.move(sources, targets)
        self._rows = ()

    def _step(self, rows: int) -> Tensor:
        """Run one decoding step. It is idempotent, for CUDA graph warm-up."""
        table = self._table[:rows, : self._width]
        ids, positions, slots = table[:, :_SPANS].T.contiguous()
        spans = table[:, _SPANS:].reshape(rows, -1, 2).contiguous()
        attention = partial(ops.decode_attention, spans=spans)
        return self._run(ids[None], positions[None], slots, attention)[0]

    def _run(self, ids: Tensor, positions: Tensor, slots: Tensor, attention: Attend) -> Tensor:
        """Return the logits `[1, T, V]` of `ids` `[1, T]`, and store their keys and values."""
        attend = CachedAttend(iter(self.cache.layers), slots, attention)
        return self._policy.logits(ids, positions, attend)


def _entry(row: Row) -> tuple[list[int], int]:
    """Return the table's entry for a row's newest token, and the slots left in that token's run."""
    place = row.cached
    entry = [row.completion.ids[-1], row.prompt.size + place, 0]
    for run in row.prompt.runs:
        entry += run.start, run.stop
    for run in row.own.runs:
        if place < len(run):
            break
        entry += run.start, run.stop
        place -= len(run)
    entry[_SLOT] = slot = run[place]
    entry += run.start, slot + 1
    return entry, run.stop - slot


def _passes(pending: Iterable[_Pending], budget: int) -> Iterator[tuple[list[Chunk], bool]]:
    """Yield passes of at most `budget` tokens, each with whether its last sequence goes on.

    Only a sequence that is longer than the budget is divided. A pass that it goes on from holds
    nothing else.
    """
    chunks: list[Chunk] = []
    size = 0
    for ids, prompt, own, start in pending:
        if chunks and size + len(ids) > budget:
            yield chunks, False
            chunks, size = [], 0
        shared = tuple(prompt.runs) if prompt else ()
        for first in range(0, len(ids), budget):
            part, at = ids[first : first + budget], start + first
            chunk = Chunk(part, shared, own.between(0, at), own.between(at, at + len(part)))
            if first + budget < len(ids):
                yield [chunk], True
        chunks.append(chunk)
        size += len(part)
    yield chunks, False
