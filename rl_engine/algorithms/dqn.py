"""Deep Q-learning (Mnih et al., 2015), with the extensions that Rainbow gathers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.fused_updates import FusedDQNUpdate
from rl_engine.algorithms.td_learning import (
    STORED,
    Metrics,
    OnlineTDConfig,
    TDLearner,
    choice_count,
    choice_index,
    value_head,
)
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicy
from rl_engine.nested import Nested
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.networks import Tower
from rl_engine.nn.q_networks import QTower
from rl_engine.nn.values import ReturnDistribution


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OnlineTDConfig):
    """DQN's settings."""

    exploration: tuple[str, ...] = ("epsilon-greedy",)
    """How actions are chosen while training. The envs take several names in turn."""
    max_grad_norm: float | None = 10.0
    """The gradient is scaled down to this norm."""
    huber: bool = True
    """Use Huber's loss for a scalar value, in place of the squared error."""
    tau: float = 1.0
    """How far the target network moves towards the trained one; 1 copies it."""
    double: bool = False
    """The trained network picks the next action, and the target values it (van Hasselt, 2016)."""
    dueling: bool = False
    """Split each value into the state's and the action's advantage (Wang et al., 2016)."""


@fast_paths_skip("targets")
class DQN(Algorithm):
    """Learns the value of each action. Every discount head follows its own best next action."""

    Config = DQNConfig
    loop = OffPolicy
    not_saved = ("errors",)
    _stored = STORED
    _from_config = ("values", "gamma")

    config: DQNConfig
    errors: Tensor
    """The size `[N]` of each row's TD error in the last update, for prioritised replay."""

    def build(self) -> None:
        c, head = self.config, nn.ActionHead(self.action_space)
        if not (actions := choice_count(head)):
            raise UserError(
                f"DQN needs one Discrete action, but the space is {self.action_space}. For real "
                "actions use SAC or TD3, and for any others PPO"
            )
        self._learner = learner = TDLearner(self)
        self.values = value_head(c).to(self.device)
        self.networks, self.gamma = learner.networks, learner.gamma
        if self.values.width == 1 and not c.dueling:
            tower = learner.factory.tower(actions)
        else:
            tower = QTower(learner.factory, actions, self.values, dueling=c.dueling)
        self.actor = learner.add("actor", nn.Actor(tower, head))
        self._target = learner.add_target("target", tower)
        learner.add_optimizer("critic", tower, c.lr, c.schedule, c.max_grad_norm)
        self._fused = FusedDQNUpdate(learner)
        self.behavior = learner.explorer(self.actor)

    def update(self, batch: Batch) -> Metrics:
        """Take one gradient step on a sample of `Replay`. On a GPU the metrics are tensors."""
        return self._learner.update(self._learn, batch)

    @torch.no_grad()
    def targets(self, sample: Batch) -> ReturnDistribution:
        """The returns that the critics are trained towards, for each row and discount head."""
        following = ranked = _outputs(self._target, sample["next_observations"])
        if self.config.double:
            ranked = _outputs(self.actor.tower, sample["next_observations"])
        means = self.values.means(ranked)
        if (allowed := self.actor.head.allowed(sample.get("next_action_masks"))) is not None:
            means = means.masked_fill(~allowed[..., None], -math.inf)
        best = following.take_along_dim(means.argmax(1)[:, None, :, None], 1)[:, 0]
        return self.values.backup(best, sample["rewards"], sample["discounts"])

    def _learn(self, sample: Batch) -> Metrics:
        actions = choice_index(self.actor.head, sample["actions"])
        if self._fused.applies_to(sample):
            gradients, self.errors, metrics = self._fused.gradients(sample, actions)
            metrics["grad_norm"] = self._learner.fused_step("critic", gradients)
            return metrics
        target = self.targets(sample)
        with torch.enable_grad():
            outputs = _outputs(self.actor.tower, sample["observations"])
            taken = outputs.gather(1, actions.view(-1, 1, 1, 1).expand(-1, 1, *self.values.shape))
            return self._learner.fit_critics(taken.transpose(0, 1), target, sample)


def _outputs(tower: Tower, observations: Nested) -> Tensor:
    """The outputs `[N, A, G, K]` for each action, discount head and atom."""
    if isinstance(tower, QTower):
        return tower.heads(observations)
    return tower(observations)[0][..., None, None]
