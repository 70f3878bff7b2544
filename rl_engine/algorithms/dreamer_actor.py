"""Dreamer's actor, which acts through its world model, and the sampler that collects with it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl_engine.algorithms.stored import Stored
from rl_engine.nested import Nested
from rl_engine.nn import world
from rl_engine.nn.devices import act_on
from rl_engine.nn.sampler import StepLike


class DreamerActor(torch.nn.Module):
    """A world `model`, and a `policy` over its states.

    Its memory `[N, S]` is the model's state, followed by the last action as the model takes it.
    """

    def __init__(self, model: world.WorldModel, policy: world.LatentPolicy) -> None:
        super().__init__()
        self.policy, self.model = policy, model
        self._sizes = [model.rssm.state_size, policy.action_size]
        self.float().eval()  # Envs give float32, whatever torch's default dtype is.

    @property
    def head(self) -> Any:
        return self.policy.head

    def initial_state(self, rows: int) -> Tensor:
        return self.model.two_hot.bins.new_zeros(rows, sum(self._sizes))

    def decide(
        self,
        observations: Nested,
        masks: Nested | None,
        state: Tensor,
        *,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[Nested, Tensor]:
        """Return actions for an env, and the next state."""
        model, policy = self.model, self.policy
        how: dict[str, Any] = {"deterministic": deterministic, "generator": generator}
        state, last = state.split(self._sizes, 1)
        state = model.rssm.step(state, last, model.encoder(observations), **how)
        actions = policy.head.actions(policy.sample(state, policy.head.allowed(masks), **how))
        return actions, torch.cat([state, policy.encode(actions)], 1)


class DreamerSampler(Stored):
    """Draws {"actions": ...} for an env's `Step`, and remembers each env's episode."""

    _stored: ClassVar[Mapping[str, str]] = {
        "steps": "steps",
        "state": "_state",
        "generator": "_generator",
    }

    def __init__(self, actor: DreamerActor, generator: torch.Generator) -> None:
        self.steps = 0
        """The actions so far, over all envs. The schedules follow it."""
        self._actor, self._generator, self._state = actor, generator, actor.initial_state(0)
        self.device = self._state.device

    @torch.no_grad()
    def __call__(self, step: StepLike) -> dict[str, Nested]:
        return act_on(self.device, self._decide, step)

    def _decide(self, step: StepLike) -> dict[str, Nested]:
        rows = len(step.starts)
        state = self._state if len(self._state) == rows else self._actor.initial_state(rows)
        actions, self._state = self._actor.decide(
            step.observations,
            step.action_masks,
            state.masked_fill(step.starts[:, None], 0.0),
            deterministic=False,
            generator=self._generator,
        )
        self.steps += rows
        return {"actions": actions}
