"""Which completions are being decoded, and which slots of the cache each one has.

The cache is a run of slots, one for a token: slot 0, where padding writes; a lane for each row of
the batch; and then the prompts, each stored once for as long as one of its completions needs it.
A row keeps its lane from turn to turn.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rl_engine.llm.rollout.sampling import Completion

# A group keeps its prompt until its longest completion ends, so a full batch spans more groups
# than it starts with.
_PROMPTS_PER_FULL_GROUP = 3


@dataclass(eq=False)
class Row:
    completion: Completion
    prompt: range
    """The slots of its prompt."""
    lane: int = 0
    """The first of its own slots, once it is running."""


class Scheduler:
    """First come, first served, so that the rows of a group stay side by side.

    Attributes:
        slots: the size of the cache, which does not grow with the number of groups.
    """

    def __init__(
        self, groups: Sequence[list[Completion]], batch_size: int, max_new_tokens: int
    ) -> None:
        self._queue = deque(groups)
        self._waiting: deque[Row] = deque()
        self._running: list[Row] = []
        self._rows = min(batch_size, sum(map(len, groups)))
        lane = max_new_tokens - 1  # the last token is never run
        self._lanes = [1 + i * lane for i in reversed(range(self._rows))]
        self._first_prompt_slot = 1 + self._rows * lane
        held = min(_PROMPTS_PER_FULL_GROUP * -(-self._rows // len(groups[0])), self._rows)
        lengths = (len(group[0].context) for group in groups)
        self.slots = self._first_prompt_slot + sum(heapq.nlargest(held, lengths))

    def admit(self, budget: int) -> list[list[Row]]:
        """The next groups to prefill together: as many as the batch wants and the cache holds."""
        self._retire()
        admitted: list[list[Row]] = []
        while self._queue and len(self._running) + len(self._waiting) < self._rows:
            length = len(self._queue[0][0].context)
            budget -= length
            if (admitted and budget < 0) or (slots := self._free_slots(length)) is None:
                break
            admitted.append([Row(completion, slots) for completion in self._queue.popleft()])
            self._waiting += admitted[-1]
        return admitted

    def batch(self) -> list[Row]:
        """The rows that have lanes, after finished ones have left theirs to waiting ones."""
        self._retire()
        while self._waiting and self._lanes:
            self._running.append(row := self._waiting.popleft())
            row.lane = self._lanes.pop()
        return self._running

    @property
    def backlog(self) -> bool:
        return bool(self._queue or self._waiting)

    def _retire(self) -> None:
        self._lanes += [row.lane for row in self._running if row.completion.over]
        self._running = [row for row in self._running if not row.completion.over]
        self._waiting = deque(row for row in self._waiting if not row.completion.over)

    def _free_slots(self, length: int) -> range | None:
        """The first gap between the prompts in use that is long enough."""
        used = {row.prompt for row in (*self._running, *self._waiting)}
        start = self._first_prompt_slot
        for prompt in sorted(used, key=lambda slots: slots.start):
            if start + length <= prompt.start:
                break
            start = prompt.stop
        return range(start, start + length) if start + length <= self.slots else None
