"""The layers of a world model: a normalised MLP, a block GRU, and symlog and two-hot coding."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_engine.ops import checks as check


def activated(x: Tensor, gain: Any, shift: Any) -> Tensor:
    """Apply layer norm over the last axis, and then SiLU."""
    # Not RMS norm, which torch runs on the CPU as six calls in place of one.
    return F.silu(torch.layer_norm(x, gain.shape, gain, shift, 1e-3))


class Activation(nn.Module):
    """Layer norm and then SiLU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        return activated(x, self.gain, self.shift)


class NormedMLP(nn.Module):
    """Linear layers through `sizes`, with layer norm and SiLU after each.

    With `outputs`, a plain linear layer follows, whose first weights are scaled by `gain`.
    """

    def __init__(self, sizes: Sequence[int], outputs: int | None = None, gain: float = 1.0) -> None:
        super().__init__()
        self.sizes, self.outputs = tuple(sizes), outputs
        # It has no submodules, whose calls would cost as much as a small layer's arithmetic.
        self._layers = []
        for i, (inputs, width) in enumerate(itertools.pairwise(sizes)):
            self._layers.append(names := [f"{x}{i}" for x in ("weight", "bias", "gain", "shift")])
            # Under a norm, a lone input with no bias would keep only its sign.
            linear = init_weights((width, inputs), inputs), init_weights((width,), inputs, 0.5)
            for name, x in zip(names, (*linear, *Activation(width).parameters()), strict=True):
                self.register_parameter(name, x)
        if outputs is not None:
            self.weight = init_weights((outputs, sizes[-1]), sizes[-1], gain)
            self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        """Run the layers. `offset` is added in the first, before its norm, as a further input."""
        found: Any = self._parameters
        for weight, bias, gain, shift in self._layers:
            x = F.linear(x, found[weight], found[bias])
            x, offset = (
                activated(x if offset is None else x + offset, found[gain], found[shift]),
                None,
            )
        return x if self.outputs is None else F.linear(x, found["weight"], found["bias"])

    def extra_repr(self) -> str:
        return " -> ".join(map(str, filter(None, (*self.sizes, self.outputs))))


class BlockGRU(nn.Module):
    """A gated recurrence whose state is cut into `blocks`, with weights only within each.

    Every block sees all of the input, so that is where they mix. With `B` block-diagonal:

        reset, candidate, update = B2 silu(norm(B1 state + W x))
        next = lerp(state, tanh(sigmoid(reset) * candidate), sigmoid(update))

    The update gate's bias starts at -1, so that the state is mostly kept at first.
    """

    def __init__(self, inputs: int, size: int, blocks: int = 8) -> None:
        super().__init__()
        self.size, self.blocks = check.integer("size", size, 1), check.integer("blocks", blocks, 1)
        if size % blocks:
            raise ValueError(f"size must be a multiple of blocks ({blocks}); got {size}")
        self._width = width = size // blocks
        self.input, self.activation = nn.Linear(inputs, size), Activation(size)
        self.input.weight = init_weights((size, inputs), inputs + width)
        self.recurrent = init_weights((blocks, width, width), inputs + width)
        self.gates = init_weights((blocks, width, 3 * width), width)
        self.gate_bias = nn.Parameter(torch.zeros(blocks, 1, 3 * width))
        self.gate_bias.data[..., 2 * width :] = -1.0

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state `[N, size]`, given `x [N, inputs]` and the last state."""
        old = self._split(state)
        hidden = self.activation(self.input(x) + self._joined(torch.bmm(old, self.recurrent)))
        gates = torch.baddbmm(self.gate_bias, self._split(hidden), self.gates)
        reset, candidate, update = gates.chunk(3, -1)
        return self._joined(old.lerp((reset.sigmoid() * candidate).tanh(), update.sigmoid()))

    def _split(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.blocks, self._width).transpose(0, 1)

    def _joined(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).reshape(-1, self.size)


def init_weights(shape: tuple[int, ...], inputs: int, gain: float = 1.0) -> nn.Parameter:
    """Return uniform weights of variance `gain^2 / inputs`, as in the paper.

    With torch's usual third of that, the GRU's state is faint beside the latents, and the model is
    slow to learn what actions do.
    """
    bound = gain * math.sqrt(3 / inputs)
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def symlog(x: Tensor) -> Tensor:
    """Return `sign(x) log(1 + |x|)`, which has a slope of 1 at 0."""
    sign = torch.where(x < 0, -1, 1)
    return sign * (sign * x).log1p()


def symexp(x: Tensor) -> Tensor:
    """Return `sign(x) (exp(|x|) - 1)`, the inverse of `symlog`."""
    sign = torch.where(x < 0, -1, 1)
    return sign * (sign * x).expm1()


class TwoHot(nn.Module):
    """Represents a number as a distribution over bins, for targets of unknown scale.

    The bins are `symexp(linspace(-limit, limit, bins))`. The loss's gradient is bounded whatever
    the target, and the mean is unbiased within the bins.
    """

    bins: Tensor

    def __init__(self, bins: int = 255, limit: float = 20.0) -> None:
        super().__init__()
        count, limit = check.integer("bins", bins, 2), check.number("limit", limit, 1e-3, 80.0)
        # Counted from the middle, so that each bin is exactly minus its mirror image.
        places = torch.arange(count, dtype=torch.float64) - (count - 1) / 2
        self.register_buffer("bins", symexp(places * (2 * limit / (count - 1))).float(), False)

    def encode(self, values: Tensor) -> Tensor:
        """Return weights `[..., bins]` on the two bins around each value, which is their mean."""
        bins = self.bins
        values = values.detach().to(bins.dtype).clamp(bins[0], bins[-1])[..., None].contiguous()
        above = torch.bucketize(values, bins).clamp_(1, len(bins) - 1)
        low = bins[above - 1]
        share = (values - low) / (bins[above] - low)
        weights = values.new_zeros(*values.shape[:-1], len(bins))
        return weights.scatter_(-1, above, share).scatter_(-1, above - 1, 1 - share)

    def mean(self, logits: Tensor) -> Tensor:
        """Return the means `[...]` of `logits [..., bins]`. Equal logits give exactly 0."""
        probs, half = logits.softmax(-1), len(self.bins) // 2
        # The outer bins are so large that they must cancel in pairs before anything is added.
        return (probs[..., -half:] - probs[..., :half].flip(-1)) @ self.bins[-half:]

    def loss(self, logits: Tensor, values: Tensor) -> Tensor:
        """Return the cross-entropy `[...]` of `logits` to `encode(values)`."""
        check.tensor("values", values, logits.shape[:-1])
        return -(self.encode(values) * logits.log_softmax(-1)).sum(-1)
