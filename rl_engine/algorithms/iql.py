"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import Sample, chosen, one_choice
from rl_engine.algorithms._targets import floor_std, recorded_draws
from rl_engine.algorithms._with_critics import WithCritics, real_head
from rl_engine.algorithms.offline_config import IQLConfig
from rl_engine.algorithms.offline_losses import advantage_weights, cloning_loss, expectile_loss
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.values import ReturnDistribution


class IQL(WithCritics[IQLConfig]):
    """Values only the actions in the data. A state's value is an upper expectile of theirs, the
    critics bootstrap from it, and the actor clones each action by its advantage."""

    _config_type = IQLConfig

    @staticmethod
    def _make_actor(parts: NetworkFactory, action_space: Space[Any], config: IQLConfig) -> nn.Actor:
        if not one_choice(head := nn.ActionHead(action_space)):
            real_head("IQL", action_space, stochastic=True)  # which refuses any other space
            head = nn.ActionHead(action_space, squash=True)
        return nn.Actor(parts.tower(head.width), head)

    def _build(self, parts: NetworkFactory) -> None:
        super()._build(parts)
        c = self.config
        self.state_values = self._add("state_values", parts.tower(c.discount_heads))
        self._add_optimizer("value", self.state_values, c.lr, c.schedule, c.max_grad_norm)

    @torch.no_grad()
    def targets(self, sample: Sample) -> ReturnDistribution:
        following, _ = self.state_values(sample["next_observations"])
        rewards, discounts = (sample[k].view(len(following), -1) for k in ("rewards", "discounts"))
        return ReturnDistribution(torch.addcmul(rewards, discounts, following)[..., None])

    def _learn(self, sample: Sample) -> dict[str, Any]:
        head, observations = self.actor.head, sample["observations"]
        with torch.no_grad():
            if head.layout.reals:
                outputs = self._lowest_target(observations, head._unit_actions(sample["actions"]))
            else:
                index = chosen(head, sample["actions"]).view(-1, 1, 1, 1)
                outputs = self._lowest_target(observations, None).take_along_dim(index, 1)[:, 0]
            taken = self.values.means(outputs)
        with torch.enable_grad():
            values, _ = self.state_values(observations)
            loss = expectile_loss(values, taken, expectile=self.config.expectile)
        self._advantages = self.values.combine(taken - values.detach())
        self._descend("value", loss)
        metrics = super()._learn(sample)
        floor_std(head)
        return metrics | {"value_loss": loss.detach()}

    def _actor_loss(self, sample: Sample, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        c, head = self.config, self.actor.head
        weights = advantage_weights(self._advantages, beta=c.beta, max_weight=c.max_weight)
        loss = cloning_loss(
            self.actor.tower(sample["observations"])[0],
            recorded_draws(head, sample["actions"]),
            head.layout,
            log_std=head.log_std,
            allowed=head.allowed(sample.get("action_masks")),
            weights=weights,
        )
        return loss, {"weight": weights.mean()}
