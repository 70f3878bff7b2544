"""Score finished groups while the others still decode, with the functions that allow it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from rl_engine.llm.rewards.calling import RewardCalls
from rl_engine.llm.rewards.functions import RewardBatch, RewardFunction, RewardLog
from rl_engine.llm.rewards.values import RewardValue, read_values


class RewardResult(NamedTuple):
    """One function's values for a batch, and what it logged meanwhile."""

    values: list[RewardValue]
    notes: RewardLog

    @classmethod
    def joined(cls, parts: Sequence["RewardResult"]) -> "RewardResult":
        """Join the results for consecutive parts of a batch."""
        notes = RewardLog()
        columns = dict.fromkeys(column for part in parts for column in part.notes.extras)
        for values, own in parts:
            for name, figures in own.metrics.items():
                for figure in figures:
                    notes.log_metric(name, figure)
            for column in columns:
                notes.log_extra(column, own.extras.get(column, [None] * len(values)))
        return cls([value for part in parts for value in part.values], notes)


class Groups(NamedTuple):
    """The groups of a rollout that may still be under way."""

    total: int
    size: int
    batch: Callable[[range], RewardBatch]
    """Returns the samples of these groups, which must have ended."""


class Scoring(Protocol):
    """The scoring of one rollout."""

    def advance(self, ended: Sequence[int]) -> None:
        """Take note of groups that have ended, and do a little work. It may raise for a reward."""

    def finish(self) -> dict[str, RewardResult]:
        """Return each function's result for all the groups, which have all ended by now."""

    def close(self) -> None:
        """Abandon whatever is unfinished."""


class LocalScoring:
    """A `Scoring` in this process. A function that cannot start early gets one whole batch."""

    def __init__(
        self,
        functions: Mapping[str, RewardFunction],
        groups: Groups,
        timeout: float | None,
        threads: int,
    ) -> None:
        self._names, self._groups = list(functions), groups
        # This thread runs the event loop only once the rollout has ended.
        self._early = [
            name
            for name, x in functions.items()
            if x.by_group and not (x.is_async and x.main_thread)
        ]
        self._begun: set[int] = set()
        self._calls = RewardCalls(functions, timeout, threads)

    def advance(self, ended: Sequence[int]) -> None:
        if self._early:
            for group in ended:
                self._begin(group)
            self._calls.poll()

    def finish(self) -> dict[str, RewardResult]:
        everything, whole = range(self._groups.total), self._names
        if self._begun:
            whole = [name for name in whole if name not in self._early]
            for group in everything:
                if group not in self._begun:
                    self._begin(group)
        if whole:
            self._calls.add(whole, self._groups.batch(everything), 0, early=False)
        parts: dict[str, list[RewardResult]] = {name: [] for name in self._names}
        for call in sorted(self._calls.finish(), key=lambda call: call.first):
            values = read_values(call.name, call.result, call.batch.shapes, call.first)
            call.notes.check(call.name, len(values))
            parts[call.name].append(RewardResult(values, call.notes))
        return {name: RewardResult.joined(own) for name, own in parts.items()}

    def close(self) -> None:
        self._calls.close()

    def _begin(self, group: int) -> None:
        self._begun.add(group)
        batch = self._groups.batch(range(group, group + 1))
        self._calls.add(self._early, batch, group * self._groups.size, early=True)
