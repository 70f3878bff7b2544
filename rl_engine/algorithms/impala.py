"""IMPALA's update (Espeholt et al., 2018), which corrects for a sampler that lags the learner."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.algorithms.actor_critic import ActorCriticConfig, PolicyGradient
from rl_engine.algorithms.rollouts import Batch, estimate_values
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
    """Gradient steps on each rollout, with V-trace worked out anew for each."""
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


class IMPALA(PolicyGradient[IMPALAConfig]):
    """An actor-critic step with V-trace targets, so a batch may come from an older policy."""

    _config_type = IMPALAConfig
    _also_needs = ("logprobs",)

    def _learn(self, batch: Batch) -> dict[str, float]:
        c = self.config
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
            rows = self._rows(batch, advantages=advantages, returns=returns)
            self._step_on_all(rows, batch)
        return {}

    @torch.no_grad()
    def _logprobs(self, batch: Batch) -> Tensor:
        """`[T, B]`: the present policy's log-probs of the batch's actions."""
        rows, head = self._rows(batch), self.actor.head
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
