"""The `act` of VDN and QMIX: each agent's best action, or by chance any that is allowed."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine.algorithms.cooperative_config import MixingConfig
from rl_engine.envs import Step
from rl_engine.nested import Nested
from rl_engine.nn.agent_values import AgentValues
from rl_engine.nn.devices import act_on
from rl_engine.runs.seeds import restore_generator


class TeamExplorer:
    """With "actions", it gives their "choices" `[B, A]` and the "states" that they were made in."""

    def __init__(
        self,
        actor: AgentValues,
        config: MixingConfig,
        horizon: int | None,
        generator: torch.Generator,
    ) -> None:
        self.steps = 0
        """The steps so far, over all envs. The schedules follow it."""
        self._actor, self._config, self._generator = actor, config, generator
        self._span = math.inf if horizon is None else config.exploration_fraction * horizon
        self._state: Tensor | None = None

    @torch.no_grad()
    def __call__(self, step: Step) -> dict[str, Nested]:
        return act_on(self._generator.device, self._decide, step)

    def _decide(self, step: Any) -> dict[str, Nested]:
        actor, starts = self._actor, step.starts
        state = actor.blank_state(len(starts)) if self._state is None else self._state
        state = state.masked_fill(starts[..., None], 0.0)
        values, memories = actor.step(step.observations, step.action_masks, state)

        chance = 1.0 if self.steps < self._config.learning_starts else self._epsilon()
        shape = *starts.shape, actor.choices + 1
        draws = torch.rand(shape, generator=self._generator, device=starts.device)
        keeps = (draws[..., :1] >= chance) | (values == -math.inf)
        choices = values.where(keeps, draws[..., 1:]).argmax(2)

        self._state = actor.state_after(memories, choices, step.acting)
        self.steps += len(starts)
        return {"actions": actor.actions(choices), "choices": choices, "states": state}

    def metrics(self) -> dict[str, float]:
        return {"epsilon": self._epsilon()}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "generator": self._generator.get_state(), "state": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, saved = state["steps"], state["state"]
        self._state = None if saved is None else saved.to(self._generator.device)
        restore_generator(self._generator, state["generator"])

    def _epsilon(self) -> float:
        first, final = self._config.epsilon, self._config.final_epsilon
        if final is None:
            return first
        return (
            first + (final - first) * self.steps / self._span if self.steps < self._span else final
        )
