"""The building blocks of a policy: an MLP, a CNN and a recurrent memory."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.ops.perceptron import prepared_mlp


@fast_paths_skip("forward")
class MLP(nn.Module):
    """Linear layers from `sizes[0]` inputs to `sizes[-1]` outputs, run by `ops.mlp`."""

    def __init__(
        self, sizes: Sequence[int], *, activation: str = "tanh", activate_last: bool = False
    ) -> None:
        super().__init__()
        self.sizes, self.activation, self.activate_last = tuple(sizes), activation, activate_last
        layers = range(len(sizes) - 1)
        self._weights, self._biases = [f"weight{i}" for i in layers], [f"bias{i}" for i in layers]
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            bound = 1 / math.sqrt(inputs)
            for name, shape in ((self._weights[i], (outputs, inputs)), (self._biases[i], outputs)):
                setattr(self, name, nn.Parameter(torch.empty(shape).uniform_(-bound, bound)))

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._weights]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._biases]

    def forward(self, x: Tensor) -> Tensor:
        weights, biases, last = self.weights, self.biases, self.activate_last
        return ops.mlp(x, weights, biases, activation=self.activation, activate_last=last)

    def _prepared(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        weights, biases, last = self.weights, self.biases, self.activate_last
        return prepared_mlp(x, weights, biases, activation=self.activation, activate_last=last)

    def extra_repr(self) -> str:
        return f"{' -> '.join(map(str, self.sizes))}, {self.activation}"


class CNN(nn.Sequential):
    """A convolutional encoder from `[N, channels, height, width]` to `[N, features]`.

    For images of at least 36 pixels a side it is the network of Mnih et al. (2015). Smaller images
    get a smaller one.
    """

    def __init__(self, channels: int, height: int, width: int) -> None:
        large = min(height, width) >= 36
        plan = ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if large else ((16, 3, 1), (32, 3, 2))
        layers: list[nn.Module] = []
        for filters, kernel, stride in plan:
            padding = 0 if large else 1
            layers += nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU()
            height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
            channels = filters
        features = 512 if large else 128
        dense = nn.Linear(channels * height * width, features)
        super().__init__(*layers, nn.Flatten(), dense, nn.ReLU())
        self.features = features


class Memory(nn.Module):
    """An LSTM or a GRU whose state is one tensor, `[M, state_size]`."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[kind](inputs, size)
        self.features, self.state_size = size, size * (2 if kind == "lstm" else 1)

    def forward(self, x: Tensor, state: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run M sequences of L steps, given as `x [L * M, inputs]` with time outermost.

        The state is cleared before each row that `starts [L * M]` marks. Returns the features of
        every row, and the state after the last step.
        """
        parts = state.split(self.features, 1)
        # One step is not split, so that a trace of it holds for any batch size.
        single = x.shape[0] == state.shape[0]
        steps = [x] if single else x.split(state.shape[0])
        cleared = None if starts is None else starts.view(len(steps), -1, 1).unbind()
        outputs = []
        for t, step in enumerate(steps):
            if cleared is not None:
                parts = tuple(part.masked_fill(cleared[t], 0.0) for part in parts)
            parts = self.cell(step, parts) if len(parts) == 2 else (self.cell(step, parts[0]),)
            outputs.append(parts[0])
        return torch.cat(outputs), torch.cat(parts, 1)


@torch.no_grad()
def orthogonal_init(module: nn.Module, gain: float = math.sqrt(2)) -> None:
    """Give `module` orthogonal weights and zero biases throughout (Saxe et al., 2014)."""
    for part in module.modules():
        recurrent = isinstance(part, nn.RNNCellBase)
        if recurrent or isinstance(part, MLP | nn.Linear | nn.Conv2d):
            for parameter in part.parameters(recurse=False):
                if parameter.ndim > 1:
                    nn.init.orthogonal_(parameter, 1.0 if recurrent else gain)
                else:
                    parameter.zero_()


def concat(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenate like `torch.cat`, but return a single part without copying it."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
