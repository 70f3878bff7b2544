"""The off-policy loop: collect a few steps into replay, update on samples from it, report."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rl_engine import envs
from rl_engine.collect import BonusConfig, Collector
from rl_engine.envs.goals import goal_rewards
from rl_engine.envs.transforms.normalization import DeferredNormalizer
from rl_engine.errors import UserError
from rl_engine.loops.config import OffPolicyConfig, StartConfig
from rl_engine.loops.loop import (
    Loop,
    check_metric_names,
    check_metrics,
    episode_metrics,
    is_solved,
    metrics_of,
)
from rl_engine.loops.on_policy_loop import OnPolicyCollectionConfig
from rl_engine.nested import Nested
from rl_engine.replay import Replay, ReplayConfig
from rl_engine.runs.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class OffPolicyCollectionConfig(OnPolicyCollectionConfig):
    """How steps are collected."""

    rollout_steps: int = 1
    """Steps of each env between rounds of updates."""
    learning_starts: int = 1000
    """Env steps before the first update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "learning_starts")


class OffPolicy(Loop):
    """Collects steps into a replay buffer, and gives `update` samples of `[N, ...]` transitions."""

    sections: ClassVar[Mapping[str, type]] = {
        "updates": OffPolicyConfig,
        "replay": ReplayConfig,
        "bonus": BonusConfig,
        "start": StartConfig,
    }
    collection = OffPolicyCollectionConfig
    collects_remotely = True

    normalizer: DeferredNormalizer | None = None
    _compute_reward: Any = None

    def build(self) -> None:
        task, config = self.task, self.settings.env
        if self.settings.get("hindsight", "none") != "none":
            self._compute_reward = goal_rewards(task, self.source, config, self.stack)
        # Replay holds raw observations, since the normaliser's statistics keep changing.
        if config.normalize_observations:
            self.normalizer = DeferredNormalizer(task, config.observation_clip, config.frame_stack)
        others = dataclasses.replace(config, normalize_observations=False)
        self.env = envs.wrap(self.normalizer or task, others, gamma=self.settings["gamma"])
        self.algorithm = self.make_algorithm()

    def start(self, remote: Any = None) -> None:
        self.replay, self.updates = self.make_replay(), UpdateCount()
        super().start(remote)
        self.parts |= {"replay": self.replay, "updates": self.updates}

    def iterate(self, algorithm: Any) -> Iterator[dict[str, Any]]:
        run, behavior = self.settings.run, self.algorithm.behavior
        sample = self._standardized_sample if self.normalizer else self.sample
        if self.algorithm.act is not behavior and hasattr(behavior, "steps"):
            sample = partial(self._sample_and_count, sample)
        return off_policy(
            algorithm,
            self.collector,
            self.replay,
            self.settings.configs["updates"],
            steps=run.steps,
            stop_at_return=run.stop_at_return,
            horizon=self.horizon,
            sample=sample,
            updates=self.updates,
            also_every=(run.eval_every, run.checkpoint_every),
            learning_starts=self.settings["learning_starts"],
        )

    def make_replay(self) -> Any:
        return Replay(
            self.replay_config(),
            history=self.settings.env.frame_stack,
            compute_reward=self._compute_reward,
            **self.replay_options(),
        )

    def replay_config(self) -> ReplayConfig:
        own = {x.name for x in dataclasses.fields(ReplayConfig)}
        given = dataclasses.asdict(self.settings.configs["replay"])
        return ReplayConfig(**{name: value for name, value in given.items() if name in own})

    def replay_options(self) -> dict[str, Any]:
        settings = self.settings
        last_rollout = settings["rollout_steps"] * self.task.num_envs  # It may pass the total.
        return {
            "gamma": getattr(self.algorithm, "gamma", settings["gamma"]),
            "seed": derive_seed(settings.run.seed, "replay"),
            "device": self.algorithm.device,
            "folder": self.storage_folder(),
            "expected_steps": settings.run.steps + last_rollout,
        }

    def make_collector(self, act: Any = None, *, reuse: bool = True) -> Collector:
        return super().make_collector(
            self._standardized_act if self.normalizer else act, reuse=reuse
        )

    def sample(self, count: int, progress: float) -> Any:
        """Return the batch for one update. `progress` goes from 0 to 1 over the run."""
        return self.replay.sample(count, progress, copy=False)

    def _sample_and_count(self, sample: Callable[..., Any], count: int, progress: float) -> Any:
        """Advance the behaviour's step count, which schedules follow, if `act` went around it."""
        behavior = self.algorithm.behavior
        behavior.steps = max(behavior.steps, self.collector.env_steps)
        return sample(count, progress)

    def _standardized_act(self, step: envs.Step) -> Nested:
        assert self.normalizer
        observations = self.normalizer.standardize(step.observations)
        return self.algorithm.act(step._replace(observations=observations))

    def _standardized_sample(self, count: int, progress: float) -> dict[str, Nested]:
        assert self.normalizer
        rows, standardize = self.sample(count, progress), self.normalizer.standardize
        return rows | {key: standardize(rows[key]) for key in ("observations", "next_observations")}


