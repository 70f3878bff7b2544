"""The packed engine's scheduler, which decides which completions run and which give way."""

import heapq
import math
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.rollout.kv_cache import Allocation, BlockAllocator, Move, least_slots
from rl_engine.llm.rollout.sampling import Completion

# A group keeps its prompt until its longest completion ends, so a full batch spans more groups
# than it starts with.
_PROMPTS_PER_FULL_GROUP = 3
# Blocks are smaller in a small cache, so that little of it lies in blocks that are partly filled.
_BLOCK_SIZE, _BLOCKS_PER_ROW = 64, 4


@dataclass(eq=False)
class Row:
    """A completion, and where it lies in the cache."""

    completion: Completion
    prompt: Allocation
    """The slots of its context, which the rows of its group share."""
    own: Allocation
    """The slots of the tokens that follow."""
    cached: int = 0
    """How many of those tokens have their keys and values in the cache, once the steps that have
    been launched are over. While it is 0, the row's recurrent state is its prompt's."""

    @property
    def is_ready(self) -> bool:
        """Whether it can decode: all that the cache lacks is the token that it drew last."""
        completion = self.completion
        return bool(completion.ids) and self.cached == completion.length - 1

    @property
    def is_over(self) -> bool:
        """Whether its completion is done, or is longer than this scheduler takes it."""
        completion = self.completion
        return completion.done if completion.finish_reason else completion.length > self.own.limit


class Demand(NamedTuple):
    """The most that a rollout can hold at one time. It does not grow with the number of groups."""

    rows: int
    prompt_slots: int
    slots: int
    """A cache of this size never runs out."""
    prompts: int
    """The most prompts that hold a recurrent state."""

    @property
    def states(self) -> int:
        """The size of the pool of states."""
        return 1 + self.rows + self.prompts

    @classmethod
    def of(cls, groups: Sequence[list[Completion]], batch_size: int) -> "Demand":
        rows = min(batch_size, sum(map(len, groups)))
        full_groups = math.ceil(rows / max(map(len, groups)))
        prompts = min(_PROMPTS_PER_FULL_GROUP * full_groups, rows)
        prompt_slots = sum(heapq.nlargest(prompts, (len(group[0].context) for group in groups)))
        own = heapq.nlargest(rows, (row.max_tokens - 1 for group in groups for row in group))
        return cls(rows, prompt_slots, 1 + prompt_slots + sum(own), min(prompts, len(groups)))


