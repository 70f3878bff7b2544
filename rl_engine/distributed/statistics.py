"""Shares one set of normaliser statistics between many processes.

A sampler starts from the trainer's statistics, and updates them from its own steps as one process
would. With each batch it sends the statistics of that batch alone, which the trainer merges in.
"""

from collections.abc import Mapping
from typing import Any

from rl_engine.distributed.messages import Statistics
from rl_engine.envs import Env, NormalizeObservations, NormalizeRewards, Transform
from rl_engine.envs.transforms.moments import Moments


class SharedMoments:
    """The running moments of every normaliser that wraps `env`."""

    def __init__(self, env: Env) -> None:
        self._moments: dict[str, Moments] = {}
        while isinstance(env, Transform):
            if isinstance(env, NormalizeObservations):
                self._moments |= env.moments
            elif isinstance(env, NormalizeRewards):
                self._moments["returns"] = env.moments
            env = env.env

    @staticmethod
    def saved_in(state: Mapping[str, Any]) -> Statistics:
        """Find the statistics in the saved state of such an env."""
        found: Statistics = {}
        while isinstance(state, Mapping) and "env" in state:
            found |= state.get("NormalizeObservations") or state.get("DeferredNormalizer") or {}
            if "NormalizeRewards" in state:
                found["returns"] = state["NormalizeRewards"]
            state = state["env"]
        return found

    def state_dict(self) -> Statistics:
        return {name: moments.state_dict() for name, moments in self._moments.items()}

    def load_state_dict(self, state: Statistics) -> None:
        for name, moments in self._moments.items():
            moments.load_state_dict(state[name])

    def since(self, before: Statistics) -> Statistics:
        """Return the statistics of what was counted after `before`. It is `merge`'s inverse."""
        added = {}
        for name, now in self._moments.items():
            mean, var, count = (before[name][key] for key in ("mean", "var", "count"))
            fresh = now.count - count
            weight = fresh.clamp(min=1) / now.count.clamp(min=1)
            gap = (now.mean - mean) / weight
            spread = (now.var - (1 - weight) * (var + weight * gap * gap)) / weight
            added[name] = {"mean": mean + gap, "var": spread.clamp(min=0), "count": fresh}
        return added

    def merge(self, added: Statistics) -> None:
        """Merge in the statistics of further steps."""
        for name, own in self._moments.items():
            mean, var, count = (
                added[name][k].to(own.mean.device) for k in ("mean", "var", "count")
            )
            own.count += count
            weight, gap = count / own.count.clamp(min=1), mean - own.mean
            own.mean.addcmul_(weight, gap)
            own.var.addcmul_(weight * gap, gap).lerp_(var, weight)
