"""Turns the observations of any supported space into one row of features each."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.layers import CNN
from rl_engine.nn.spaces import at, leaf_spaces

_LEAST_SIDE = 8


@fast_paths_skip("forward")
class Encoder(nn.Module):
    """Encodes observations `[N, ...]` as features `[N, features]`.

    Images go through a CNN, categories become one-hot, and numbers stay as they are, except that
    bytes are scaled to [0, 1]. The parts are concatenated.
    """

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        leaves = leaf_spaces(space)
        parts = [_part(leaf) for _, leaf in leaves]
        self._paths = [path for path, _ in leaves]
        self.parts = nn.ModuleList(parts)
        self.features = sum(part.features for part in parts)
        self.has_images = any(isinstance(part, _Image) for part in parts)
        if not self.features:
            raise UserError(f"the observation space {space} holds nothing to act on")

    def forward(self, observations: Nested) -> Tensor:
        pairs = zip(self.parts, self._paths, strict=True)
        features = [part(at(observations, path)) for part, path in pairs]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def is_vector(space: Space[Any]) -> bool:
    """Whether the observations are already features."""
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype != np.uint8


def _part(space: Space[Any]) -> "_Numbers | _OneHot | _Image":
    if isinstance(space, spaces.Discrete):
        return _OneHot([int(space.n)], [int(space.start)])
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(space.nvec.ravel().tolist(), space.start.ravel().tolist())
    if isinstance(space, spaces.MultiBinary):
        return _Numbers(math.prod(space.shape), 1.0)
    if not isinstance(space, spaces.Box):
        raise UserError(f"no built-in network takes observations of {space}")
    shape, scale = space.shape, byte_scale(space)
    if (axis := picture_axis(space)) is not None:
        return _Image(shape, axis, scale)
    return _Numbers(math.prod(shape), scale)


def byte_scale(space: spaces.Box) -> float:
    """Return the factor that brings a Box of bytes to [0, 1], or 1 for any other Box."""
    return 1 / max(int(space.high.max(initial=0)), 1) if space.dtype == np.uint8 else 1.0


def picture_axis(space: spaces.Box) -> int | None:
    """Return the axis of an image's height, or None if the space is not an image."""
    if len(space.shape) < (2 if space.dtype == np.uint8 else 3):
        return None
    # The picture is the largest pair of neighbouring axes; the others are channels. A board
    # with more planes than rows, as in (8, 8, 17), has two such pairs, of which one is square.
    pairs = [(min(pair), pair[0] == pair[1]) for pair in itertools.pairwise(space.shape)]
    axis = pairs.index(max(pairs))
    return axis if pairs[axis][0] >= _LEAST_SIDE else None


@fast_paths_skip("forward")
class _Numbers(nn.Module):
    def __init__(self, features: int, scale: float) -> None:
        super().__init__()
        self.features, self.scale = features, scale

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(x.shape[0], self.features).float()
        return x if self.scale == 1 else x * self.scale


@fast_paths_skip("forward")
class _OneHot(nn.Module):
    owners: Tensor
    values: Tensor

    def __init__(self, sizes: list[int], starts: list[int]) -> None:
        super().__init__()
        self.count, self.features = len(sizes), sum(sizes)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        values = np.concatenate([s + np.arange(n) for n, s in zip(sizes, starts, strict=True)])
        self.register_buffer("owners", torch.tensor(owners), persistent=False)
        self.register_buffer("values", torch.tensor(values), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(x.shape[0], self.count)
        return ((x if self.count == 1 else x.index_select(1, self.owners)) == self.values).float()


class _Image(nn.Module):
    def __init__(self, shape: tuple[int, ...], axis: int, scale: float) -> None:
        super().__init__()
        height, width = shape[axis : axis + 2]
        self.axis, self.scale = axis + 1, scale
        self.shape = math.prod(shape) // (height * width), height, width
        self.cnn = CNN(*self.shape)
        self.features = self.cnn.features

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim((self.axis, self.axis + 1), (-2, -1)).reshape(-1, *self.shape).float()
        return self.cnn(x if self.scale == 1 else x * self.scale)
