"""Encodes the observations of any supported space, and decodes them from a model's state."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.encoder import Encoder, picture_axis
from rl_engine.nn.layers import concat
from rl_engine.nn.spaces import Path, at, leaf_spaces, nest
from rl_engine.nn.world.layers import Activation, NormedMLP, symexp, symlog

_DEPTHS = (2, 3, 4, 4)  # times `channels`, after each halving of an image
_LEAST_HALVED = 8


def _leaf_for(space: Space[Any]) -> "_NumberLeaf | _BitLeaf | _ChoiceLeaf":
    """Return the module that encodes, scores and predicts one leaf of an observation.

    Each takes and gives `[N, ...]`, and its `width` is the number of outputs that predict the leaf.
    """
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _ChoiceLeaf(space)
    if isinstance(space, spaces.MultiBinary):
        return _BitLeaf(space)
    if not isinstance(space, spaces.Box):
        raise UserError(f"the world model cannot predict observations of {space}")
    axis = picture_axis(space)
    return _NumberLeaf(space) if axis is None else _ImageLeaf(space, axis)


class _NumberLeaf(nn.Module):
    """Real numbers, which are encoded by their symlog and scored by its squared error."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape, self.width = space.shape, math.prod(space.shape)

    def forward(self, x: Tensor) -> Tensor:
        return symlog(x.reshape(x.shape[0], self.width).float())

    def loss(self, outputs: Tensor, x: Tensor) -> Tensor:
        return F.mse_loss(outputs, self(x), reduction="none").flatten(1).sum(1)

    def predicted(self, outputs: Tensor) -> Tensor:
        return symexp(outputs).reshape(len(outputs), *self.shape)


class _ImageLeaf(_NumberLeaf):
    """An image, encoded as `[N, channels, height, width]` with bytes from -0.5 to 0.5."""

    def __init__(self, space: spaces.Box, axis: int) -> None:
        super().__init__(space)
        self.sides = space.shape[axis], space.shape[axis + 1]
        self.channels = self.width // math.prod(self.sides)
        self._axes, self._others = (axis + 1, axis + 2), self.shape[:axis] + self.shape[axis + 2 :]
        self._top = max(int(space.high.max()), 1) if space.dtype == np.uint8 else None

    def forward(self, x: Tensor) -> Tensor:
        # Channels are last in memory, where they are normalised and convolutions are fastest.
        x = x.movedim(self._axes, (1, 2)).reshape(-1, *self.sides, self.channels).float()
        return (symlog(x) if self._top is None else x / self._top - 0.5).permute(0, 3, 1, 2)

    def predicted(self, outputs: Tensor) -> Tensor:
        x = symexp(outputs) if self._top is None else (outputs + 0.5).clamp(0, 1) * self._top
        x = x.permute(0, 2, 3, 1).reshape(-1, *self.sides, *self._others)
        return x.movedim((1, 2), self._axes)


class _BitLeaf(nn.Module):
    """_BitLeaf, which are scored by the binary cross-entropy."""

    def __init__(self, space: spaces.MultiBinary) -> None:
        super().__init__()
        self.shape, self.width = space.shape, math.prod(space.shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.width).float()

    def loss(self, outputs: Tensor, x: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, self(x), reduction="none").sum(1)

    def predicted(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).long().reshape(len(outputs), *self.shape)


class _ChoiceLeaf(nn.Module):
    """Categories, which are encoded as one-hot vectors and scored by the cross-entropy."""

    _first: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        self._runs = [(len(list(run)), size) for size, run in itertools.groupby(sizes)]
        self.one_hot, self.shape, self.width = Encoder(space), space.shape or (), sum(sizes)
        self.register_buffer("_first", torch.tensor(np.ravel(space.start).tolist()), False)

    def forward(self, x: Tensor) -> Tensor:
        return self.one_hot(x)

    def loss(self, outputs: Tensor, x: Tensor) -> Tensor:
        logs = torch.cat([z.log_softmax(2).flatten(1) for z in self._groups(outputs)], 1)
        return -(self(x) * logs).sum(1)

    def predicted(self, outputs: Tensor) -> Tensor:
        likeliest = torch.cat([z.argmax(2) for z in self._groups(outputs)], 1)
        return (likeliest + self._first).reshape(len(outputs), *self.shape)

    def _groups(self, outputs: Tensor) -> list[Tensor]:
        runs = outputs.split([count * size for count, size in self._runs], 1)
        return [z.unflatten(1, shape) for z, shape in zip(runs, self._runs, strict=True)]


