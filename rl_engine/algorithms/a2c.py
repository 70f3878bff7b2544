"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from dataclasses import dataclass

from rl_engine import ops
from rl_engine.algorithms.actor_critic import ActorCriticConfig, PolicyGradient
from rl_engine.algorithms.rollouts import Batch, estimate_values
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class A2CConfig(ActorCriticConfig):
    """A2C's settings."""

    rollout_steps: int = 8
    """Steps of each env between updates."""
    lr: ChangeIsReported[float] = 7e-4
    """Adam's learning rate."""
    gae_lambda: float = 1.0
    """GAE's lambda; 1 gives n-step returns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fraction("gae_lambda")


class A2C(PolicyGradient[A2CConfig]):
    """One gradient step on each short rollout."""

    _config_type = A2CConfig

    def _learn(self, batch: Batch) -> dict[str, float]:
        values, next_values = estimate_values(self.network, batch)
        advantages, returns = ops.gae(
            batch["rewards"],
            values,
            dim=0,
            gamma=self.config.gamma,
            lam=self.config.gae_lambda,
            next_values=next_values,
            terminated=batch["terminated"],
            truncated=batch["truncated"],
            mask=batch.get("valid", None),
        )
        rows = self._rows(batch, advantages=advantages, returns=returns)
        self._step_on_all(rows, batch)
        return {}
