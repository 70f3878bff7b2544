"""Copies of a Gymnasium env as one batch, in this process or in workers."""

import dataclasses
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import masking, seeding, space_layout, wrappers
from rl_engine.envs.agents import spread, tictactoe
from rl_engine.envs.agents.adapters import spaces_of, unused_state
from rl_engine.envs.agents.batch import AgentEnvBatch, agent_buffers, agent_signature, build_games
from rl_engine.envs.batch import Env, EnvBatch, build_copies, close_all, signature
from rl_engine.envs.buffers import Buffers
from rl_engine.envs.config import AgentEnvConfig, EnvConfig
from rl_engine.envs.protocol import Step, reset_step
from rl_engine.envs.source import Source
from rl_engine.envs.space_layout import bounds
from rl_engine.envs.validation import ActionChecker, StepChecker
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, is_branch, leaves


class GymnasiumEnvs:
    """Takes over `first`, a copy already made. An ended episode is reset within the same step."""

    native = False
    device = torch.device("cpu")

    def __init__(self, source: Source, config: EnvConfig, first: Env, workers: int) -> None:
        self.name, self.num_envs = source.name, config.num_envs
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.metadata = first.metadata
        self._renders = first.render_mode is not None and not workers
        self._normalizes_rewards = bool(wrappers.reward_normalizers(first))
        layout = self.observation_space, self.action_space, self.num_envs
        self._block: Any
        if workers:
            from rl_engine.envs.workers import EnvWorkers

            close_all([first])
            self._block = EnvWorkers(source, config, partial(Buffers, *layout), signature(first))
            self._buffers: Buffers = self._block.buffers
        else:
            self._buffers = Buffers(*layout, lambda size: np.zeros(size, np.uint8))
            envs = build_copies(source, config, self.num_envs, [first])
            self._block = EnvBatch(self.name, envs, 0, self._buffers.arrays, config)
        self._tensors = apply(torch.from_numpy, self._buffers.arrays)
        self._check_actions = ActionChecker(self.name, self.action_space, self.num_envs)
        self._inspector = StepChecker(self.observation_space, self.action_space, self.device)
        self._scored_rows = self._buffers.arrays["scored"]
        self._stepped: Step | None = None
        self._seed: int | None = None
        self._steps, self._closed = 0, False

    def reset(self, seed: int | None = None) -> Step:
        if self._closed:
            raise UserError(f"env {self.name} is closed")
        if (seed := seeding.checked(seed)) is not None:
            self._seed, self._steps = seed, 0
        masked = self._block.reset(seed)
        fields = {key: x for key, x in self._tensors.items() if key in Step._fields}
        for name in ("action_masks", "next_action_masks"):
            fields[name] = masking.only(fields[name], masked, "actions")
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
        finite = space_layout.all_finite(self._buffers.floats)
        if not (finite and self._only_floats):
            self._inspector.check(self.name, step, actions, floats=not finite)
        return self._scored if 1 in self._scored_rows.tobytes() else step

    def state_dict(self) -> dict[str, Any]:
        state = seeding.to_resume(self._seed, self._steps)
        if self._normalizes_rewards:
            state["reward_moments"] = self._block.saved_moments()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        if "reward_moments" in state:
            self._block.load_moments(state["reward_moments"])
        return self.reset(seeding.resumed(state, self.name))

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
        step = reset_step(step.observations, step.starts, step.action_masks)
        self._inspector.check(self.name, step)
        return step


_log = logging.getLogger(__name__)

_TWINS: list[tuple[Any, Any]] = [(spread, spread.Spread), (tictactoe, tictactoe.TicTacToe)]


