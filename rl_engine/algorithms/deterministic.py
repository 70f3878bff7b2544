"""Deterministic policy gradients: DDPG (Lillicrap et al., 2016) and TD3 (Fujimoto et al., 2018)."""

from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import Sample
from rl_engine.algorithms._with_critics import WithCritics, real_head
from rl_engine.algorithms.off_policy_config import DDPGConfig, DeterministicConfig, TD3Config
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.values import ReturnDistribution

Config = TypeVar("Config", bound=DeterministicConfig)


class _Deterministic(WithCritics[Config]):
    @staticmethod
    def _make_actor(parts: NetworkFactory, action_space: Space[Any], config: Config) -> nn.Actor:
        head = real_head("a deterministic policy", action_space, stochastic=False)
        return nn.Actor(parts.tower(head.width), head)

    def _build(self, parts: NetworkFactory) -> None:
        super()._build(parts)
        self.target_actor = self._add_target("target_actor", self.actor.tower)

    @torch.no_grad()
    def targets(self, sample: Sample) -> ReturnDistribution:
        c, following = self.config, sample["next_observations"]
        actions = self.target_actor(following)[0].tanh()
        if c.target_noise:
            noise = torch.empty_like(actions).normal_(0, c.target_noise, generator=self._generator)
            actions.add_(noise.clamp_(-c.target_noise_clip, c.target_noise_clip)).clamp_(-1, 1)
        lowest = self._lowest_target(following, actions)
        return self.values.backup(lowest, sample["rewards"], sample["discounts"])

    def _actor_loss(self, sample: Sample, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        actions = self.actor.tower(sample["observations"])[0].tanh()
        return -self._value(self.critics(features, actions, among=[0])).mean(), {}


class DDPG(_Deterministic[DDPGConfig]):
    """An actor that follows the gradient of one critic."""

    _config_type = DDPGConfig


class TD3(_Deterministic[TD3Config]):
    """With two critics, noise on the target's action, and an actor that is updated less often."""

    _config_type = TD3Config
