"""The packed engine's KV cache: its memory, and which completion uses which part of it.

The cache is an array of slots, and a slot holds one token's keys and values:

    | slot 0 | region | region | ... | prompt | prompt | ...

Padding rows write to slot 0. Each running completion has a region of fixed size for the tokens
that follow its prompt, and keeps it from turn to turn. Each prompt is stored once, for as long as
one of its completions needs it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rl_engine.llm.model.policy import LanguagePolicy


class SlotAllocator:
    """Hands out the slots of the cache. It holds no tensors.

    Attributes:
        slots: the size of the cache.
        free_regions: the first slot of each region that no completion is using.
    """

    def __init__(self, regions: int, region_size: int, prompt_slots: int) -> None:
        self.free_regions = [1 + i * region_size for i in reversed(range(regions))]
        self._first_prompt_slot = 1 + regions * region_size
        self.slots = self._first_prompt_slot + prompt_slots

    def find_prompt_slots(self, length: int, in_use: Iterable[range]) -> range | None:
        """Return the first gap of `length` slots between the prompts in use, if there is one."""
        start = self._first_prompt_slot
        for prompt in sorted(in_use, key=lambda slots: slots.start):
            if start + length <= prompt.start:
                break
            start = prompt.stop
        return range(start, start + length) if start + length <= self.slots else None


class KVCache:
    """The keys and values of all attention layers.

    Attributes:
        slots: how many tokens it holds.
        layers: the keys and the values, each `[slots, Hkv, D]`, of each attention call in a pass.
    """

    def __init__(self, policy: LanguagePolicy, slots: int) -> None:
        self.slots = slots
        # One block, so that it is freed whole and leaves no holes in the heap.
        sizes = [2 * slots * shape.numel() for shape in policy.key_shapes]
        block = torch.empty(sum(sizes), dtype=policy.dtype, device=policy.device)
        self.layers = [
            part.view(2, slots, *shape).unbind()
            for part, shape in zip(block.split(sizes), policy.key_shapes, strict=True)
        ]


def store(layer: Sequence[Tensor], slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Write `k` and `v` to these slots of one layer, and return all of its keys and values."""
    return layer[0].index_copy_(0, slots, k), layer[1].index_copy_(0, slots, v)
