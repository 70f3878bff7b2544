"""Adapts a Gymnasium vector env, in any autoreset mode, of arrays or tensors on any device."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from rl_engine.envs import masking, seeding, space_layout, spaces, wrappers
from rl_engine.envs.protocol import Step, reset_step
from rl_engine.envs.space_layout import EnvError
from rl_engine.envs.transforms.transform import where_rows
from rl_engine.envs.vector_returns import VectorScores
from rl_engine.nested import Nested, apply, leaves

_FINAL_KEYS = ("final_obs", "final_observation")


class VectorEnvs:
    """A Gymnasium vector env as an `Env`. It resets `env` once, to see what that gives.

    It raises `EnvError`, to which the `CheckedEnv` around it adds the env's name.
    """

    def __init__(self, name: str, env: VectorEnv[Any, Any, Any], action_masks: bool) -> None:
        self.name, self.num_envs, self.metadata, self._env = name, env.num_envs, env.metadata, env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        # The attribute goes first: in older Gymnasium, vector envs could share one metadata dict.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._of_copies = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        named = hasattr(env.unwrapped, "autoreset_mode") or "autoreset_mode" in env.metadata
        self._mode_assumed = not named
        if isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_with_dtype_check(copy) for copy in env.unwrapped.envs]
        if self._of_copies or self._mode is AutoresetMode.DISABLED:
            self.restart = self._restart  # the others would ignore the mask, and reset every row

        observations, info = env.reset()
        first = leaves(space_layout.per_part(self.observation_space, observations, "observations"))[
            0
        ]
        self._takes_tensors = isinstance(first, Tensor)
        self.device = first.device if self._takes_tensors else torch.device("cpu")
        self._never = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._conversions: spaces.Findings = []
        self._scores = VectorScores(env, self.device)
        self._copies_normalize = wrappers.copies_have(env.unwrapped, "return_rms")
        self._mask_source = self._find_masks(observations, info) if action_masks else None
        self._resetting = self._never  # the rows whose next step is spent on a reset
        self._observations: Nested = None
        self._masks: Nested = None
        self._raw_masks: Nested = None  # as `_masks`, but not opened on final observations
        self._seed: int | None = None
        self._steps = 0

    def reset(self, seed: int | None = None) -> Step:
        if (seed := seeding.checked(seed)) is not None:
            self._seed, self._steps = seed, 0
        self._resetting, self._masks = self._never, None
        self._scores.new_games(~self._never)
        self._read(*self._env.reset(seed=seed))
        self._scores.began(~self._never)
        return reset_step(self._observations, ~self._never, self._masks)

    def step(self, actions: Nested) -> Step:
        if self._takes_tensors:
            actions = space_layout.as_given(self.action_space, actions, lambda _, x: x)
        else:
            actions = spaces.to_numpy(self.action_space, actions)
        raw, rewards, terminated, truncated, info = self._env.step(actions)
        self._steps += 1
        rewards = self._column(rewards, torch.float32, "rewards")
        terminated = self._column(terminated, torch.bool, "terminated")
        truncated = self._column(truncated, torch.bool, "truncated")
        starts, valid = terminated | truncated, None
        if self._mode is AutoresetMode.NEXT_STEP:
            if self._mode_assumed and any(key in info for key in _FINAL_KEYS):
                raise EnvError(
                    "a final observation in its info, as an env does that resets within the step. "
                    'Set its metadata["autoreset_mode"], such as to AutoresetMode.SAME_STEP'
                )
            valid, starts = ~self._resetting, self._resetting
            rewards, terminated, truncated = (
                rewards.where(valid, 0),
                terminated & valid,
                truncated & valid,
            )
            self._resetting = terminated | truncated
            self._read(raw, info)
            following, reached = self._observations, self._raw_masks
        elif self._mode is AutoresetMode.SAME_STEP:
            self._read(raw, info)
            following = self._final_observations(info, starts)
            reached = self._final_masks(following, info, starts)
        else:
            self._resetting = starts
            self._read(raw, info)
            following = apply(torch.clone, self._observations)  # the reset may overwrite them
            reached = None if self._raw_masks is None else apply(torch.clone, self._raw_masks)
            self._reset_rows(starts)
        if reached is not None:
            reached = masking.allow_all_in(self.action_space, reached, terminated)
        results = rewards, terminated, truncated, following, self._masks, valid
        step = Step(self._observations, starts, *results, next_action_masks=reached)
        return self._scores.scored(step, info)

    def _restart(self, rows: Tensor) -> Step:
        """Restart `rows`, and report the returns of their games if the steps could not."""
        returns = self._scores.new_games(rows)
        self._reset_rows(rows)
        self._scores.began(rows)
        step = reset_step(self._observations, rows, self._masks)
        if returns is None:
            return step
        return step._replace(episode_ends=self._never, episode_returns=returns)

    def _reset_rows(self, rows: Tensor) -> None:
        # Gymnasium's own classes refuse an empty mask. For others on a device, asking would stall.
        if not (self._of_copies or rows.is_cpu) or rows.any():
            mask = rows.clone() if self._takes_tensors else rows.numpy().copy()
            others, self._resetting = self._masks, self._resetting & ~rows
            self._read(*self._env.reset(options={"reset_mask": mask}), absent=~rows)
            if others is not None:  # a partial reset's info says nothing of the other rows
                self._masks = where_rows(rows, self._masks, others)

    def state_dict(self) -> dict[str, Any]:
        state = seeding.to_resume(self._seed, self._steps)
        # If a copy's process has died, the rest of the run can still be saved.
        with suppress(Exception):
            if normalizers := wrappers.reward_normalizers(self._env) + self._copies_normalizers():
                state["reward_moments"] = wrappers.saved_moments(normalizers)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        if "reward_moments" in state:
            own, copies = wrappers.reward_normalizers(self._env), self._copies_normalizers()
            wrappers.load_moments(own + copies, state["reward_moments"])
            if copies:  # Another process's normalisers were read as copies.
                self._env.unwrapped.set_attr("return_rms", copies)  # type: ignore[attr-defined]
        return self.reset(seeding.resumed(state, self.name))

    def render(self) -> Any:
        frames = self._env.render()
        frame = None if frames is None else frames[0]
        return frame.numpy(force=True) if isinstance(frame, Tensor) else frame

    def close(self) -> None:
        self._env.close()

    def _copies_normalizers(self) -> list[Any]:
        copies: Any = self._env.unwrapped
        return list(copies.get_attr("return_rms")) if self._copies_normalize else []

    def _read(self, observations: Any, info: Any, absent: Tensor | None = None) -> None:
        """Keep a reset's or step's observations and masks. It says nothing of the `absent` rows."""
        self._observations = self._batch(observations, "observations")
        if self._mask_source is None:
            return
        # No action follows a final observation, whose mask may be missing or forbid everything.
        unused = self._resetting if absent is None else self._resetting | absent
        given = self._given_masks(observations, info, unused)
        masks = masking.flatten(self.action_space, given, (self.num_envs,), "an action mask")
        if masks is None and self._masks is None:
            raise EnvError("no action mask, though its first reset() gave one")
        masks = apply(torch.ones_like, self._masks) if masks is None else masks
        self._raw_masks = apply(lambda x: torch.as_tensor(x, device=self.device), masks)
        self._masks = apply(lambda x: x | unused[:, None], self._raw_masks)

    def _final_masks(self, following: Nested, info: Any, ended: Tensor) -> Nested | None:
        """Return the masks of `following`, in a step that has reset the rows that `ended`."""
        if self._mask_source is None or (ended.is_cpu and not ended.any()):
            return self._masks
        (place, key), space = self._mask_source, self.action_space
        with suppress(LookupError, TypeError, EnvError):  # A method would give the new episode's.
            given = following[key] if place == "observations" else None
            if place == "info":
                given = masking.from_info(space, info["final_info"][key], "an action mask")
            if (finals := masking.flatten(space, given, (self.num_envs,), "masks")) is not None:
                finals = apply(lambda x: torch.as_tensor(x, device=self.device), finals)
                return where_rows(ended, finals, self._masks)
        return apply(lambda x: x | ended[:, None], self._masks)

    def _find_masks(self, observations: Any, info: Any) -> tuple[str, str] | None:
        """Return where the env keeps its masks, and under which key."""
        leaf_spaces = space_layout.leaf_spaces(self.action_space, "")
        if not any(masking.choices(leaf) for _, leaf in leaf_spaces):
            return None
        if key := masking.key_in(info):
            return "info", key
        if hasattr(self._env, "action_masks") or hasattr(self._env.unwrapped, "action_masks"):
            return "method", "action_masks"
        if wrappers.copies_have(self._env.unwrapped, "action_masks"):
            return "copies", "action_masks"
        key = masking.key_in(observations) if isinstance(self.observation_space, Dict) else None
        return ("observations", key) if key else None

    def _given_masks(self, observations: Any, info: Any, unused: Tensor) -> Any:
        assert self._mask_source is not None
        place, key = self._mask_source
        inner: Any = self._env.unwrapped
        if place == "observations":
            return observations[key]
        if place == "method":
            return masking.result_of(getattr(self._env if hasattr(self._env, key) else inner, key))
        if place == "copies":
            return masking.from_rows(self.action_space, inner.call(key), "an action mask")
        if key not in info and unused.is_cpu and not unused.all():
            raise EnvError(f"no info[{key!r}], though its first reset() did")
        return masking.from_info(self.action_space, info.get(key), "an action mask")

    def _final_observations(self, info: Any, ended: Tensor) -> Nested:
        """Return what the actions led to, in a step that has reset the rows that `ended`."""
        finals = next((info[key] for key in _FINAL_KEYS if key in info), None)
        if finals is None:
            if ended.is_cpu and ended.any():
                raise EnvError('an end with no info["final_obs"], which its autoreset mode needs')
            return self._observations
        if not (isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object)):
            return where_rows(ended, self._batch(finals, "final observations"), self._observations)
        following = apply(torch.clone, self._observations)
        for row, final in enumerate(finals):
            if final is not None:
                parts = space_layout.per_part(self.observation_space, final, "final observations")
                one = apply(lambda x: x[None] if isinstance(x, Tensor) else [x], parts)
                one = self._batch(one, "final observations")
                apply(lambda into, x, row=row: into[row].copy_(x[0]), following, one)
        return following

    def _batch(self, values: Any, name: str) -> Nested:
        return spaces.batch_of(self.observation_space, values, self.device, name, self._conversions)

    def _column(self, values: Any, dtype: torch.dtype, name: str) -> Tensor:
        if isinstance(values, Tensor):
            column = values.detach().to(self.device, dtype, copy=True)
        else:
            column = torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)
        if column.shape != self._never.shape:
            raise EnvError(f"{name} of shape {list(column.shape)}, for {self.num_envs} envs")
        return column


def _with_dtype_check(copy: Any) -> Any:
    """Wrap a copy to refuse observations that would overflow in `SyncVectorEnv`'s cast."""
    space = copy.observation_space
    named = list(space_layout.leaf_spaces(space, "an observation"))
    if all(leaf.dtype in (np.float32, np.float64) for _, leaf in named):
        return copy

    def checked(observation: Any) -> Any:
        parts = leaves(space_layout.per_part(space, observation, "an observation"))
        for (name, leaf), value in zip(named, parts, strict=True):
            space_layout.numbers(value, leaf, name, leaf.dtype)
        return observation

    return gymnasium.wrappers.TransformObservation(copy, checked, space)
