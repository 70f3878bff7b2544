"""Implicit Q-learning (Kostrikov et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.critics import ActorAndCriticsConfig, CriticEnsemble, bounded_head
from rl_engine.algorithms.offline_losses import advantage_weights, cloning_loss, expectile_loss
from rl_engine.algorithms.td_learning import (
    STORED,
    Metrics,
    TDLearner,
    choice_count,
    choice_index,
    value_head,
)
from rl_engine.loops import Offline
from rl_engine.nn.cloning import floor_std, recorded_draws
from rl_engine.nn.values import ReturnDistribution


@dataclass(frozen=True, kw_only=True)
class IQLConfig(ActorAndCriticsConfig):
    """IQL's settings."""

    expectile: float = 0.7
    """A state's value is this expectile of its actions' values: 0.5 is their mean, 1 the best."""
    beta: float = 3.0
    """The actor clones each action with a weight of exp(beta * advantage). With 0 this is BC."""
    max_weight: float = 100.0
    """The largest such weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("expectile", 0 < self.expectile < 1, "above 0 and below 1")
        self._at_least(0, "beta")
        self._above(0, "max_weight")


class IQL(Algorithm):
    """Learns from recorded data, and values only the actions in it.

    A state's value is an upper expectile of its actions' values. The critics bootstrap from it, and
    the actor clones each action with a weight that grows with its advantage.
    """

    Config = IQLConfig
    loop = Offline
    not_saved = ("errors",)
    _stored = STORED
    _from_config = ("values", "gamma")
    _horizon_unit = "updates"

    config: IQLConfig
    errors: Tensor
    """The size `[N]` of each row's TD error in the last update, for prioritised replay."""

    def build(self) -> None:
        c, head = self.config, nn.ActionHead(self.action_space)
        if not choice_count(head):
            bounded_head("IQL", self.action_space, stochastic=True)  # It refuses any other space.
            head = nn.ActionHead(self.action_space, squash=True)
        self._learner = learner = TDLearner(self)
        self.values = value_head(c)
        self.networks, self.gamma = learner.networks, learner.gamma
        self.actor = learner.add("actor", nn.Actor(learner.factory.tower(head.width), head))
        self._ensemble = CriticEnsemble(learner)
        self.critics, self.target_critics = self._ensemble.online, self._ensemble.target
        self.state_values = learner.add("state_values", learner.factory.tower(c.discount_heads))
        learner.add_optimizer("value", self.state_values, c.lr, c.schedule, c.max_grad_norm)
        self.behavior = learner.explorer(self.actor)

    def update(self, batch: Batch) -> Metrics:
        """Take one gradient step on a sample of `Replay`. On a GPU the metrics are tensors."""
        return self._learner.update(self._learn, batch)

    @torch.no_grad()
    def targets(self, sample: Batch) -> ReturnDistribution:
        """The returns that the critics are trained towards, for each row and discount head."""
        following, _ = self.state_values(sample["next_observations"])
        rewards, discounts = (sample[k].view(len(following), -1) for k in ("rewards", "discounts"))
        return ReturnDistribution(torch.addcmul(rewards, discounts, following)[..., None])

    def _learn(self, sample: Batch) -> Metrics:
        head, ensemble, observations = self.actor.head, self._ensemble, sample["observations"]
        with torch.no_grad():
            if head.layout.reals:
                outputs = ensemble.lowest_target(
                    observations, head._unit_actions(sample["actions"])
                )
            else:
                index = choice_index(head, sample["actions"]).view(-1, 1, 1, 1)
                outputs = ensemble.lowest_target(observations, None).take_along_dim(index, 1)[:, 0]
            taken = self.values.means(outputs)
        with torch.enable_grad():
            values, _ = self.state_values(observations)
            loss = expectile_loss(values, taken, expectile=self.config.expectile)
        advantages = self.values.combine(taken - values.detach())
        self._learner.minimize("value", loss)
        metrics = ensemble.learn(
            sample, self.targets(sample), lambda *_: self._actor_loss(sample, advantages)
        )
        floor_std(head)
        return metrics | {"value_loss": loss.detach()}

    def _actor_loss(self, sample: Batch, advantages: Tensor) -> tuple[Tensor, Metrics]:
        c, head = self.config, self.actor.head
        weights = advantage_weights(advantages, beta=c.beta, max_weight=c.max_weight)
        loss = cloning_loss(
            self.actor.tower(sample["observations"])[0],
            recorded_draws(head, sample["actions"]),
            head.layout,
            log_std=head.log_std,
            allowed=head.allowed(sample.get("action_masks")),
            weights=weights,
        )
        return loss, {"weight": weights.mean()}
