"""What every loop reports of its collector, and when that is good enough to stop."""

from collections.abc import Mapping
from typing import Any

_FEWEST_EPISODES = 20  # that `episode_return` must be the mean of, for a run to stop on it


def standing(collector: Any) -> dict[str, Any]:
    """The collector's part of a new line of metrics. Call it once for each line, since the means
    cover every episode since the last call, and at least 20."""
    mean_return, mean_length = collector.episodes.report()
    return {
        "env_steps": collector.env_steps,
        "episodes": collector.episodes.episodes,
        "episode_return": mean_return,
        "episode_length": mean_length,
    }


def reported(part: Any) -> dict[str, float]:
    """The metrics of a collector or an `act`, if it has any."""
    return part.metrics() if hasattr(part, "metrics") else {}


def solved(metrics: Mapping[str, Any], target: float | None) -> bool:
    """Whether a line of metrics meets `stop_at_return`. A lucky first episode does not.

    In self-play the return is that of one player, whose `games` are fewer than the episodes.
    """
    return (
        target is not None
        and metrics.get("games", metrics.get("episodes", 0)) >= _FEWEST_EPISODES
        and metrics["episode_return"] >= target
    )