@dataclass
class UpdateCount:
    """The number of updates so far, which is the only state of `off_policy`."""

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
    learning_starts: int | None = None,
) -> Generator[dict[str, Any], None, None]:
    """Add `collector`'s batches to `replay`, and update on samples as `config` says.

    A line of metrics is yielded at each multiple of `log_every` or of one of `also_every`, and at
    the end; otherwise it is like `on_policy`. Where lines fall changes nothing that is learned,
    though `stop_at_return` ends a run only at one.

    With no collector it learns from what `replay` holds, and `steps`, `horizon` and the periods
    count updates. `updates` carries their number from call to call. `sample(batch_size, progress)`
    replaces `replay.sample`, where `progress` goes from 0 to 1 over `horizon`, or else `steps`.
    `learning_starts` is by default that of the algorithm's config, or 0 if it has none.
    """
    config, updates = config or OffPolicyConfig(), updates or UpdateCount()
    # An update is over before the next sample is drawn, so our own replay need not copy.
    own = partial(replay.sample, copy=False) if type(replay) is Replay else None
    updater = _Updater(
        algorithm, replay, sample or own or replay.sample, config.batch_size, updates
    )
    horizon = horizon or steps
    periods = [config.log_every, *filter(None, also_every)]
    if collector is None and sample is None and not replay.ready:
        raise UserError("with no collector, the replay must already hold something to learn from")
    source: _Stored | _Collected = _Stored(updater)
    if collector is not None:
        if learning_starts is None:
            learning_starts = getattr(algorithm.config, "learning_starts", 0)
        source = _Collected(updater, collector, config.updates_per_step, learning_starts)
    behavior = getattr(algorithm, "behavior", None) or getattr(algorithm, "act", None)
    elapsed, metrics = 0.0, dict[str, Any]()
    for step in itertools.count(1):
        before = source.count
        if (steps is not None and before >= steps) or is_solved(metrics, stop_at_return):
            return
        until = min((before // period + 1) * period for period in periods)
        began = time.perf_counter()
        source.run(min(until, steps or until), horizon or math.inf)
        learned = updater.report()  # which waits for a GPU, so it belongs to the time
        seconds = time.perf_counter() - began
        elapsed += seconds
        metrics = source.metrics()
        explored = {} if collector is None else metrics_of(behavior) | metrics_of(collector)
        speed = {"steps_per_second": (source.count - before) / seconds}
        yield {"step": step, "elapsed": elapsed, **metrics, **learned, **explored, **speed}


class _Updater:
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
        if (metrics := self._update(batch)) is not None:
            try:
                for name, value in metrics.items():
                    if total := totals.get(name):
                        total[0] += value
                        total[1] += 1
                    else:
                        totals[name] = [value + 0.0, 1]  # a copy, if it is a tensor
            except (AttributeError, TypeError, ValueError, RuntimeError):
                check_metrics(metrics)
                raise
        if "indices" in batch:
            if (errors := getattr(self.algorithm, "errors", None)) is None:
                raise UserError(
                    "prioritised replay needs update to set self.errors to each row's TD error"
                )
            self.replay.update_priorities(batch["indices"], errors)
        self.updates.count += 1

    def report(self) -> dict[str, float]:
        """Return the mean of each metric over the updates that gave it, since the last call."""
        totals, self._totals = self._totals, {}
        check_metric_names(totals)
        check_metrics({name: total for name, (total, _) in totals.items()})
        means = {name: _number(total) / count for name, (total, count) in totals.items()}
        if bad := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise UserError(
                f"training has diverged: {bad[0]} is not finite by update {self.updates.count:,}. "
                "Lower the learning rate, or normalise the rewards and observations"
            )
        return {"updates": self.updates.count, **means}


class _Collected:
    """Collects and updates, and counts in env steps."""

    def __init__(self, updater: _Updater, collector: Any, ratio: float, warm_up: int) -> None:
        self._updater, self._collector = updater, collector
        self._ratio, self._warm_up = ratio, warm_up

    @property
    def count(self) -> int:
        return self._collector.env_steps

    def metrics(self) -> dict[str, Any]:
        return episode_metrics(self._collector)

    def run(self, until: int, horizon: float) -> None:
        collector, learn, replay = self._collector, self._updater.learn, self._updater.replay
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
        """Return the number of updates that are due by this step. It needs no saved state."""
        return int(max(env_steps - self._warm_up, 0) * self._ratio + 1e-6)


class _Stored:
    """Updates on what is stored, and counts in updates."""

    def __init__(self, updater: _Updater) -> None:
        self._updater = updater

    @property
    def count(self) -> int:
        return self._updater.updates.count

    def metrics(self) -> dict[str, Any]:
        return {}

    def run(self, until: int, horizon: float) -> None:
        while self.count < until:
            self._updater.learn(min((self.count + 1) / horizon, 1.0))


def _number(value: Any) -> float:
    return value.item() if hasattr(value, "item") else value
