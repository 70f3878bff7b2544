"""An ensemble of critics beside an actor, as DDPG, TD3, SAC and their offline forms have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Batch
from rl_engine.algorithms.td_learning import (
    Metrics,
    TDConfig,
    TDLearner,
    choice_count,
    choice_index,
)
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.q_networks import Critics
from rl_engine.nn.values import ReturnDistribution
from rl_engine.ops.actions.layout import is_bounded
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class ActorAndCriticsConfig(TDConfig):
    """The settings of an actor and of the critics that value its actions."""

    hidden_sizes: tuple[int, ...] = (256, 256)
    """The widths of the hidden layers of the actor and of each critic."""
    critics: int = 2
    """How many critics learn. The target is the lowest of their values."""
    target_critics: int | None = None
    """Take the lowest of only this many critics, drawn anew for each update (REDQ)."""
    actor_lr: ChangeIsReported[float | None] = None
    """Adam's learning rate for the actor; by default the critic's."""
    actor_schedule: ChangeIsReported[Literal["same", "constant", "linear", "cosine"]] = "same"
    """How that rate falls over the run; by default as the critic's does."""
    actor_max_grad_norm: float | None = None
    """The actor's gradient is scaled down to this norm."""
    policy_delay: int = 1
    """Updates of the critics for each one of the actor."""
    critic_warmup: int = 0
    """Updates of the critics before the actor's first. They protect an actor that is trained."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "critics", "target_critics", "policy_delay")
        self._at_least(0, "actor_lr", "critic_warmup")
        self._above(0, "actor_max_grad_norm")
        among = self.target_critics or 1
        self._require("target_critics", among <= self.critics, f"at most critics ({self.critics})")


ActorLoss = Callable[[Batch, Tensor], tuple[Tensor, Metrics]]
"""Maps a sample, and the critics' features of its observations, to a loss and metrics."""
Penalty = Callable[[Batch, Tensor, Tensor], tuple[Tensor, Metrics]]
"""Maps the same, and the critics' outputs for the actions taken, to a term of their loss."""


class CriticEnsemble:
    """Adds critics, their targets, and the critics' and actor's optimisers to a `TDLearner`."""

    def __init__(self, learner: TDLearner) -> None:
        self._learner, self._algorithm = learner, learner.algorithm
        c, actor, values = self._algorithm.config, self._algorithm.actor, self._algorithm.values
        sizes = {"reals": actor.head.layout.reals, "choices": choice_count(actor.head)}
        self.online = learner.add("critics", Critics(learner.factory, c.critics, values, **sizes))
        self.target = learner.add_target("target_critics", self.online)
        learner.add("value_head", values)  # It is saved for the width of its grid.
        self._weights = list(self.online.mlps.parameters())
        learner.add_optimizer("critic", self.online, c.lr, c.schedule, c.max_grad_norm)
        self.actor_rate: tuple[float, str] = (
            c.lr if c.actor_lr is None else c.actor_lr,
            c.schedule if c.actor_schedule == "same" else c.actor_schedule,
        )
        learner.add_optimizer("actor", actor, *self.actor_rate, c.actor_max_grad_norm)

    def learn(
        self,
        sample: Batch,
        target: ReturnDistribution,
        actor_loss: ActorLoss,
        penalty: Penalty | None = None,
    ) -> Metrics:
        """Take a step of the critics towards `target`, and one of the actor if that is due."""
        algorithm, critics = self._algorithm, self.online
        head = algorithm.actor.head
        with torch.enable_grad():
            features = critics.encode(sample["observations"])
            if head.layout.reals:
                outputs = critics(features, head._unit_actions(sample["actions"]))
            else:
                index = choice_index(head, sample["actions"]).view(1, -1, 1, 1, 1)
                index = index.expand(algorithm.config.critics, -1, 1, *algorithm.values.shape)
                outputs = critics(features).gather(2, index).squeeze(2)
            term, own = penalty(sample, features, outputs) if penalty else (None, {})
            metrics = self._learner.fit_critics(outputs, target, sample, term) | own
            if self.actor_is_due():
                if features.requires_grad:  # The encoder has just moved.
                    features = critics.encode(sample["observations"]).detach()
                with self._frozen():
                    loss, own = actor_loss(sample, features)
                norm = self._learner.minimize("actor", loss)
                metrics |= {"actor_loss": loss.detach(), "actor_grad_norm": norm, **own}
        return metrics

    def actor_is_due(self) -> bool:
        c, updates = self._algorithm.config, self._learner.updates
        return bool(updates % c.policy_delay == 0 and updates > c.critic_warmup)

    def target_subset(self) -> list[int] | None:
        """The target critics that this update uses, or None for all of them."""
        c = self._algorithm.config
        if c.target_critics is None or c.target_critics >= c.critics:
            return None
        # Drawn on the host from the count of updates, so that nothing waits for a GPU.
        seed = derive_seed(self._algorithm.seed, "critics", self._learner.updates)
        order = torch.randperm(c.critics, generator=torch.Generator().manual_seed(seed))
        return order[: c.target_critics].tolist()

    def lowest_target(self, observations: Nested, actions: Tensor | None) -> Tensor:
        """The outputs of the target critic with the lowest value, for each row and head."""
        values, features = self._algorithm.values, self.target.encode(observations)
        outputs = self.target(features, actions, self.target_subset())
        if values.kind == "scalar":
            return outputs.amin(0)
        return outputs.take_along_dim(values.means(outputs).argmin(0)[None, ..., None], 0)[0]

    def value(self, outputs: Tensor) -> Tensor:
        """Reduce critics' outputs `[..., G, K]` to one number each."""
        values = self._algorithm.values
        return values.combine(values.means(outputs))

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """Freeze the critics, since the actor needs only their gradient by the action."""
        trained = [p for p in self._weights if p.requires_grad]
        try:
            for parameter in trained:
                parameter.requires_grad = False
            yield
        finally:
            for parameter in trained:
                parameter.requires_grad = True


def bounded_head(name: str, space: Space[Any], *, stochastic: bool) -> nn.ActionHead:
    """A tanh head for bounded real actions. Refuses any other space, in the algorithm's `name`."""
    layout = nn.ActionHead(space).layout
    if layout.discrete or not all(map(is_bounded, layout.low or (), layout.high or ())):
        choice = ", or one Discrete action" if stochastic else ""
        raise UserError(
            f"{name} needs real actions with finite bounds{choice}, but the space is {space}. PPO "
            "takes any"
        )
    head = nn.ActionHead(space, state_dependent_std=stochastic, log_std_init=-20.0, squash=True)
    return head.requires_grad_(False)
