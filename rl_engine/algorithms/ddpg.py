"""Deep deterministic policy gradient (Lillicrap et al., 2016), and the parts that TD3 reuses."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.critics import ActorAndCriticsConfig, CriticEnsemble, bounded_head
from rl_engine.algorithms.td_learning import (
    STORED,
    Metrics,
    OnlineTDConfig,
    TDLearner,
    value_head,
)
from rl_engine.loops import OffPolicy
from rl_engine.nested import Nested
from rl_engine.nn.networks import Tower
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.values import ReturnDistribution
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class DeterministicConfig(ActorAndCriticsConfig):
    """The settings of a deterministic actor and its critics."""

    lr: ChangeIsReported[float] = 1e-3
    """Adam's learning rate for the critics."""
    target_noise: float = 0.0
    """The std of noise on the next action, on a scale of -1 to 1, which smooths the target."""
    target_noise_clip: float = 0.5
    """The largest such noise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "target_noise", "target_noise_clip")

    @property
    def _soft_period(self) -> int:
        return self.policy_delay


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(DeterministicConfig, OnlineTDConfig):
    """DDPG's settings."""

    exploration: tuple[str, ...] = ("gaussian",)
    """How actions are chosen while training. The envs take several names in turn."""
    critics: int = 1
    """How many critics learn. The target is the lowest of their values."""


class DDPG(Algorithm):
    """A deterministic actor that follows the gradient of one critic."""

    Config = DDPGConfig
    loop = OffPolicy
    not_saved = ("errors",)
    _stored = STORED
    _from_config = ("values", "gamma")

    config: DDPGConfig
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


def deterministic_actor(factory: NetworkFactory, action_space: Space[Any]) -> nn.Actor:
    head = bounded_head("a deterministic policy", action_space, stochastic=False)
    return nn.Actor(factory.tower(head.width), head)


def target_actions(
    target_actor: Tower,
    observations: Nested,
    config: DeterministicConfig,
    generator: torch.Generator,
) -> Tensor:
    """The target actor's actions from -1 to 1, with any noise that smooths the target."""
    actions = target_actor(observations)[0].tanh()
    if config.target_noise:
        noise = torch.empty_like(actions).normal_(0, config.target_noise, generator=generator)
        actions.add_(noise.clamp_(-config.target_noise_clip, config.target_noise_clip)).clamp_(
            -1, 1
        )
    return actions
