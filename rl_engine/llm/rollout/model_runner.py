"""The packed engine's model runner: it prefills prompts into the KV cache, and decodes from it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model import packing
from rl_engine.llm.model.attention_patch import Attend, CachedAttend, store
from rl_engine.llm.model.batching import ImageSequence, integers
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.model.recurrence_patch import Recur, Recurrence
from rl_engine.llm.rollout.chunked_prefill import Chunk, chunk_attention
from rl_engine.llm.rollout.cuda_graphs import CudaGraphs, padded_size
from rl_engine.llm.rollout.decoding_batch import MAX_SPANS, DecodingBatch, Drawn, Place
from rl_engine.llm.rollout.kv_cache import Allocation, KVCache, slots_of
from rl_engine.llm.rollout.sampling import SamplingParams, burst_length
from rl_engine.llm.rollout.scheduler import Row
from rl_engine.ops.unchecked import decoding_ops


class _Pending(NamedTuple):
    """The tokens `ids` have yet to be run. They go to `own` from `start` on, after `prompt`."""

    ids: list[int]
    prompt: Allocation | None
    own: Allocation
    start: int


class ModelRunner:
    """Runs the model on the scheduler's rows.

    A decoding step also draws its tokens and prepares the next step, all at fixed addresses. So a
    burst of tokens is as many replays of one CUDA graph.

    Attributes:
        room: the steps that the decoding batch can take before it must be loaded again.
        long_rope: whether the rows get the rotation that the model has for long sequences.
    """

    def __init__(
        self, policy: LanguagePolicy, cache: KVCache, batch_size: int, graphs: CudaGraphs
    ) -> None:
        self.cache, self.batch_size = cache, batch_size
        self._policy, self._graphs = policy, graphs
        self._ops = decoding_ops(policy.device, policy.dtype)
        self._batches: dict[tuple[int, int], DecodingBatch] = {}  # by their rows and their spans
        self._batch: DecodingBatch
        self._rows: Sequence[Row] = ()
        self._stop_ids: dict[frozenset[int], Tensor] = {}  # at the addresses that graphs hold
        self.room, self.long_rope = 0, False

    def prefill(self, rows: Sequence[Row], budget: int) -> Tensor:
        """Store the prompts of these R rows, and return the logits `[R, V]` that follow them."""
        policy, device, self.room = self._policy, self._policy.device, 0
        roots = [row.completion.root for row in rows]
        # A prompt with images runs whole, since their tokens may attend to later ones.
        if sum(row.prompt.size for row in rows) > budget and not any(x.media for x in roots):
            prompts = (_Pending(row.completion.context, None, row.prompt, 0) for row in rows)
            return self._run_in_chunks(prompts, budget)
        contexts = [[row.completion.context] for row in rows]
        ids, tree, places = packing.lay_out(contexts, [root.media for root in roots], device)
        # Tokens that several prompts share are copied for each. If there are none, the keys and
        # values are stored as they lie.
        shares = sum(map(len, places)) > len(ids)
        laid_out = sorted(zip(places, rows, strict=True), key=lambda pair: pair[0][0])
        sources = integers([*chain(*(own for own, _ in laid_out))], device) if shares else None
        slots = slots_of([run for _, row in laid_out for run in row.prompt.runs], device)
        layers = iter(self.cache.layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
            own = (x if sources is None else x.index_select(0, sources) for x in (k, v))
            store(next(layers), slots, *own)
            return ops.attention(q, k, v, tree.offsets, parents=tree.parents, **scoring)

        # In sorted order a prompt comes before any that it begins, so it ends with a segment.
        offsets = tree.offsets.tolist()
        finals = [bisect_right(offsets, own[-1]) - 1 for own in places]
        targets = [row.prompt.state for row in rows]
        recur = self._storing(tree.offsets, tree.parents, finals, None, targets)
        images = [ImageSequence(x, own) for x, own in zip(roots, places, strict=True) if x.media]
        inputs = integers([ids], device), tree.positions, attend, recur
        forward = partial(policy.logits, *inputs, images=images, long_rope=self.long_rope)
        logits = policy.logits_at(forward, integers([own[-1] for own in places], device))
        for row, root in zip(rows, roots, strict=True):
            row.prompt.shift = policy.images.shift(root)
        return logits

    def extend(self, rows: Sequence[Row], budget: int) -> Tensor:
        """Run the tokens that the cache lacks of these R rows, and return the logits `[R, V]`.

        Those are a reply's, or all that a row had when it was preempted.
        """
        self.room = 0
        pending = (_Pending(x.completion.since(x.cached), x.prompt, x.own, x.cached) for x in rows)
        return self._run_in_chunks(pending, budget)

    def _run_in_chunks(self, pending: Iterable[_Pending], budget: int) -> Tensor:
        policy, device, logits = self._policy, self._policy.device, []
        for chunks, unfinished in _passes(pending, budget):
            ids = integers([[*chain(*(chunk.ids for chunk in chunks))]], device)
            runs = [range(x.positions.start + x.shift, x.positions.stop + x.shift) for x in chunks]
            positions = slots_of(runs, device)[None]
            slots = slots_of([run for chunk in chunks for run in chunk.new], device)
            attention = chunk_attention(chunks, budget, device)
            ends = [*accumulate(len(chunk.ids) for chunk in chunks)]
            states = zip(*(chunk.states for chunk in chunks), strict=True)
            recur = self._storing(torch.tensor([0, *ends]), None, range(len(ends)), *states)
            forward = partial(self._run, ids, positions, slots, attention, recur)
            last = policy.logits_at(forward, integers([end - 1 for end in ends], device))
            if not unfinished:
                logits.append(last)
        return torch.cat(logits)

    def _storing(
        self,
        offsets: Tensor,
        parents: Tensor | None,
        finals: Sequence[int],
        sources: Sequence[int] | None,
        targets: Sequence[int],
    ) -> Recur | None:
        """Start a tree's roots from `sources` in the pool, and leave `finals` at `targets`."""
        if not self.cache.states:
            return None
        layers, device = iter(self.cache.states), self._policy.device
        old, new = None if sources is None else integers(sources, device), integers(targets, device)

        def recur(call: Recurrence) -> Tensor:
            pool = next(layers)
            initial = None if old is None else pool.index_select(0, old)
            out, states = call.over_tree(offsets, parents=parents, initial=initial, finals=finals)
            pool.index_copy_(0, new, states)
            return out

        return recur

    def load(self, rows: Sequence[Row]) -> int:
        """Make these rows the decoding batch. The newest token of each has yet to be run.

        If that token has not reached the host, they must be among the rows of the last batch.
        Return how many steps they can take before one of them leaves its run of slots.
        """
        if self.room and rows == self._rows:
            return self.room
        tokens: list[int] | Tensor
        device, has_states = self._policy.device, bool(self.cache.states)
        if rows[0].is_ready:
            tokens = [row.completion.ids[-1] for row in rows]
            states = self._fork(rows) if has_states else None
        else:
            before = {row: i for i, row in enumerate(self._rows)}
            kept = integers([before[row] for row in rows], device)
            tokens = self._batch.newest(kept)
            states = self._batch.state_slots.index_select(0, kept) if has_states else None
        places = [*map(Place.of, rows)]
        shape = padded_size(len(rows)), MAX_SPANS
        if not self._graphs.enabled:
            shape = len(rows), max(len(place.bounds) for place in places) // 2
            self._batches.clear()
        if shape not in self._batches:
            self._batches[shape] = DecodingBatch(*shape, burst_length(device), device)
        self._batch = self._batches[shape]
        self._batch.load(places, tokens)
        if states is not None:
            self._batch.load_states(states)
        self._rows, self.room = rows, min(place.room for place in places)
        return self.room

    def _fork(self, rows: Sequence[Row]) -> Tensor:
        """Give new rows copies of their prompts' states, and return where all the rows' are."""
        if new := [row for row in rows if not row.cached]:
            self.cache.fork([row.prompt.state for row in new], [row.own.state for row in new])
        return integers([row.own.state for row in rows], self._policy.device)

    def decode(self, steps: int, sampling: SamplingParams, uniforms: Tensor | None) -> Drawn:
        """Launch a burst of the loaded rows, with the random numbers `[steps, R]`."""
        batch, stops = self._batch, sampling.stop_ids if self.cache.states else frozenset()
        if stops and stops not in self._stop_ids:
            self._stop_ids[stops] = integers(sorted(stops), self._policy.device)
        batch.begin(uniforms)
        eager = partial(self._step, batch, sampling, self._stop_ids.get(stops))
        settings = *sampling.filters.values(), stops, self.long_rope
        step = self._graphs.prepared(eager, batch.state, batch.size, settings, batch.without_states)
        for _ in range(steps):
            step()
        self.room -= steps
        for row in self._rows:
            row.cached += steps
        return batch.drawn(steps)

    def move(self, sources: Sequence[range], targets: Sequence[range]) -> None:
        """Move keys and values within the cache, between steps."""
        self.cache.move(sources, targets)
        self.room = 0

    def _step(
        self, batch: DecodingBatch, sampling: SamplingParams, stop_ids: Tensor | None
    ) -> None:
        attention = partial(self._ops.decode_attention, spans=batch.spans)
        layers = iter(self.cache.states)

        def recur(call: Recurrence) -> Tensor:
            return call.step(next(layers), batch.state_slots)

        logits = self._run(batch.ids, batch.positions, batch.slots, attention, recur)
        batch.advance(logits[0], sampling)
        if stop_ids is not None:
            batch.stop_states(stop_ids)

    def _run(
        self, ids: Tensor, positions: Tensor, slots: Tensor, attention: Attend, recur: Recur | None
    ) -> Tensor:
        """Return the logits `[1, T, V]` of `ids` `[1, T]`, and store their keys and values."""
        attend = CachedAttend(iter(self.cache.layers), slots, attention)
        return self._policy.logits(ids, positions, attend, recur, long_rope=self.long_rope)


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
        shared, shift, state = (
            (tuple(prompt.runs), prompt.shift, prompt.state) if prompt else ((), 0, 0)
        )
        for first in range(0, len(ids), budget):
            part, at = ids[first : first + budget], start + first
            earlier, new = own.between(0, at), own.between(at, at + len(part))
            chunk = Chunk(
                part, shared, earlier, new, shift, (own.state if at else state, own.state)
            )
            if first + budget < len(ids):
                yield [chunk], True
        chunks.append(chunk)
        size += len(part)
    yield chunks, False
