"""The on-policy loop: collect a rollout, update on it, report."""

import itertools
import time
from collections.abc import Generator
from typing import Any

from rl_engine.loops._standing import reported, solved, standing
from rl_engine.loops.loop import Loop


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
        if (steps is not None and before >= steps) or solved(metrics, stop_at_return):
            return
        began = time.perf_counter()
        learned = algorithm.update(next(collector))
        seconds = time.perf_counter() - began
        elapsed += seconds
        metrics = standing(collector) | reported(collector) | learned
        speed = (collector.env_steps - before) / seconds
        yield {"step": step, "elapsed": elapsed, **metrics, "steps_per_second": speed}


class OnPolicy(Loop):
    pass
