"""Copies of a Gymnasium or PettingZoo env as one `Env`, in this process or in workers."""

import abc
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.backends import selection
from rl_engine.envs import masking, seeding, space_layout, wrappers
from rl_engine.envs.agents.adapters import spaces_of, unused_state
from rl_engine.envs.agents.batch import AgentEnvBatch, buffer_plan
from rl_engine.envs.agents.spread import Spread
from rl_engine.envs.agents.tictactoe import TicTacToe
from rl_engine.envs.batch import BufferPlan, EnvBatch, EnvCopies, close_all
from rl_engine.envs.config import AgentEnvConfig, EnvConfig
from rl_engine.envs.protocol import Step, reset_step
from rl_engine.envs.source import EnvSource
from rl_engine.envs.space_layout import bounds
from rl_engine.envs.validation import ActionChecker, StepChecker
from rl_engine.envs.workers import EnvWorkers
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, is_branch, leaves

_log = logging.getLogger(__name__)

_NATIVE_AGENT_ENVS: tuple[Any, ...] = (Spread, TicTacToe)


class BufferedEnvs(abc.ABC):
    """An `Env` whose `Step`s are views of the buffers that a batch of copies writes to.

    It takes over `first`, a copy that is already made. With `renders` it uses no workers.
    `native` is a class that steps all rows at once, in place of the copies.
    """

    device = torch.device("cpu")
    _kind: ClassVar[type[EnvCopies]]
    _restart_flags: ClassVar[str]
    """The buffer that tells the batch which rows to restart."""

    def __init__(
        self,
        source: EnvSource,
        config: EnvConfig,
        first: Any,
        plan: BufferPlan,
        *,
        renders: bool,
        native: Any = None,
    ) -> None:
        self.name, self.num_envs, self.native = source.name, config.num_envs, native is not None
        self.metadata = getattr(first, "metadata", {})
        in_workers = config.workers and not (renders or self.native)
        self._renders = not in_workers and getattr(first, "render_mode", None) is not None
        self._batch: Any
        if in_workers:
            close_all([first])
            self._batch = EnvWorkers(source, config, plan)
            self._buffers = self._batch.buffers
        else:
            self._buffers = plan.make(self.num_envs, lambda size: np.zeros(size, np.uint8))
            if self.native:
                self._batch = native(first, self._buffers.arrays, config)
                close_all([first])
            else:
                envs = self._kind.build(source, config, self.num_envs, [first])
                self._batch = self._kind(self.name, envs, 0, self._buffers.arrays, config)
        self._tensors = apply(torch.from_numpy, self._buffers.arrays)
        self._stepped: Step | None = None
        self._seed: int | None = None
        self._steps, self._closed = 0, False

    def reset(self, seed: int | None = None) -> Step:
        if self._closed:
            raise UserError(f"env {self.name} is closed")
        if (seed := seeding.checked(seed)) is not None:
            self._seed, self._steps = seed, 0
        masked = self._batch.reset(seed)
        fields = {key: x for key, x in self._tensors.items() if key in Step._fields}
        for name in ("action_masks", "next_action_masks"):
            fields[name] = masking.select(fields[name], masked, "actions")
        self._stepped = self._prepare(Step(**fields))
        return self._after_reset(self._stepped)

    def restart(self, rows: Tensor) -> Step:
        step = self._require_reset()
        self._tensors[self._restart_flags].copy_(rows.clone())
        self._batch.restart()
        return self._after_reset(step)

    def render(self) -> Any:
        """Return the first copy's frame."""
        if not self._renders:
            raise UserError(f"env {self.name} was not made with a render_mode that it supports")
        self._require_reset()
        return self._batch.render()

    def close(self) -> None:
        self._stepped, self._closed = None, True
        self._batch.close()

    def _require_reset(self) -> Step:
        if self._stepped is None:
            raise UserError(f"env {self.name} {'is closed' if self._closed else 'needs a reset()'}")
        return self._stepped

    def _prepare(self, views: Step) -> Step:
        """Return the `Step` that steps will give, from the views of all the buffers."""
        return views

    @abc.abstractmethod
    def _after_reset(self, step: Step) -> Step:
        """Check what a reset wrote, and return it as a `Step` with no transition."""


class GymnasiumEnvs(BufferedEnvs):
    """Copies of a Gymnasium env. An episode that ends is reset within the same step."""

    _kind = EnvBatch
    _restart_flags = "starts"

    def __init__(self, source: EnvSource, config: EnvConfig, first: Any, *, renders: bool) -> None:
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self._normalizes_rewards = bool(wrappers.reward_normalizers(first))
        plan = EnvBatch.plan(source.name, first, config)
        super().__init__(source, config, first, plan, renders=renders)
        self._check_actions = ActionChecker(self.name, self.action_space, self.num_envs)
        self._checker = StepChecker(self.observation_space, self.action_space, self.device)
        self._scored_rows = self._buffers.arrays["scored"]

    def step(self, actions: Nested) -> Step:
        step = self._stepped or self._require_reset()
        actions = self._check_actions(actions)
        self._batch.step(
            actions.numpy() if type(actions) is Tensor else apply(Tensor.numpy, actions)
        )
        self._steps += 1
        finite = space_layout.all_finite(self._buffers.floats)
        if not (finite and self._only_floats):
            self._checker.check(self.name, step, actions, floats=not finite)
        return self._scored if 1 in self._scored_rows.tobytes() else step

    def state_dict(self) -> dict[str, Any]:
        state = seeding.to_resume(self._seed, self._steps)
        if self._normalizes_rewards:
            state["reward_moments"] = self._batch.saved_moments()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        if "reward_moments" in state:
            self._batch.load_moments(state["reward_moments"])
        return self.reset(seeding.resumed(state, self.name))

    def _prepare(self, views: Step) -> Step:
        self._scored = views
        self._only_floats = self._checker.only_floats_matter(views)
        return views._replace(episode_ends=None, episode_returns=None)

    def _after_reset(self, step: Step) -> Step:
        step = reset_step(step.observations, step.starts, step.action_masks)
        self._checker.check(self.name, step)
        return step


