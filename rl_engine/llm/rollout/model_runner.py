"""The packed engine's model runner: it prefills prompts into the KV cache, and decodes from it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model import packing
from rl_engine.llm.model.attention_patch import Attend
from rl_engine.llm.model.batching import integers
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.cuda_graphs import CudaGraphs, padded_size
from rl_engine.llm.rollout.kv_cache import KVCache, store
from rl_engine.llm.rollout.scheduler import Row

# The table has an entry for each token to run: the token, its position, its slot, and the (start,
# end) of its prompt and of its region. An entry of zeros is padding, which writes to slot 0 and
# attends to nothing. Each decoding step adds _ADVANCE to every entry.
_TOKEN, _POSITION, _SLOT, _SPANS = 0, 1, 2, slice(3, 7)
_ADVANCE = [0, 1, 1, 0, 0, 0, 1]
# The tokens of a reply can attend one by one, as in decoding, or in tiles, which also compute a
# result for every cached token. Tiles are used while there are at most this many cached tokens for
# each new one. A GPU's tiles run on its matrix units, and its decoding kernel does not.
_CPU_TILED, _GPU_TILED = 2, 32


class ModelRunner:
    """Computes the logits of the scheduler's rows.

    The inputs of a decoding step stay at fixed addresses, so that a CUDA graph can replay it.
    """

    def __init__(
        self, policy: LanguagePolicy, cache: KVCache, batch_size: int, graphs: CudaGraphs
    ) -> None:
        self.cache = cache
        self._policy, self._graphs = policy, graphs
        self._advance = integers(_ADVANCE, policy.device)
        self._table = self._advance.new_zeros(padded_size(batch_size), len(_ADVANCE))
        self._rows = 0

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        """Store the prompts of these R rows, and return the logits `[R, V]` that follow them."""
        policy, device = self._policy, self._policy.device
        ids, tree, places = packing.lay_out([[row.completion.context] for row in rows], device)
        sources = integers([place for own in places for place in own], device)
        slots = integers([slot for row in rows for slot in row.prompt_slots], device)
        layers = iter(self.cache.layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
            store(next(layers), slots, k.index_select(0, sources), v.index_select(0, sources))
            return ops.attention(q, k, v, tree.offsets, parents=tree.parents, **scoring)

        forward = partial(policy.logits, integers([ids], device), tree.positions, attend)
        return policy.logits_at(forward, integers([own[-1] for own in places], device))

    def extend(self, rows: Sequence[Row]) -> Tensor:
        """Run the replies that these R rows were given, and return the next logits `[R, V]`."""
        return torch.cat(
            [self._extend(part) for part in _pending_entries(rows, self._policy.budget)]
        )

    def _extend(self, entries: dict[Row, list[list[int]]]) -> Tensor:
        policy, device = self._policy, self._policy.device
        table = integers([*chain(*entries.values())], device)
        prompts = dict.fromkeys(row.prompt_slots for row in entries)
        regions = [range(row.region, own[-1][_SLOT] + 1) for row, own in entries.items()]
        cached = sum(map(len, (*prompts, *regions))) - len(table)
        if cached <= len(table) * (_CPU_TILED if device.type == "cpu" else _GPU_TILED):
            parents = [-1] * len(prompts) + [[*prompts].index(row.prompt_slots) for row in entries]
            attention = _tiled_attention(
                [*prompts, *regions], parents, table[:, _SLOT], self.cache.slots
            )
        else:
            attention = _decode_attention(table)
        ends = [end - 1 for end in accumulate(map(len, entries.values()))]
        return policy.logits_at(partial(self._run, table, attention), integers(ends, device))

    def load(self, rows: Sequence[Row]) -> None:
        """Make these rows the decoding batch. The newest token of each has yet to be run."""
        table = [_entry(row, row.completion.ids[-1], row.completion.length - 1) for row in rows]
        self._rows = len(rows)
        self._table[: self._rows] = integers(table, self._table.device)
        self._table[self._rows :] = 0

    def next_logits(self) -> Tensor:
        """Run one decoding step. The logits `[R, V]` are valid until the next call."""
        return self._graphs.run(self._step, self._rows)[: self._rows]

    def append(self, tokens: Tensor) -> None:
        """Advance each row by one position, with `tokens` `[R]` as the next to run."""
        table = self._table[: self._rows]
        table += self._advance
        table[:, _TOKEN] = tokens

    def _step(self, rows: int) -> Tensor:
        """Run one decoding step. It is idempotent, for CUDA graph warm-up."""
        table = self._table[:rows]
        return self._run(table, _decode_attention(table))[0]

    def _run(self, table: Tensor, attention: Attend) -> Tensor:
        """Return the logits `[1, T, V]` of the table's tokens, and store their keys and values."""
        columns = table.T.contiguous()
        layers, slots = iter(self.cache.layers), columns[_SLOT]

        def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
            return attention(q, *store(next(layers), slots, k, v), **scoring)

        return self._policy.logits(columns[None, _TOKEN], columns[None, _POSITION], attend)


def _entry(row: Row, token: int, place: int) -> list[int]:
    """Return the table's entry for the token at this place in the row's region."""
    prompt, slot = row.prompt_slots, row.region + place
    return [token, len(prompt) + place, slot, prompt.start, prompt.stop, row.region, slot + 1]


def _pending_entries(rows: Sequence[Row], budget: int) -> Iterator[dict[Row, list[list[int]]]]:
    """Yield the entries of the tokens that the rows have yet to run, about `budget` at a time."""
    part: dict[Row, list[list[int]]] = {}
    for row in rows:
        given = row.completion.parent
        # The last token of a turn was drawn, but never run.
        tokens = given.parent.ids[-1:] + given.ids if given.parent else given.ids
        if part and sum(map(len, part.values())) + len(tokens) > budget:
            yield part
            part = {}
        places = enumerate(tokens, row.completion.earlier_tokens - len(tokens))
        part[row] = [_entry(row, token, place) for place, token in places]
    yield part


def _decode_attention(table: Tensor) -> Attend:
    return partial(ops.decode_attention, spans=table[:, _SPANS].reshape(-1, 2, 2).contiguous())


def _tiled_attention(runs: list[range], parents: list[int], new: Tensor, slots: int) -> Attend:
    """Make tree attention over `runs` of cache slots, with queries only for the `new` slots."""
    seen = integers([*chain(*runs)], new.device)
    places = seen.new_empty(slots).index_copy_(0, seen, torch.arange(len(seen), device=new.device))
    places = places[new]
    offsets, above = torch.tensor([0, *accumulate(map(len, runs))]), torch.tensor(parents)

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        q = q.new_zeros(len(seen), *q.shape[1:]).index_copy_(0, places, q)
        k, v = k.index_select(0, seen), v.index_select(0, seen)
        return ops.attention(q, k, v, offsets, parents=above, **scoring).index_select(0, places)

    return attend
