"""Score a rollout's finished groups while the others still decode, where that changes no reward."""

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
    has_turns: bool = False
    """Whether tools or an environment run while it is sampled."""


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
        self._early = _early(functions, threads, has_turns=groups.has_turns)
        # On this thread a function for one sample has always been called in the samples' order.
        early = (functions[name] for name in self._early)
        self._in_order = not threads and any(not (x.by_group or x.is_async) for x in early)
        self._ended: set[int] = set()
        self._begun: set[int] = set()
        self._calls = RewardCalls(functions, timeout, threads, shares_loop=groups.has_turns)

    def advance(self, ended: Sequence[int]) -> None:
        if not self._early:
            return
        if self._in_order:
            self._ended.update(ended)
            while len(self._begun) in self._ended:
                self._begin(len(self._begun))
        else:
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
            self._calls.add(whole, self._groups.batch(everything))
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
        self._calls.add(self._early, batch, group * self._groups.size)


def _early(functions: Mapping[str, RewardFunction], threads: int, *, has_turns: bool) -> list[str]:
    """Return the functions that may score a group before the rollout has ended."""
    early, follows_whole = set(), False
    for name in sorted(functions, key=lambda name: functions[name].is_async):
        function = functions[name]
        if (may := function.by_group) is None:
            # It could read what a tool, or a function that is due before it, has yet to write.
            may = not (has_turns or follows_whole) and function.is_self_contained
        if function.is_async and has_turns:  # The event loop stays on the tools' thread.
            may = may and threads > 0 and not function.main_thread
        if may:
            early.add(name)
        elif not function.is_async:
            follows_whole = True
    return [name for name in functions if name in early]
