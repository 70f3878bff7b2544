"""The model on a preallocated cache: prefill prompts into it, then decode from it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm import trie
from rl_engine.llm.batching import integers
from rl_engine.llm.policy import Policy
from rl_engine.llm.rollout.graphs import Graphs, padded_size
from rl_engine.llm.rollout.schedule import Row

# A row of the batch is its newest token, that token's position and slot, and the (start, end) of
# its prompt and of its lane. A row of zeros is padding: it writes to slot 0 and sees nothing.
_TOKEN, _POSITION, _SLOT, _SPANS = 0, 1, 2, slice(3, 7)
_ADVANCE = [0, 1, 1, 0, 0, 0, 1]


class Decoder:
    """The inputs of a decoding step stay at fixed addresses, so that a graph can replay it."""

    def __init__(self, policy: Policy, slots: int, batch_size: int, graphs: Graphs) -> None:
        self.slots = slots
        self._policy, self._graphs = policy, graphs
        # One block, so that it is freed whole and leaves no holes in the heap.
        sizes = [2 * slots * shape.numel() for shape in policy.key_shapes]
        block = torch.empty(sum(sizes), dtype=policy.dtype, device=policy.device)
        self._cache = [
            part.view(2, slots, *shape).unbind()
            for part, shape in zip(block.split(sizes), policy.key_shapes, strict=True)
        ]
        self._advance = integers(_ADVANCE, policy.device)
        self._table = self._advance.new_zeros(padded_size(batch_size), len(_ADVANCE))
        self._rows = 0

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        """Store the prompts of these R rows, and return the logits `[R, V]` that follow them."""
        policy, device = self._policy, self._policy.device
        ids, tree, places = trie.lay_out([[row.completion.prompt.ids] for row in rows], device)
        sources = integers([place for own in places for place in own], device)
        slots = integers([slot for row in rows for slot in row.prompt], device)
        layers = iter(self._cache)

        def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
            _store(next(layers), slots, k.index_select(0, sources), v.index_select(0, sources))
            return ops.attention(q, k, v, tree.offsets, parents=tree.parents, **scoring)

        forward = partial(policy.logits, integers([ids], device), tree.positions, attend)
        return policy.logits_at(forward, integers([own[-1] for own in places], device))

    def load(self, rows: Sequence[Row]) -> None:
        """Make these rows the batch. The newest token of each is the one still to be run."""
        table = []
        for row in rows:
            ids, prompt = row.completion.ids, row.prompt
            position, slot = len(prompt) + len(ids) - 1, row.lane + len(ids) - 1
            table.append([ids[-1], position, slot, prompt.start, prompt.stop, row.lane, slot + 1])
        self._rows = len(rows)
        self._table[: self._rows] = integers(table, self._table.device)
        self._table[self._rows :] = 0

    def next_logits(self) -> Tensor:
        """`[R, V]`, valid until the next call."""
        return self._graphs.run(self._step, self._rows)[: self._rows]

    def append(self, tokens: Tensor) -> None:
        table = self._table[: self._rows]
        table += self._advance
        table[:, _TOKEN] = tokens

    def _step(self, rows: int) -> Tensor:
        """Running it twice changes nothing, as a graph's warm-up needs."""
        table = self._table[:rows]
        columns = table.T.contiguous()
        spans = table[:, _SPANS].reshape(rows, 2, 2).contiguous()
        layers, slots = iter(self._cache), columns[_SLOT]

        def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
            return ops.decode_attention(q, *_store(next(layers), slots, k, v), spans, **scoring)

        return self._policy.logits(columns[None, _TOKEN], columns[None, _POSITION], attend)[0]


def _store(layer: Sequence[Tensor], slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return layer[0].index_copy_(0, slots, k), layer[1].index_copy_(0, slots, v)