class AgentEnvs(BufferedEnvs):
    """Copies of a PettingZoo env, or its native env. A row resets once its last agent has left."""

    _kind = AgentEnvBatch
    _restart_flags = "ended"

    def __init__(self, source: EnvSource, given: EnvConfig, first: Any, *, renders: bool) -> None:
        try:
            config = AgentEnvConfig(**dataclasses.asdict(given))
            spaces, own_state = spaces_of(source.name, first, config)
            if not own_state and (state := unused_state(first, config)) is not None:
                _log.warning(
                    "the state() of env %s is a %s, and not one array of numbers. So the global "
                    "state is the agents' observations joined",
                    source.name,
                    type(state).__name__,
                )
        except BaseException:
            close_all([first])
            raise
        self.spaces, self.state_space = spaces, spaces.state_space
        self.teams, self.agents, self.turn_based = spaces.teams, spaces.agents, spaces.turn_based
        self.observation_space, self.action_space = spaces.observation_space, spaces.action_space
        native = None
        if config.native_env and not renders and selection.forced() != "torch":
            fitting = (x for x in _NATIVE_AGENT_ENVS if x.replaces(source, config, spaces))
            native = next(fitting, None)
        super().__init__(source, config, first, buffer_plan(spaces), renders=renders, native=native)
        self._renders &= renders
        if self._renders:
            self._batch.renders = True
        leaf_spaces = space_layout.leaf_spaces(self.observation_space, "")
        self._has_choices = any(not isinstance(leaf, Box) for _, leaf in leaf_spaces)

    @property
    def final_frame(self) -> Any:
        """The first copy's frame at the end of its latest episode, if it drew one."""
        return self._batch.final_frame if self._renders else None

    def step(self, actions: Nested) -> Step:
        step, own = self._stepped or self._require_reset(), self._buffers.arrays["actions"]
        for team, arrays in own.items():
            try:
                apply(_copy_actions, arrays, actions[team])
            except (LookupError, TypeError, AttributeError):
                wanted = apply(lambda x: f"{x.dtype} {list(x.shape)}", arrays)
                raise UserError(
                    f"env {self.name} takes the actions of {', '.join(self.teams[team])} as "
                    f"{{{team!r}: {wanted}}}, got {_describe_actions(actions)}"
                ) from None
        self._batch.step(own)
        self._steps += 1
        if self._has_choices or not space_layout.all_finite(self._buffers.floats):
            self._check_values(("next_", ""))
        return step

    def state_dict(self) -> dict[str, Any]:
        state = seeding.to_resume(self._seed, self._steps)
        if not self.native or self._stepped is None:
            return state
        # Checkpoints keep the native env's state under the key "twin".
        return state | {"twin": self._batch.state_dict(), "count": [self._seed, self._steps]}

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        step = self.reset(seeding.resumed(state, self.name))
        if self.native and "twin" in state:
            self._batch.load_state_dict(state["twin"])
            self._seed, self._steps = state["count"]
        return step

    def _after_reset(self, step: Step) -> Step:
        self._buffers.arrays["rewards"][:] = 0
        self._check_values(("",))
        never = torch.zeros_like(step.starts)
        return step._replace(
            terminated=never,
            truncated=never,
            valid=never,
            next_observations=step.observations,
            next_action_masks=None,
            next_global_states=step.global_states,
            ended=torch.zeros(self.num_envs, dtype=torch.bool),
        )

    def _check_values(self, prefixes: tuple[str, ...]) -> None:
        """Raise `UserError` for a value outside its space, in the arrays with these prefixes."""
        arrays = self._buffers.arrays
        self._require(np.isfinite(arrays["rewards"]), self.agents, "a reward that is not finite")
        for when in prefixes:
            # The 0 of an agent that is absent may lie outside its space.
            present = arrays["valid"] & ~arrays["terminated"] if when else arrays["present"]
            for team, agents in self.teams.items():
                parts = space_layout.leaf_spaces(self.observation_space[team], "observations")
                values = leaves(arrays[f"{when}observations"][team])
                for (path, leaf), x in zip(parts, values, strict=True):
                    if isinstance(leaf, Box):
                        self._require(np.isfinite(x), agents, f"{path} that are NaN or infinite")
                        continue
                    low, high = bounds(leaf)
                    inside = ((x >= low) & (x <= high)).reshape(*x.shape[:2], -1).all(2)
                    inside |= ~present[:, self.spaces.columns[team]]
                    if not inside.all():
                        self._require(inside, agents, f"{path} outside {leaf}")
            if not np.isfinite(arrays.get(f"{when}global_states", 0)).all():
                raise UserError(f"env {self.name} gave a state that is NaN or infinite")

    def _require(self, holds: np.ndarray, agents: tuple[str, ...], what: str) -> None:
        if not holds.all():
            row, index = np.argwhere(~holds)[0][:2]
            raise UserError(f"env {self.name} (copy {row}) gave agent {agents[index]!r} {what}")


def _copy_actions(array: np.ndarray, actions: Tensor) -> None:
    if actions.shape != array.shape:  # NumPy would broadcast them
        raise TypeError
    np.copyto(array, actions.numpy(force=True))


def _describe_actions(x: Any) -> Any:
    if is_branch(x):
        return {key: _describe_actions(part) for key, part in x.items()}
    return f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
