"""The on-policy loop: collect a rollout, update on it, report."""

import itertools
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from rl_engine.collect import BonusConfig
from rl_engine.loops.config import StartConfig
from rl_engine.loops.loop import (
    Loop,
    check_metric_names,
    check_metrics,
    episode_metrics,
    is_solved,
    metrics_of,
)
from rl_engine.settings import Settings


@dataclass(frozen=True, kw_only=True)
class OnPolicyCollectionConfig(Settings):
    """How steps are collected."""

    rollout_steps: int = 128
    """Steps of each env between updates."""
    gamma: float = 0.99
    """The discount."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "rollout_steps")
        self._fraction("gamma")


class OnPolicy(Loop):
    """Collects `rollout_steps` steps of each env, and gives `update` `[T, B]` tensors."""

    sections: ClassVar[Mapping[str, type]] = {"bonus": BonusConfig, "start": StartConfig}
    collection = OnPolicyCollectionConfig
    collects_remotely = True

    def iterate(self, algorithm: Any) -> Iterator[dict[str, Any]]:
        return on_policy(algorithm, self.collector)


def on_policy(
    algorithm: Any, collector: Any, *, steps: int | None = None, stop_at_return: float | None = None
) -> Generator[dict[str, Any], None, None]:
    """Yield the metrics of each iteration: a batch from `collector`, then `algorithm.update`.

    It ends when the collector has made `steps` env steps in all, or when a line's `episode_return`
    reaches `stop_at_return`; with neither, never. That mean covers every episode since the last
    line, and at least 20. `step` and `elapsed` count from this call, and `elapsed` leaves out the
    time that the caller spends between iterations.
    """
    elapsed = 0.0
    metrics: dict[str, Any] = {}
    for step in itertools.count(1):
        before = collector.env_steps
        if (steps is not None and before >= steps) or is_solved(metrics, stop_at_return):
            return
        began = time.perf_counter()
        if (learned := algorithm.update(next(collector))) is None:
            learned = {}
        try:
            learned = {name: x.item() if hasattr(x, "item") else x for name, x in learned.items()}
        except (AttributeError, ValueError, RuntimeError):
            check_metrics(learned)
            raise
        check_metric_names(learned)
        seconds = time.perf_counter() - began
        elapsed += seconds
        metrics = episode_metrics(collector) | metrics_of(collector) | learned
        speed = (collector.env_steps - before) / seconds
        yield {"step": step, "elapsed": elapsed, **metrics, "steps_per_second": speed}