class _SpaceLeaves(nn.Module):
    """Splits a space into its images and its other leaves, which share an MLP."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        found = [(path, _leaf_for(leaf)) for path, leaf in leaf_spaces(space)]
        self.leaves = nn.ModuleList(leaf for _, leaf in found)
        self._pictures = [(path, leaf) for path, leaf in found if isinstance(leaf, _ImageLeaf)]
        self._flat = [(path, leaf) for path, leaf in found if not isinstance(leaf, _ImageLeaf)]
        self._widths = [leaf.width for _, leaf in self._flat]
        if not self._pictures and not sum(self._widths):
            raise UserError(f"the observation space {space} holds nothing to act on")


class ObservationEncoder(_SpaceLeaves):
    """Encodes observations `[N, ...]` as `[N, features]`.

    Each image goes through strided convolutions. The symlog of numbers, bits and one-hot
    categories go side by side through `layers` layers of `hidden_size`.
    """

    def __init__(
        self, space: Space[Any], *, hidden_size: int = 128, layers: int = 2, channels: int = 8
    ) -> None:
        super().__init__(space)
        width = sum(self._widths)
        self.mlp = NormedMLP([width, *[hidden_size] * layers]) if width else None
        self.cnns, self.features = nn.ModuleList(), hidden_size if width else 0
        for _, picture in self._pictures:
            shapes, stack = _shapes(picture, channels), nn.Sequential()
            for before, after in itertools.pairwise(shapes):
                stack.extend([nn.Conv2d(before[0], after[0], 4, 2, 1), _OverChannels(after[0])])
            self.cnns.append(stack.append(nn.Flatten()))
            self.features += math.prod(shapes[-1])

    def forward(self, observations: Nested) -> Tensor:
        pairs = zip(self.cnns, self._pictures, strict=True)
        parts = [cnn(leaf(at(observations, path))) for cnn, (path, leaf) in pairs]
        if self.mlp is not None:
            parts.append(self.mlp(concat([leaf(at(observations, p)) for p, leaf in self._flat], 1)))
        return concat(parts, 1)


class ObservationDecoder(_SpaceLeaves):
    """Predicts observations from states `[N, state_size]`. It is the encoder in reverse."""

    def __init__(
        self,
        state_size: int,
        space: Space[Any],
        *,
        hidden_size: int = 128,
        layers: int = 2,
        channels: int = 8,
    ) -> None:
        super().__init__(space)
        width = sum(self._widths)
        self.mlp = NormedMLP([state_size, *[hidden_size] * layers], width) if width else None
        self.cnns = nn.ModuleList()
        for _, picture in self._pictures:
            shapes = _shapes(picture, channels)[::-1]
            first = nn.Linear(state_size, math.prod(shapes[0]))
            stack = nn.Sequential(first, nn.Unflatten(1, shapes[0]))
            for before, (depth, height, breadth) in itertools.pairwise(shapes):
                doubled = nn.ConvTranspose2d(before[0], depth, 4, 2, 1, (height % 2, breadth % 2))
                stack.extend([_OverChannels(before[0]), doubled])
            self.cnns.append(stack)

    def forward(self, states: Tensor) -> Nested:
        """Return observations in the space's shapes and units.

        They are floats for a Box, and otherwise the likeliest integers.
        """
        return nest((path, leaf.predicted(x)) for path, leaf, x in self._outputs(states))

    def loss(self, states: Tensor, observations: Nested) -> Tensor:
        """Return the reconstruction losses `[N]`, each summed over all parts of an observation.

        The loss is the squared error for pixels, on a scale that spans 1, and for the symlog of
        other numbers. It is the cross-entropy for categories and bits.
        """
        losses = [leaf.loss(x, at(observations, path)) for path, leaf, x in self._outputs(states)]
        return sum(losses[1:], losses[0])

    def _outputs(self, states: Tensor) -> Iterator[tuple[Path, Any, Tensor]]:
        for cnn, (path, picture) in zip(self.cnns, self._pictures, strict=True):
            yield path, picture, cnn(states)
        if self.mlp is not None:
            parts = self.mlp(states).split(self._widths, 1)
            yield from ((*pair, x) for pair, x in zip(self._flat, parts, strict=True))


class _OverChannels(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _shapes(picture: _ImageLeaf, channels: int) -> list[tuple[int, int, int]]:
    """Return the image's channels, height and width, at first and after each halving."""
    shapes = [(picture.channels, *picture.sides)]
    for depth in _DEPTHS:
        _, height, width = shapes[-1]
        if min(height, width) >= _LEAST_HALVED:
            shapes.append((depth * channels, height // 2, width // 2))
    return shapes
