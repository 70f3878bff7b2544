"""What DDPG, TD3, SAC and their offline kin share: an actor and an ensemble of critics."""

import abc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import OffPolicy, Sample, chosen, one_choice
from rl_engine.algorithms.off_policy_config import ActorAndCriticsConfig
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.q_networks import Critics, NetworkFactory
from rl_engine.ops.actions.layout import is_bounded
from rl_engine.runs.seeds import derive_seed

Config = TypeVar("Config", bound=ActorAndCriticsConfig)


class WithCritics(OffPolicy[Config]):
    def _build(self, parts: NetworkFactory) -> None:
        c, head = self.config, self.actor.head
        sizes = {"reals": head.layout.reals, "choices": one_choice(head)}
        self.critics = self._add("critics", Critics(parts, c.critics, self.values, **sizes))
        self.target_critics = self._add_target("target_critics", self.critics)
        self._add("value_head", self.values)  # for the width of its grid
        self._critic_weights = list(self.critics.mlps.parameters())
        self._add_optimizer("critic", self.critics, c.lr, c.schedule, c.max_grad_norm)
        self._actor_rate: tuple[float, str] = (
            c.lr if c.actor_lr is None else c.actor_lr,
            c.schedule if c.actor_schedule == "same" else c.actor_schedule,
        )
        self._add_optimizer("actor", self.actor, *self._actor_rate, c.actor_max_grad_norm)

    def _learn(self, sample: Sample) -> dict[str, Any]:
        if fused := self._learn_fused(sample):
            return fused
        c, head, target = self.config, self.actor.head, self.targets(sample)
        with torch.enable_grad():
            features = self.critics.encode(sample["observations"])
            if head.layout.reals:
                outputs = self.critics(features, head._unit_actions(sample["actions"]))
            else:
                index = chosen(head, sample["actions"]).view(1, -1, 1, 1, 1)
                index = index.expand(c.critics, -1, 1, *self.values.shape)
                outputs = self.critics(features).gather(2, index).squeeze(2)
            penalty, own = self._penalty(sample, features, outputs)
            metrics = self._fit(outputs, target, sample, penalty) | own
            if self._actor_is_due():
                if features.requires_grad:  # The encoder has just moved.
                    features = self.critics.encode(sample["observations"]).detach()
                with self._critics_frozen():
                    loss, own = self._actor_loss(sample, features)
                norm = self._descend("actor", loss)
                metrics |= {"actor_loss": loss.detach(), "actor_grad_norm": norm, **own}
        return metrics

    def _learn_fused(self, sample: Sample) -> dict[str, Any] | None:
        """The whole update on a fast path, or None if there is none for this sample."""
        return None

    @abc.abstractmethod
    def _actor_loss(self, sample: Sample, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The loss and further metrics. `features` are the critics' own of the observations."""

    def _penalty(
        self, sample: Sample, features: Tensor, outputs: Tensor
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """A further term of the critics' loss, and metrics. `outputs` are of the actions taken."""
        return None, {}

    def _actor_is_due(self) -> bool:
        c = self.config
        return self._updates % c.policy_delay == 0 and self._updates > c.critic_warmup

    def _judges(self) -> list[int] | None:
        """The target critics that this update asks, or None for all."""
        c = self.config
        if c.target_critics is None or c.target_critics >= c.critics:
            return None
        # Drawn on the host from the count of updates, so that a GPU need not be waited for.
        draw = torch.Generator().manual_seed(derive_seed(self._seed, "critics", self._updates))
        return torch.randperm(c.critics, generator=draw)[: c.target_critics].tolist()

    def _lowest_target(self, observations: Nested, actions: Tensor | None) -> Tensor:
        """The outputs of whichever target critic expects least, for each row and head."""
        features = self.target_critics.encode(observations)
        outputs = self.target_critics(features, actions, self._judges())
        if self.values.kind == "scalar":
            return outputs.amin(0)
        return outputs.take_along_dim(self.values.means(outputs).argmin(0)[None, ..., None], 0)[0]

    def _value(self, outputs: Tensor) -> Tensor:
        return self.values.combine(self.values.means(outputs))

    @contextmanager
    def _critics_frozen(self) -> Iterator[None]:
        """The actor needs only their gradient by the action, which is half of a backward pass."""
        trained = [p for p in self._critic_weights if p.requires_grad]
        try:
            for parameter in trained:
                parameter.requires_grad = False
            yield
        finally:
            for parameter in trained:
                parameter.requires_grad = True


def real_head(name: str, space: Space[Any], *, stochastic: bool) -> nn.ActionHead:
    layout = nn.ActionHead(space).layout
    if layout.discrete or not all(map(is_bounded, layout.low or (), layout.high or ())):
        wanted = "real actions with finite bounds" + (", or one Discrete action" * stochastic)
        raise UserError(f"{name} needs {wanted}, but the space is {space}. PPO takes any")
    head = nn.ActionHead(space, state_dependent_std=stochastic, log_std_init=-20.0, squash=True)
    return head.requires_grad_(False)