class Scheduler:
    """Moves completions from the queue, through prefill, into the running batch, and back.

    Groups start in the order given, and the rows of a group stay side by side. When slots run
    out, the youngest rows are preempted: they keep their tokens, which are run again later. The
    oldest row never gives way, so a rollout always ends.

    Args:
        groups: the completions of each prompt. Some may have tokens already.
        slots: the size of the cache.
        move: moves its contents when it is compacted.
        has_states: whether prompts and running rows each need one of `demand.states`.
        longest: a completion is left as it is once its sequence has more tokens than this.
    """

    def __init__(
        self,
        groups: Sequence[list[Completion]],
        demand: Demand,
        slots: int,
        move: Move,
        *,
        has_states: bool = False,
        longest: int = sys.maxsize,
    ) -> None:
        self._has_states, self._free_states = has_states, [*range(demand.states - 1, 0, -1)]
        self._demand, self._slots = demand, slots
        self._block_size = min(max(slots // (_BLOCKS_PER_ROW * demand.rows), 1), _BLOCK_SIZE)
        self.allocator = BlockAllocator(slots, self._block_size, move)
        self._queue: deque[list[Row]] = deque()  # groups whose prompt is not in the cache
        self._waiting: deque[Row] = deque()  # rows that have only their prompt there
        self._running: list[Row] = []
        self._finished = self._finished_tokens = 0
        for group in groups:
            prompt = Allocation(len(group[0].context))
            if prompt.limit > self.allocator.free:
                raise self._too_small(group[0])
            limit = min(group[0].max_tokens - 1, longest - prompt.limit)
            self._queue.append([Row(x, prompt, Allocation(limit)) for x in group])

    def admit(self, budget: int) -> list[list[Row]]:
        """Return the next groups to prefill together: one, or several within `budget` tokens.

        Groups are admitted while the batch has room for rows and the cache has room for them.
        """
        self._retire()
        admitted: list[list[Row]] = []
        while self._queue and len(self._running) + len(self._waiting) < self._demand.rows:
            first, present = self._queue[0][0], [*self._running, *self._waiting]
            length = first.prompt.limit
            budget -= length
            if admitted and budget < 0:
                break
            prompts = {row.prompt for row in present}
            if self._has_states and len(prompts) == self._demand.prompts:
                break
            prompt_slots = length + sum(x.size for x in prompts)
            needed = length + self._expected_growth([*present, first])
            if present and (
                prompt_slots > self._demand.prompt_slots or needed > self.allocator.free
            ):
                break
            self.allocator.grow(first.prompt, length)
            self._give_state(first.prompt)
            admitted.append(self._queue.popleft())
            self._waiting += admitted[-1]
        return admitted

    def batch(self) -> list[Row]:
        """Start the waiting rows that are likely to fit to their end, and return all that run."""
        self._retire()
        running, waiting = self._running, self._waiting
        if waiting and len(running) < self._demand.rows:
            spare = self.allocator.free - self._expected_growth(running)
            while waiting and len(running) < self._demand.rows:
                spare -= self._expected_growth([waiting[0]])
                if running and spare < 0:
                    break
                running.append(waiting.popleft())
                self._give_state(running[-1].own)
        return list(running)

    def reserve(self, rows: Sequence[Row], ahead: int = 0) -> list[Row]:
        """Give these running rows slots for all their tokens, and return those not preempted.

        They also get slots for `ahead` more tokens, if those are free.
        """
        allocator, kept = self.allocator, []
        for row in rows:
            own, length = row.own, row.completion.length
            if own.size < length + ahead:
                while length - own.size > allocator.free and row in self._running:
                    self._preempt()
                if row not in self._running:
                    break
                allocator.grow(own, min(length + ahead, own.limit, own.size + allocator.free))
            kept.append(row)
        return kept

    def reserve_ahead(self, rows: Sequence[Row], steps: int) -> bool:
        """Give decoding rows the slots for `steps` more steps. Return False if too few are free."""
        for row in rows:
            own = row.own
            if own.size < (size := min(row.cached + steps, own.limit)):
                if size - own.size > self.allocator.free:
                    return False
                self.allocator.grow(own, size)
        return True

    def is_short(self, rows: Sequence[Row]) -> bool:
        """Return whether `reserve` would have to preempt."""
        return sum(max(x.completion.length - x.own.size, 0) for x in rows) > self.allocator.free

    @property
    def has_backlog(self) -> bool:
        """Whether any completion is waiting to run."""
        return bool(self._queue or self._waiting)

    def _expected_growth(self, rows: Iterable[Row]) -> int:
        """Guess how many more slots the rows will take, so that few start only to be preempted."""
        # Less than the mean length, since rows do not all reach theirs at the same time.
        typical, total = self._finished_tokens * 3 // (4 * max(self._finished, 1)), 0
        for row in rows:
            expected = max(typical, row.completion.length * 5 // 4 + self._block_size)
            total += max(min(expected, row.own.limit) - row.own.size, 0)
        return total

    def _preempt(self) -> None:
        """Free finished rows, or the youngest prompt that no row runs on, or the youngest row."""
        if self._retire():
            return
        running, waiting = self._running, self._waiting
        if waiting and (prompt := waiting[-1].prompt) is not running[-1].prompt:
            self._queue.appendleft([row for row in waiting if row.prompt is prompt])
            self._waiting = deque(row for row in waiting if row.prompt is not prompt)
            self._release(prompt)
        elif len(running) > 1:
            waiting.appendleft(row := running.pop())
            self._release(row.own)
            row.cached = 0
        else:
            raise self._too_small(running[0].completion)

    def _retire(self) -> bool:
        """Free the slots of the rows that are done, and return whether there were any."""
        if done := [row for row in chain(self._running, self._waiting) if row.is_over]:
            self._running = [row for row in self._running if not row.is_over]
            self._waiting = deque(row for row in self._waiting if not row.is_over)
            needed = {row.prompt for row in (*self._running, *self._waiting)}
            for row in done:
                self._finished += 1
                self._finished_tokens += row.completion.length
                self._release(row.own)
                if row.prompt not in needed:
                    self._release(row.prompt)
        return bool(done)

    def _give_state(self, own: Allocation) -> None:
        if self._has_states:
            own.state = self._free_states.pop()

    def _release(self, own: Allocation) -> None:
        self.allocator.release(own)
        if own.state:
            self._free_states.append(own.state)
            own.state = 0

    def _too_small(self, completion: Completion) -> UserError:
        prompt, grown = len(completion.context), completion.length
        what = f"a prompt of {prompt:,} tokens"
        advice = "use shorter prompts"
        if grown:
            what += f" and its completion, which has reached {grown:,} and goes on"
            advice = "lower --max-new-tokens"
        return UserError(
            f"the KV cache of {self._slots:,} tokens is too small for {what}. Raise "
            f"--cache-tokens to {least_slots(prompt, completion.max_tokens):,} or more, or {advice}"
        )
