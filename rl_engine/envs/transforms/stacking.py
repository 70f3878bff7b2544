"""Stacks the latest observations, oldest first."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from rl_engine.envs import space_layout
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms.transform import Transform, check_count, where_rows
from rl_engine.nested import Nested, apply


def frame_axis(leaf: Space[Any]) -> int | None:
    """Return the axis of a [B, ...] batch that frames are joined on, or None for a new axis 1.

    Vectors grow longer and images gain channels. As for the network, the picture is the larger pair
    of neighbouring axes, else the square one, else the first.
    """
    shape = leaf.shape or ()
    if len(shape) == 3:
        first, last = ((min(a, b), a == b) for a, b in pairwise(shape))
        return 1 if last > first else 3
    return 1 if len(shape) == 1 else None


def stacked_space(space: Space[Any], count: int) -> Space[Any]:
    """Return the space of `count` stacked observations."""

    def stacked(leaf: Any) -> Space[Any]:
        axis = frame_axis(leaf)

        def tiled(x: Any) -> np.ndarray:
            return np.stack([x] * count) if axis is None else np.concatenate([x] * count, axis - 1)

        if isinstance(leaf, Box):
            return Box(tiled(leaf.low), tiled(leaf.high), dtype=np.dtype(leaf.dtype).type)
        if isinstance(leaf, MultiBinary):
            return MultiBinary(tiled(np.zeros(leaf.shape)).shape)
        sizes = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
        return MultiDiscrete(tiled(sizes), start=tiled(leaf.start))

    return space if count == 1 else space_layout.with_leaves(stacked, space)


def repeat_frame(frame: Tensor, axis: int | None, count: int) -> Tensor:
    """Return a stack that holds one frame `count` times."""
    return torch.stack([frame] * count, 1) if axis is None else torch.cat([frame] * count, axis)


def push_frame(frames: Tensor, frame: Tensor, axis: int | None) -> Tensor:
    """Return `frames` with the oldest dropped and `frame` added."""
    if axis is None:
        axis, frame = 1, frame.unsqueeze(1)
    width = frame.shape[axis]
    return torch.cat([frames.narrow(axis, width, frames.shape[axis] - width), frame], axis)


def restart_frames(frames: Tensor, frame: Tensor, axis: int | None, starts: Tensor) -> Tensor:
    """Return `frames` with the rows that `starts` marks filled with `frame`."""
    count = frames.shape[1] if axis is None else frames.shape[axis] // frame.shape[axis]
    return where_rows(starts, repeat_frame(frame, axis, count), frames)


class FrameStack(Transform):
    """Shows the last `count` observations. An episode begins with its first one repeated."""

    def __init__(self, env: Env, count: int) -> None:
        super().__init__(env)
        self.count = check_count("count", count)
        self.observation_space = stacked_space(env.observation_space, self.count)
        self._axes = space_layout.per_leaf(frame_axis, env.observation_space)
        self._frames: Nested = None
        self._on_host = self.device.type == "cpu"

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        if self.count == 1:
            return step
        following = apply(push_frame, self._frames, step.next_observations, self._axes)
        if step.valid is not None:
            following = where_rows(step.valid, following, self._frames)
        self._frames = self._started(following, step)
        return step._replace(observations=self._frames, next_observations=following)

    def begin(self, step: Step) -> Step:
        if self.count == 1:
            return step
        if self._frames is None:
            self._frames = apply(
                lambda axis, x: repeat_frame(x, axis, self.count), self._axes, step.observations
            )
        self._frames = self._started(self._frames, step)
        return step._replace(observations=self._frames, next_observations=self._frames)

    def _started(self, frames: Nested, step: Step) -> Nested:
        if self._on_host and 1 not in step.starts.numpy().tobytes():
            return frames
        return apply(
            partial(restart_frames, starts=step.starts), frames, step.observations, self._axes
        )

    def save(self) -> dict[str, Any]:
        return {} if self._frames is None else {"frames": apply(torch.clone, self._frames)}

    def load(self, state: Mapping[str, Any]) -> None:
        self._frames = None
        if "frames" in state:
            self._frames = apply(lambda x: x.to(self.device, copy=True), state["frames"])
