"""Deep Q-learning (Mnih et al., 2015), with the extensions that Rainbow gathers."""

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import OffPolicy, Sample, chosen, one_choice
from rl_engine.algorithms._q_chain import QChain
from rl_engine.algorithms.off_policy_config import DQNConfig
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.networks import Tower
from rl_engine.nn.q_networks import NetworkFactory, QTower
from rl_engine.nn.values import ReturnDistribution


@fast_paths_skip("targets", "_fit", "_descend")
class DQN(OffPolicy[DQNConfig]):
    """Learns the value of each action. Every discount head follows its own best next action."""

    _config_type = DQNConfig

    @staticmethod
    def _make_actor(parts: NetworkFactory, action_space: Space[Any], config: DQNConfig) -> nn.Actor:
        head = nn.ActionHead(action_space)
        values = nn.ValueHead(config, config.gamma, huber=config.huber)
        if not (actions := one_choice(head)):
            raise UserError(
                f"DQN needs one Discrete action, but the space is {action_space}. For real actions "
                "use SAC or TD3, and for any others PPO"
            )
        if values.width == 1 and not config.dueling:
            return nn.Actor(parts.tower(actions), head)
        return nn.Actor(QTower(parts, actions, values, dueling=config.dueling), head)

    def _build(self, parts: NetworkFactory) -> None:
        c = self.config
        if isinstance(tower := self.actor.tower, QTower):
            self.values = tower.values  # The policy reads its values from the grid that learns.
        self._target = self._add_target("target", self.actor.tower)
        self._add_optimizer("critic", self.actor.tower, c.lr, c.schedule, c.max_grad_norm)
        self._chain = QChain(self)

    @torch.no_grad()
    def targets(self, sample: Sample) -> ReturnDistribution:
        following = judged = _heads(self._target, sample["next_observations"])
        if self.config.double:
            judged = _heads(self.actor.tower, sample["next_observations"])
        means = self.values.means(judged)
        if (allowed := self.actor.head.allowed(sample.get("next_action_masks"))) is not None:
            means = means.masked_fill(~allowed[..., None], -math.inf)
        best = following.take_along_dim(means.argmax(1)[:, None, :, None], 1)[:, 0]
        return self.values.backup(best, sample["rewards"], sample["discounts"])

    def _learn(self, sample: Sample) -> dict[str, Any]:
        actions = chosen(self.actor.head, sample["actions"])
        if self._chain.fits(sample):
            gradients, self.errors, metrics = self._chain(sample, actions)
            metrics["grad_norm"] = self._follow("critic", gradients)
            return metrics
        target = self.targets(sample)
        with torch.enable_grad():
            outputs = _heads(self.actor.tower, sample["observations"])
            taken = outputs.gather(1, actions.view(-1, 1, 1, 1).expand(-1, 1, *self.values.shape))
            return self._fit(taken.transpose(0, 1), target, sample)


def _heads(tower: Tower, observations: Nested) -> Tensor:
    """`[N, A, G, K]`."""
    if isinstance(tower, QTower):
        return tower.heads(observations)
    return tower(observations)[0][..., None, None]
