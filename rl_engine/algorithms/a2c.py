"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from dataclasses import dataclass
from typing import ClassVar

from rl_engine.algorithms.actor_critic import (
    STORED,
    ActorCriticConfig,
    check_finite,
    check_rollout,
    loss_options,
    make_network,
)
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.rollouts import count_steps, estimate_values, gae, loss_rows, minibatches
from rl_engine.loops import OnPolicy
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler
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


class A2C(Algorithm):
    """Advantage actor-critic: one gradient step on each short rollout."""

    Config = A2CConfig
    loop = OnPolicy
    config: A2CConfig
    _stored: ClassVar = STORED

    def build(self) -> None:
        c = self.config
        self.network = make_network(self)
        self.actor = self.network.actor
        self.behavior = ActionSampler(self.network, self.make_generator("actions"))
        self._optimizer = self._make_optimizer(self.network, self._make_schedule(c.lr))
        self._gradient_step = GradientStep(self.network, self._optimizer, compiled=c.compile)
        self._shuffling = self.make_generator("minibatches")
        self._env_steps = 0

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a `Collector`'s batch."""
        c = self.config
        check_rollout(batch, c)
        batch = batch_on(self.device, batch)

        values, next_values = estimate_values(self.network, batch)
        advantages, returns = gae(batch, values, next_values, c.gamma, c.gae_lambda)
        rows = loss_rows(self.actor.head, batch, advantages=advantages, returns=returns)
        (whole,) = minibatches(rows, values.shape, None, c.sequence_length, self._shuffling)

        lr = self._make_schedule(c.lr)(self._env_steps + 1)
        self._gradient_step.begin(lr, **loss_options(c))
        self._gradient_step.evaluate(whole)
        self._gradient_step.step()
        self._env_steps += count_steps(batch)

        metrics = self._gradient_step.report()
        check_finite(metrics, batch, self.actor.head, self._env_steps)
        return metrics
