"""Copies of a Gymnasium env as one batch, in this process or in workers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine._nested import Nested, apply
from rl_engine.envs import _layout, _masks, _seeds, _wrappers
from rl_engine.envs._block import Block, Env, build_copies, close_all, signature
from rl_engine.envs._buffers import Buffers
from rl_engine.envs._faults import ActionCheck, Inspector
from rl_engine.envs._source import Source
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.protocol import Step
from rl_engine.errors import UserError


class GymnasiumEnvs:
    """Takes over `first`, a copy already made. An ended episode is reset within the same step."""

    native = False
    device = torch.device("cpu")

    def __init__(self, source: Source, config: EnvConfig, first: Env, workers: int) -> None:
        self.name, self.num_envs = source.name, config.num_envs
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.metadata = first.metadata
        self._renders = first.render_mode is not None and not workers
        self._normalizes_rewards = bool(_wrappers.reward_normalizers(first))
        layout = self.observation_space, self.action_space, self.num_envs
        self._block: Any
        if workers:
            from rl_engine.envs._workers import Workers

            close_all([first])
            self._block = Workers(source, config, partial(Buffers, *layout), signature(first))
            self._buffers: Buffers = self._block.buffers
        else:
            self._buffers = Buffers(*layout, lambda size: np.zeros(size, np.uint8))
            envs = build_copies(source, config, self.num_envs, [first])
            self._block = Block(self.name, envs, 0, self._buffers.arrays, config)
        self._tensors = apply(torch.from_numpy, self._buffers.arrays)
        self._check_actions = ActionCheck(self.name, self.action_space, self.num_envs)
        self._inspector = Inspector(self.observation_space, self.action_space, self.device)
        self._scored_rows = self._buffers.arrays["scored"]
        self._stepped: Step | None = None
        self._seed: int | None = None
        self._steps, self._closed = 0, False

    def reset(self, seed: int | None = None) -> Step:
        if self._closed:
            raise UserError(f"env {self.name} is closed")
        if (seed := _seeds.checked(seed)) is not None:
            self._seed, self._steps = seed, 0
        masked = self._block.reset(seed)
        fields = {key: x for key, x in self._tensors.items() if key in Step._fields}
        for name in ("action_masks", "next_action_masks"):
            fields[name] = _masks.only(fields[name], masked, "actions")
        self._scored = Step(**fields)
        self._stepped = self._scored._replace(episode_ends=None, episode_returns=None)
        self._only_floats = self._inspector.only_floats_matter(self._stepped)
        return self._begun(self._stepped)

    def restart(self, rows: Tensor) -> Step:
        step = self._ready()
        step.starts.copy_(rows.clone())
        self._block.restart()
        return self._begun(step)

    def step(self, actions: Nested) -> Step:
        step = self._stepped or self._ready()
        actions = self._check_actions(actions)
        self._block.step(
            actions.numpy() if type(actions) is Tensor else apply(Tensor.numpy, actions)
        )
        self._steps += 1
        finite = _layout.all_finite(self._buffers.floats)
        if not (finite and self._only_floats):
            self._inspector.check(self.name, step, actions, floats=not finite)
        return self._scored if 1 in self._scored_rows.tobytes() else step

    def state_dict(self) -> dict[str, Any]:
        state = _seeds.to_resume(self._seed, self._steps)
        if self._normalizes_rewards:
            state["reward_moments"] = self._block.saved_moments()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        if "reward_moments" in state:
            self._block.load_moments(state["reward_moments"])
        return self.reset(_seeds.resumed(state, self.name))

    def render(self) -> Any:
        """The first copy's frame."""
        if not self._renders:
            raise UserError(f"env {self.name} was not made with a render_mode that it supports")
        self._ready()
        return self._block.render()

    def close(self) -> None:
        self._stepped, self._closed = None, True
        self._block.close()

    def _ready(self) -> Step:
        if self._stepped is None:
            raise UserError(f"env {self.name} {'is closed' if self._closed else 'needs a reset()'}")
        return self._stepped

    def _begun(self, step: Step) -> Step:
        step = idle(step.observations, step.starts, step.action_masks)
        self._inspector.check(self.name, step)
        return step


def idle(observations: Nested, starts: Tensor, action_masks: Nested | None) -> Step:
    """The report of a reset, a restart or a load, in which no transition happened."""
    never = torch.zeros_like(starts)
    rewards = torch.zeros_like(starts, dtype=torch.float32)
    return Step(observations, starts, rewards, never, never, observations, action_masks, never)
