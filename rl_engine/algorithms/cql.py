"""Conservative Q-learning (Kumar et al., 2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.critics import CriticEnsemble
from rl_engine.algorithms.offline_losses import conservative_loss
from rl_engine.algorithms.sac import SoftConfig, SoftObjective, soft_actor
from rl_engine.algorithms.td_learning import (
    STORED,
    Metrics,
    TDLearner,
    value_head,
)
from rl_engine.loops import Offline
from rl_engine.nn.squashed import SquashedGaussian
from rl_engine.nn.values import ReturnDistribution


@dataclass(frozen=True, kw_only=True)
class CQLConfig(SoftConfig):
    """CQL's settings."""

    conservative_coef: float = 5.0
    """The weight of the penalty on the values of actions that are not in the data."""
    conservative_temperature: float = 1.0
    """The temperature of that penalty's soft maximum."""
    action_samples: int = 10
    """For real actions, that maximum is over this many draws from each of three proposals."""
    backup_entropy: bool = False
    """Count the entropy in the critics' target, as SAC does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "conservative_coef")
        self._above(0, "conservative_temperature")
        self._at_least(1, "action_samples")


class CQL(Algorithm):
    """SAC for recorded data, with a penalty on the values of actions that are not in the data.

    Over choices the penalty is exact. Over real actions it is estimated from uniform draws, and
    from the policy's draws in this state and the next.
    """

    Config = CQLConfig
    loop = Offline
    not_saved = ("errors",)
    _stored = STORED
    _from_config = ("values", "gamma")
    _horizon_unit = "updates"

    config: CQLConfig
    errors: Tensor
    """The size `[N]` of each row's TD error in the last update, for prioritised replay."""

    def build(self) -> None:
        self._learner = learner = TDLearner(self)
        self.values = value_head(self.config)
        self.networks, self.gamma = learner.networks, learner.gamma
        self.actor = learner.add(
            "actor", soft_actor("CQL", learner.factory, self.action_space, self.config)
        )
        self._ensemble = CriticEnsemble(learner)
        self.critics, self.target_critics = self._ensemble.online, self._ensemble.target
        self._soft = SoftObjective(learner, self._ensemble)
        self.behavior = learner.explorer(self.actor)

    def update(self, batch: Batch) -> Metrics:
        """Take one gradient step on a sample of `Replay`. On a GPU the metrics are tensors."""
        return self._learner.update(self._learn, batch)

    @torch.no_grad()
    def targets(self, sample: Batch) -> ReturnDistribution:
        """The returns that the critics are trained towards, for each row and discount head."""
        return self._soft.targets(sample, with_entropy=self.config.backup_entropy)

    def _learn(self, sample: Batch) -> Metrics:
        target = self.targets(sample)
        return self._ensemble.learn(sample, target, self._soft.actor_loss, self._penalty)

    def _penalty(self, sample: Batch, features: Tensor, outputs: Tensor) -> tuple[Tensor, Metrics]:
        c, allowed, logprobs = self.config, None, None
        if isinstance(self.actor, SquashedGaussian):
            actions, logprobs = self._proposals(self.actor, sample)
            rows, count = logprobs.shape
            others = self.critics(features.repeat_interleave(count, 0), actions.flatten(0, 1))
            values = self._ensemble.value(others).view(-1, rows, count)
        else:
            values = self._ensemble.value(self.critics(features))
            allowed = self.actor.head.allowed(sample.get("action_masks"))
        gap = conservative_loss(
            values,
            self._ensemble.value(outputs),
            logprobs=logprobs,
            allowed=allowed,
            temperature=c.conservative_temperature,
        )
        # The critics' losses are added up, so each gets the whole weight.
        return gap * (c.conservative_coef * c.critics), {"conservative_gap": gap.detach()}

    @torch.no_grad()
    def _proposals(self, actor: SquashedGaussian, sample: Batch) -> tuple[Tensor, Tensor]:
        """Draw actions `[N, M, reals]` from -1 to 1, and give their log densities `[N, M]`."""
        count, reals = self.config.action_samples, actor.head.layout.reals
        generator = self._learner.generator
        both = [actor.tower(sample[key])[0] for key in ("observations", "next_observations")]
        rows, repeated = len(both[0]), torch.stack(both * count, 1).flatten(0, 1)
        actions, logprobs = actor.draw(repeated, generator)
        uniform = actions.new_empty((rows, count, reals)).uniform_(-1, 1, generator=generator)
        density = logprobs.new_full((rows, count), -reals * math.log(2))
        return (
            torch.cat([uniform, actions.view(rows, -1, reals)], 1),
            torch.cat([density, logprobs.view(rows, -1)], 1),
        )
