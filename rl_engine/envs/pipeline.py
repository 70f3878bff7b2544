"""Applies a config's transforms: around an env in training, and inside a policy afterwards."""

from functools import partial
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_engine.envs import space_layout
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.protocol import Env
from rl_engine.envs.transforms import (
    ClipRewards,
    FrameStack,
    NormalizeObservations,
    NormalizeRewards,
    ScaleRewards,
    Transform,
    normalization,
    stacking,
)
from rl_engine.envs.transforms.teams import TeamTransforms
from rl_engine.envs.validation import CheckedEnv
from rl_engine.nested import Nested, apply, leaves


def wrap(env: Env, config: EnvConfig, *, gamma: float) -> Env:
    """Wrap `env` in the transforms of observations and rewards that `config` asks for, if any."""
    if hasattr(env, "teams"):
        by_team = TeamTransforms(env, config, partial(wrap, gamma=gamma))
        return by_team if any(isinstance(x, Transform) for x in by_team.chains.values()) else env
    if config.normalize_observations:
        env = NormalizeObservations(env, clip=config.observation_clip)
    if config.frame_stack > 1:
        env = FrameStack(env, config.frame_stack)
    if config.normalize_rewards:
        env = NormalizeRewards(env, gamma=gamma)
    if config.reward_scale != 1:
        env = ScaleRewards(env, config.reward_scale)
    if config.reward_clip is not None:
        env = ClipRewards(env, config.reward_clip)
    return env


def pipeline_state(env: Env) -> dict[str, Tensor]:
    """Copy the statistics of an env from `wrap`, for `ObservationPipeline.load_state_dict`.

    The copy is on the CPU.
    """
    return {
        f"statistics.{i}.{name}": value.to("cpu", copy=True)
        for i, moments in enumerate(_observation_moments(env))
        for name, value in (("mean", moments.mean), ("var", moments.var))
    }


def _observation_moments(env: Env) -> list[Any]:
    # What lies inside a CheckedEnv is the task itself, which a policy meets as it is.
    while isinstance(env, Transform) and not isinstance(env, CheckedEnv):
        if isinstance(env, NormalizeObservations):
            return list(env.moments.values())
        if isinstance(env, TeamTransforms):
            return [x for chain in env.chains.values() for x in _observation_moments(chain)]
        env = env.env
    return []


class _Statistics(nn.Module):
    mean: Tensor
    var: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))

    def forward(self, x: Tensor, clip: float) -> Tensor:
        return normalization.standardized(x, self.mean, self.var, clip)


class ObservationPipeline(nn.Module):
    """Transforms the observations of `space` as `wrap` does, but with frozen statistics.

    Call `normalize`, and then `stack`. Both are pure functions of tensors, so they can be traced.
    """

    def __init__(self, space: Space[Any], config: EnvConfig) -> None:
        super().__init__()
        self.frame_stack, self._clip = config.frame_stack, config.observation_clip
        self.statistics = nn.ModuleList()

        def index(leaf: Any) -> int | None:
            if not (config.normalize_observations and normalization.can_normalize(leaf)):
                return None
            self.statistics.append(_Statistics(leaf.shape))
            return len(self.statistics) - 1

        self._indices = space_layout.per_leaf(index, space)
        if config.normalize_observations:
            space = normalization.normalized_space(space, self._clip)
        self._axes = space_layout.per_leaf(stacking.frame_axis, space)
        self.observation_space = stacking.stacked_space(space, self.frame_stack)
        """The space of the result, which the network sees."""

    def normalize(self, observations: Nested) -> Nested:
        """Standardise raw [B, ...] observations."""
        if all(i is None for i in leaves(self._indices)):
            return observations
        return apply(
            lambda i, x: x if i is None else self.statistics[i](x, self._clip),
            self._indices,
            observations,
        )

    def stack(
        self, observations: Nested, previous: Nested | None = None, starts: Tensor | None = None
    ) -> Nested:
        """Return the `previous` stack with its oldest frame dropped and `observations` added.

        Rows that the [B] bool `starts` marks hold that observation alone, repeated. So do all rows
        when there is no `previous`.
        """
        count = self.frame_stack
        if count == 1:
            return observations
        if previous is None:
            return apply(
                lambda axis, x: stacking.repeat_frame(x, axis, count), self._axes, observations
            )

        def advance(axis: int | None, frame: Tensor, frames: Tensor) -> Tensor:
            frames = stacking.push_frame(frames, frame, axis)
            return (
                frames if starts is None else stacking.restart_frames(frames, frame, axis, starts)
            )

        return apply(advance, self._axes, observations, previous)
