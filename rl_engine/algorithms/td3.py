"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.critics import CriticEnsemble
from rl_engine.algorithms.ddpg import DeterministicConfig, deterministic_actor, target_actions
from rl_engine.algorithms.td_learning import (
    STORED,
    Metrics,
    OnlineTDConfig,
    TDLearner,
    value_head,
)
from rl_engine.loops import OffPolicy
from rl_engine.nn.values import ReturnDistribution


@dataclass(frozen=True, kw_only=True)
class TD3Config(DeterministicConfig, OnlineTDConfig):
    """TD3's settings."""

    exploration: tuple[str, ...] = ("gaussian",)
    """How actions are chosen while training. The envs take several names in turn."""
    policy_delay: int = 2
    """Updates of the critics for each one of the actor."""
    target_noise: float = 0.2
    """The std of noise on the next action, on a scale of -1 to 1, which smooths the target."""


class TD3(Algorithm):
    """DDPG with two critics, noise on the target's action, and less frequent actor updates."""

    Config = TD3Config
    loop = OffPolicy
    not_saved = ("errors",)
    _stored = STORED
    _from_config = ("values", "gamma")

    config: TD3Config
    errors: Tensor
    """The size `[N]` of each row's TD error in the last update, for prioritised replay."""

    def build(self) -> None:
        self._learner = learner = TDLearner(self)
        self.values = value_head(self.config)
        self.networks, self.gamma = learner.networks, learner.gamma
        self.actor = learner.add("actor", deterministic_actor(learner.factory, self.action_space))
        self._ensemble = CriticEnsemble(learner)
        self.critics, self.target_critics = self._ensemble.online, self._ensemble.target
        self.target_actor = learner.add_target("target_actor", self.actor.tower)
        self.behavior = learner.explorer(self.actor)

    def update(self, batch: Batch) -> Metrics:
        """Take one gradient step on a sample of `Replay`. On a GPU the metrics are tensors."""
        return self._learner.update(self._learn, batch)

    @torch.no_grad()
    def targets(self, sample: Batch) -> ReturnDistribution:
        """The returns that the critics are trained towards, for each row and discount head."""
        following = sample["next_observations"]
        actions = target_actions(self.target_actor, following, self.config, self._learner.generator)
        lowest = self._ensemble.lowest_target(following, actions)
        return self.values.backup(lowest, sample["rewards"], sample["discounts"])

    def _learn(self, sample: Batch) -> Metrics:
        return self._ensemble.learn(sample, self.targets(sample), self._actor_loss)

    def _actor_loss(self, sample: Batch, features: Tensor) -> tuple[Tensor, Metrics]:
        actions = self.actor.tower(sample["observations"])[0].tanh()
        return -self._ensemble.value(self.critics(features, actions, among=[0])).mean(), {}
