"""IMPALA's update (Espeholt et al., 2018), which corrects for a sampler that lags the learner."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from rl_engine import ops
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
from rl_engine.algorithms.rollouts import count_steps, estimate_values, loss_rows, minibatches
from rl_engine.loops import OnPolicy
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class IMPALAConfig(ActorCriticConfig):
    """IMPALA's settings."""

    rollout_steps: int = 20
    """Steps of each env between updates."""
    lr: ChangeIsReported[float] = 7e-4
    """Adam's learning rate."""
    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    epochs: int = 2
    """Gradient steps on each rollout, with the V-trace targets recomputed for each."""
    vtrace_lambda: float = 1.0
    """V-trace's lambda."""
    rho_clip: float = 1.0
    """The largest importance weight of a step's own error."""
    c_clip: float = 1.0
    """The largest importance weight in the trace."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "epochs")
        self._above(0, "rho_clip", "c_clip")
        self._fraction("vtrace_lambda")


class IMPALA(Algorithm):
    """An actor-critic with V-trace targets, which can learn from an older policy's rollouts."""

    Config = IMPALAConfig
    loop = OnPolicy
    corrects_staleness = True
    config: IMPALAConfig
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
        """Learn from a `Collector`'s batch. The metrics are means over the gradient steps."""
        c = self.config
        check_rollout(batch, c, "logprobs")
        batch = batch_on(self.device, batch)

        lr = self._make_schedule(c.lr)(self._env_steps + 1)
        self._gradient_step.begin(lr, **loss_options(c))
        for _ in range(c.epochs):
            values, next_values = estimate_values(self.network, batch)
            advantages, returns = ops.vtrace(
                batch["rewards"],
                values,
                self._logprobs(batch) - batch["logprobs"],
                dim=0,
                gamma=c.gamma,
                lam=c.vtrace_lambda,
                rho_clip=c.rho_clip,
                c_clip=c.c_clip,
                next_values=next_values,
                terminated=batch["terminated"],
                truncated=batch["truncated"],
                mask=batch.get("valid", None),
            )
            rows = loss_rows(self.actor.head, batch, advantages=advantages, returns=returns)
            (whole,) = minibatches(rows, values.shape, None, c.sequence_length, self._shuffling)
            self._gradient_step.evaluate(whole)
            self._gradient_step.step()
        self._env_steps += count_steps(batch)

        metrics = self._gradient_step.report()
        check_finite(metrics, batch, self.actor.head, self._env_steps)
        return metrics

    @torch.no_grad()
    def _logprobs(self, batch: Batch) -> Tensor:
        """Return the current policy's log-probs `[T, B]` of the batch's actions."""
        head = self.actor.head
        rows = loss_rows(head, batch)
        state = batch["states"]["actor"][0] if "states" in rows else None
        outputs, _ = self.actor.tower(rows["observations"], state, rows.get("starts"))
        logprobs, _ = ops.action_logprob_entropy(
            head.condition(outputs[:, : head.width], rows["draws"]),
            rows["draws"],
            head.layout,
            log_std=head.log_std,
            allowed=rows.get("allowed"),
        )
        return logprobs.view(batch["rewards"].shape)
