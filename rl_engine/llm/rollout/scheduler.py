"""The packed engine's scheduler, which decides which completions run next."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rl_engine.llm.rollout.kv_cache import SlotAllocator
from rl_engine.llm.rollout.sampling import Completion

# A group keeps its prompt until its longest completion ends, so a full batch spans more groups
# than it starts with.
_PROMPTS_PER_FULL_GROUP = 3


@dataclass(eq=False)
class Row:
    """A completion whose prompt has been prefilled, and where it lies in the cache."""

    completion: Completion
    prompt_slots: range
    region: int = 0
    """The first slot of its own region, once it is running."""


class Scheduler:
    """Moves completions from the queue, through prefill, into the running batch.

    The order is first come, first served, so the rows of a group stay side by side.

    Attributes:
        allocator: the slots of the cache, whose number does not grow with the number of groups.
    """

    def __init__(
        self, groups: Sequence[list[Completion]], batch_size: int, max_new_tokens: int
    ) -> None:
        self._queue = deque(groups)  # not yet prefilled
        self._waiting: deque[Row] = deque()  # prefilled, but with no region yet
        self._running: list[Row] = []
        self._rows = min(batch_size, sum(map(len, groups)))
        full_groups = math.ceil(self._rows / len(groups[0]))
        prompts = min(_PROMPTS_PER_FULL_GROUP * full_groups, self._rows)
        longest = heapq.nlargest(prompts, (len(group[0].context) for group in groups))
        # A completion's last token is never run, so it needs no slot.
        self.allocator = SlotAllocator(self._rows, max_new_tokens - 1, sum(longest))

    def admit(self, budget: int) -> list[list[Row]]:
        """Return the next groups to prefill together, with about `budget` tokens at most.

        Groups are admitted while the batch has room for rows and the cache has room for prompts.
        """
        self._retire()
        admitted: list[list[Row]] = []
        while self._queue and len(self._running) + len(self._waiting) < self._rows:
            length = len(self._queue[0][0].context)
            budget -= length
            if admitted and budget < 0:
                break
            in_use = {row.prompt_slots for row in (*self._running, *self._waiting)}
            if (slots := self.allocator.find_prompt_slots(length, in_use)) is None:
                break
            admitted.append([Row(completion, slots) for completion in self._queue.popleft()])
            self._waiting += admitted[-1]
        return admitted

    def batch(self) -> list[Row]:
        """Give the regions of finished rows to waiting ones, and return the running rows."""
        self._retire()
        free = self.allocator.free_regions
        while self._waiting and free:
            self._running.append(row := self._waiting.popleft())
            row.region = free.pop()
        return self._running

    @property
    def has_backlog(self) -> bool:
        """Whether any completion has yet to start running."""
        return bool(self._queue or self._waiting)

    def _retire(self) -> None:
        self.allocator.free_regions += [row.region for row in self._running if row.completion.done]
        self._running = [row for row in self._running if not row.completion.done]
        self._waiting = deque(row for row in self._waiting if not row.completion.done)
