"""The off-policy loop: collect a few steps into replay, update on samples from it, report."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl_engine.errors import UserError
from rl_engine.loops._standing import reported, solved, standing
from rl_engine.loops.config import OffPolicyConfig
from rl_engine.loops.loop import Loop


@dataclass
class UpdateCount:
    """The only state that the loop has of its own."""

    count: int = 0

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]


def off_policy(
    algorithm: Any,
    collector: Any,
    replay: Any,
    config: OffPolicyConfig | None = None,
    *,
    steps: int | None = None,
    stop_at_return: float | None = None,
    horizon: int | None = None,
    sample: Callable[[int, float], Mapping[str, Any]] | None = None,
    updates: UpdateCount | None = None,
    also_every: Iterable[int | None] = (),
) -> Generator[dict[str, Any], None, None]:
    """Add `collector`'s batches to `replay`, and update on samples as `config` says.

    A line of metrics is yielded at each multiple of `log_every` or of one of `also_every`, and at
    the end; otherwise it is like `on_policy`. Where lines fall changes nothing that is learned,
    though `stop_at_return` ends a run only at one.

    With no collector it learns from what `replay` holds, and `steps`, `horizon` and the periods
    count updates. `updates` carries their number from call to call. `sample(batch_size, progress)`
    replaces `replay.sample`, where `progress` goes from 0 to 1 over `horizon`, or else `steps`.
    """
    from rl_engine.replay import Replay  # It loads torch, which `--help` must not.

    config, updates = config or OffPolicyConfig(), updates or UpdateCount()
    # An update is over before the next sample is drawn, so our own replay need not copy.
    own = partial(replay.sample, copy=False) if type(replay) is Replay else None
    learner = _Learner(
        algorithm, replay, sample or own or replay.sample, config.batch_size, updates
    )
    horizon = horizon or steps
    periods = [config.log_every, *filter(None, also_every)]
    if collector is None and sample is None and not replay.ready:
        raise UserError("with no collector, the replay must already hold something to learn from")
    source = _Stored(learner) if collector is None else _Collected(learner, collector, config)
    elapsed, metrics = 0.0, dict[str, Any]()
    for step in itertools.count(1):
        before = source.count
        if (steps is not None and before >= steps) or solved(metrics, stop_at_return):
            return
        until = min((before // period + 1) * period for period in periods)
        began = time.perf_counter()
        source.run(min(until, steps or until), horizon or math.inf)
        learned = learner.report()  # which waits for a GPU, so it belongs to the time
        seconds = time.perf_counter() - began
        elapsed += seconds
        metrics = source.standing()
        explored = {} if collector is None else reported(algorithm.act) | reported(collector)
        speed = {"steps_per_second": (source.count - before) / seconds}
        yield {"step": step, "elapsed": elapsed, **metrics, **learned, **explored, **speed}


class _Learner:
    """Makes updates, and adds up their metrics without waiting for a GPU."""

    def __init__(
        self,
        algorithm: Any,
        replay: Any,
        sample: Callable[..., Any],
        size: int,
        updates: UpdateCount,
    ) -> None:
        self.algorithm, self.replay, self.updates = algorithm, replay, updates
        self._update, self._sample, self._size = algorithm.update, sample, size
        self._totals: dict[str, list[Any]] = {}

    def learn(self, progress: float) -> None:
        batch, totals = self._sample(self._size, progress), self._totals
        for name, value in self._update(batch).items():
            if total := totals.get(name):
                total[0] += value
                total[1] += 1
            else:
                totals[name] = [value + 0.0, 1]  # a copy, if it is a tensor
        if "indices" in batch:
            self.replay.update_priorities(batch["indices"], self.algorithm.errors)
        self.updates.count += 1

    def report(self) -> dict[str, float]:
        """The mean of each metric over the updates that gave it, since the last call."""
        totals, self._totals = self._totals, {}
        means = {name: float(total) / count for name, (total, count) in totals.items()}
        if bad := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise UserError(
                f"training has diverged: {bad[0]} is not finite by update {self.updates.count:,}. "
                "Lower the learning rate, or normalise the rewards and observations"
            )
        return {"updates": self.updates.count, **means}


class _Collected:
    """Counts in env steps."""

    def __init__(self, learner: _Learner, collector: Any, config: OffPolicyConfig) -> None:
        self._learner, self._collector, self._ratio = learner, collector, config.updates_per_step
        self._warm_up = learner.algorithm.config.learning_starts

    @property
    def count(self) -> int:
        return self._collector.env_steps

    def standing(self) -> dict[str, Any]:
        return standing(self._collector)

    def run(self, until: int, horizon: float) -> None:
        collector, learn, replay = self._collector, self._learner.learn, self._learner.replay
        count = collector.env_steps
        due = self._due(count)
        while count < until:
            replay.add(next(collector))
            count = collector.env_steps
            done, due = due, self._due(count)
            if due > done and replay.ready:
                progress = min(count / horizon, 1.0)
                for _ in range(due - done):
                    learn(progress)

    def _due(self, env_steps: int) -> int:
        """The updates that so many steps have earned, which needs no state to be resumed."""
        return int(max(env_steps - self._warm_up, 0) * self._ratio + 1e-6)


class _Stored:
    """Counts in updates."""

    def __init__(self, learner: _Learner) -> None:
        self._learner = learner

    @property
    def count(self) -> int:
        return self._learner.updates.count

    def standing(self) -> dict[str, Any]:
        return {}

    def run(self, until: int, horizon: float) -> None:
        while self.count < until:
            self._learner.learn(min((self.count + 1) / horizon, 1.0))


class OffPolicy(Loop):
    pass