class AgentEnvs:
    """Takes over `first`, a copy already made. A row is reset once its last agent has left."""

    device = torch.device("cpu")

    def __init__(self, source: Source, given: EnvConfig, first: Any, *, renders: bool) -> None:
        self.name, self.num_envs = source.name, given.num_envs
        try:
            config = AgentEnvConfig(**dataclasses.asdict(given))
            spaces, own_state = spaces_of(self.name, first, config)
            if not own_state and (state := unused_state(first, config)) is not None:
                _log.warning(
                    "the state() of env %s is a %s, and not one array of numbers. So the global "
                    "state is the agents' observations joined",
                    self.name,
                    type(state).__name__,
                )
        except BaseException:
            close_all([first])
            raise
        self.spaces = spaces
        self.teams, self.agents, self.turn_based = spaces.teams, spaces.agents, spaces.turn_based
        self.observation_space, self.action_space = spaces.observation_space, spaces.action_space
        self.state_space, self.metadata = spaces.state_space, getattr(first, "metadata", {})
        twins = [kind for home, kind in _TWINS if home.stands_in(source, config, spaces)]
        self.native = not renders and bool(twins)
        self._renders = renders and getattr(first, "render_mode", None) is not None
        buffers = partial(agent_buffers, spaces, self.num_envs)
        self._block: Any
        if config.workers and not (renders or self.native):
            from rl_engine.envs.workers import EnvWorkers

            close_all([first])
            self._block = EnvWorkers(source, config, buffers, agent_signature(spaces))
            self._buffers = self._block.buffers
        else:
            self._buffers = buffers(lambda size: np.zeros(size, np.uint8))
            if self.native:
                self._block = twins[0](first, self._buffers.arrays, config)
                close_all([first])
            else:
                envs = build_games(source, config, self.num_envs, [first])
                self._block = AgentEnvBatch(self.name, envs, 0, self._buffers.arrays, config)
                self._block.renders = self._renders
        self._tensors = apply(torch.from_numpy, self._buffers.arrays)
        self._bounded = any(
            not isinstance(leaf, Box)
            for _, leaf in space_layout.leaf_spaces(self.observation_space, "")
        )
        self._stepped: Step | None = None
        self._seed: int | None = None
        self._steps, self._closed = 0, False

    def reset(self, seed: int | None = None) -> Step:
        if self._closed:
            raise UserError(f"env {self.name} is closed")
        if (seed := seeding.checked(seed)) is not None:
            self._seed, self._steps = seed, 0
        masked = self._block.reset(seed)
        fields = {key: x for key, x in self._tensors.items() if key in Step._fields}
        for name in ("action_masks", "next_action_masks"):
            fields[name] = masking.only(fields[name], masked, "actions")
        self._stepped = Step(**fields)
        return self._begun(self._stepped)

    def restart(self, rows: Tensor) -> Step:
        step = self._ready()
        self._tensors["ended"].copy_(rows.clone())
        self._block.restart()
        return self._begun(step)

    def step(self, actions: Nested) -> Step:
        step, own = self._stepped or self._ready(), self._buffers.arrays["actions"]
        for team, arrays in own.items():
            try:
                apply(_put, arrays, actions[team])
            except (LookupError, TypeError, AttributeError):
                wanted = apply(lambda x: f"{x.dtype} {list(x.shape)}", arrays)
                raise UserError(
                    f"env {self.name} takes the actions of {', '.join(self.teams[team])} as "
                    f"{{{team!r}: {wanted}}}, got {_shapes(actions)}"
                ) from None
        self._block.step(own)
        self._steps += 1
        if self._bounded or not space_layout.all_finite(self._buffers.floats):
            self._inspect(("next_", ""))
        return step

    def state_dict(self) -> dict[str, Any]:
        state = seeding.to_resume(self._seed, self._steps)
        if not self.native or self._stepped is None:
            return state
        return state | {"twin": self._block.state_dict(), "count": [self._seed, self._steps]}

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        step = self.reset(seeding.resumed(state, self.name))
        if self.native and "twin" in state:
            self._block.load_state_dict(state["twin"])
            self._seed, self._steps = state["count"]
        return step

    def render(self) -> Any:
        """The first copy's frame."""
        if not self._renders:
            raise UserError(f"env {self.name} was not made with a render_mode that it supports")
        self._ready()
        return self._block.render()

    @property
    def final_frame(self) -> Any:
        """The first copy's frame as its latest episode ended, if it drew one."""
        return self._block.final_frame if self._renders else None

    def close(self) -> None:
        self._stepped, self._closed = None, True
        self._block.close()

    def _ready(self) -> Step:
        if self._stepped is None:
            raise UserError(f"env {self.name} {'is closed' if self._closed else 'needs a reset()'}")
        return self._stepped

    def _begun(self, step: Step) -> Step:
        self._buffers.arrays["rewards"][:] = 0
        self._inspect(("",))
        never = torch.zeros_like(step.starts)
        return step._replace(
            **dict.fromkeys(("terminated", "truncated", "valid"), never),
            next_observations=step.observations,
            next_action_masks=None,
            next_global_states=step.global_states,
            ended=torch.zeros(self.num_envs, dtype=torch.bool),
        )

    def _inspect(self, moments: tuple[str, ...]) -> None:
        arrays = self._buffers.arrays
        self._require(np.isfinite(arrays["rewards"]), self.agents, "a reward that is not finite")
        for when in moments:
            # The 0 of an agent that is not there may lie outside its space.
            there = arrays["valid"] & ~arrays["terminated"] if when else arrays["present"]
            for team, agents in self.teams.items():
                parts = space_layout.leaf_spaces(self.observation_space[team], "observations")
                values = leaves(arrays[f"{when}observations"][team])
                for (path, leaf), x in zip(parts, values, strict=True):
                    if isinstance(leaf, Box):
                        self._require(np.isfinite(x), agents, f"{path} that are NaN or infinite")
                        continue
                    low, high = bounds(leaf)
                    inside = ((x >= low) & (x <= high)).reshape(*x.shape[:2], -1).all(2)
                    inside |= ~there[:, self.spaces.columns[team]]
                    if not inside.all():
                        self._require(inside, agents, f"{path} outside {leaf}")
            if not np.isfinite(arrays.get(f"{when}global_states", 0)).all():
                raise UserError(f"env {self.name} gave a state that is NaN or infinite")

    def _require(self, holds: np.ndarray, agents: tuple[str, ...], what: str) -> None:
        if not holds.all():
            row, index = np.argwhere(~holds)[0][:2]
            raise UserError(f"env {self.name} (copy {row}) gave agent {agents[index]!r} {what}")


def _put(array: np.ndarray, actions: Tensor) -> None:
    if actions.shape != array.shape:  # NumPy would broadcast them
        raise TypeError
    np.copyto(array, actions.numpy(force=True))


def _shapes(x: Any) -> Any:
    if is_branch(x):
        return {key: _shapes(part) for key, part in x.items()}
    return f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
