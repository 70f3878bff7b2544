"""Standardises observations by their running mean and variance."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import space_layout
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms.moments import (
    Moments,
    as_contiguous,
    extension_for,
    inverse_deviation,
)
from rl_engine.envs.transforms.stacking import frame_axis, repeat_frame
from rl_engine.envs.transforms.transform import Transform, check_positive
from rl_engine.nested import Nested, apply, named_leaves


def can_normalize(leaf: Space[Any]) -> bool:
    """Return whether a leaf is normalised. Images stay bytes, and choices stay choices."""
    return space_layout.dtype_name(leaf) == "float32"


def normalized_space(space: Space[Any], clip: float) -> Space[Any]:
    """Return the space of the normalised observations."""
    return space_layout.with_leaves(
        lambda leaf: Box(-clip, clip, leaf.shape, np.float32) if can_normalize(leaf) else leaf,
        space,
    )


def standardized(x: Tensor, mean: Tensor, var: Tensor, clip: float) -> Tensor:
    """Return `(x - mean) / sqrt(var + 1e-8)`, within +-`clip`."""
    return ((x - mean.float()) * inverse_deviation(var)).clamp(-clip, clip)


class _Leaf:
    """The statistics of one Box."""

    def __init__(
        self, shape: tuple[int, ...], rows: int, device: torch.device, clip: float
    ) -> None:
        self.moments = Moments(shape, device, spikes=True)
        self._clip, self._shape = clip, (rows, *shape)
        self._native = None
        if extension := extension_for(device):
            out = torch.zeros(2, *self._shape, dtype=torch.float32)
            self._outputs = out.unbind()
            arrays = self.moments.arrays(out=out)
            self._native = extension.ObservationScaler(arrays, rows, math.prod(shape), clip)

    def run(
        self, current: Tensor, following: Tensor, learn: bool, counted: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Standardise two batches. With `learn`, first count the `counted` rows of `current`."""
        if self._native is None:
            if learn:
                self.moments.update(current, counted)
            both = torch.stack([current, following]).float()
            return standardized(both, self.moments.mean, self.moments.var, self._clip).unbind()
        current = as_contiguous(current, torch.float32, self._shape)
        following = as_contiguous(following, torch.float32, self._shape)
        counted = None if counted is None else as_contiguous(counted, torch.bool, self._shape[:1])
        if learn and self.moments.warming_up:
            self.moments.warm_up(current)
        rows = 0 if counted is None else counted.data_ptr()
        self._native.run(current.data_ptr(), following.data_ptr(), learn, rows)
        return self._outputs


class NormalizeObservations(Transform):
    """Standardises each Box that is not uint8 to `(x - mean) / sqrt(var + 1e-8)`, within +-`clip`.

    Each observation in `observations` is counted once, while `training` is true. Final observations
    go through the same statistics.
    """

    def __init__(self, env: Env, clip: float = 10.0) -> None:
        super().__init__(env)
        clip = check_positive("clip", clip)
        self.training = True
        self.observation_space = normalized_space(env.observation_space, clip)
        self._tree = space_layout.per_leaf(
            lambda x: (
                _Leaf(x.shape, self.num_envs, self.device, clip) if can_normalize(x) else None
            ),
            env.observation_space,
        )
        named = named_leaves(self._tree, "observations")
        self.moments = {name: leaf.moments for name, leaf in named.items() if leaf}
        """`mean`, `var` and `count` tensors, by the dotted path of their part."""

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        fresh = None if step.valid is None else step.valid | step.starts
        return self._standardize(step, self.training, fresh)

    def begin(self, step: Step) -> Step:
        return self._standardize(step, self.training, step.starts)

    def _standardize(self, step: Step, learn: bool, counted: Tensor | None) -> Step:
        tree = self._tree
        if type(tree) is _Leaf:
            current, following = tree.run(step.observations, step.next_observations, learn, counted)
        else:
            pairs = apply(
                lambda leaf, *pair: leaf.run(*pair, learn, counted) if leaf else pair,
                tree,
                step.observations,
                step.next_observations,
            )
            current, following = apply(itemgetter(0), pairs), apply(itemgetter(1), pairs)
        return step._replace(observations=current, next_observations=following)

    def save(self) -> dict[str, Any]:
        return {name: moments.save() for name, moments in self.moments.items()}

    def load(self, state: Mapping[str, Any]) -> None:
        for name, moments in self.moments.items():
            moments.load(state[name])


class DeferredNormalizer(NormalizeObservations):
    """Keeps the statistics of observations, but passes them on raw.

    Replay stores raw observations, which do not go stale, and calls `standardize` as it samples.
    """

    def __init__(self, env: Env, clip: float = 10.0, frame_stack: int = 1) -> None:
        super().__init__(env, clip)
        self.observation_space = env.observation_space
        self._axes = space_layout.per_leaf(frame_axis, env.observation_space)
        self._clip, self._frames = clip, frame_stack

    def standardize(self, observations: Nested) -> Nested:
        """Standardise raw `[N, ...]` stacks of `frame_stack` frames by the current statistics."""
        return apply(self._standardized, self._tree, self._axes, observations)

    def _standardized(self, leaf: _Leaf | None, axis: int | None, x: Tensor) -> Tensor:
        if leaf is None:
            return x
        mean, scale = leaf.moments.mean.float(), inverse_deviation(leaf.moments.var)
        if self._frames > 1:
            mean, scale = (repeat_frame(part[None], axis, self._frames) for part in (mean, scale))
        return (x - mean.to(x.device)).mul_(scale.to(x.device)).clamp_(-self._clip, self._clip)

    def _standardize(self, step: Step, learn: bool, counted: Tensor | None) -> Step:
        super()._standardize(step, learn, counted)
        return step
