"""A policy over a world model's states, which also encodes actions for that model."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.nested import Nested
from rl_engine.nn.encoder import Encoder
from rl_engine.nn.head import ActionHead
from rl_engine.nn.world.layers import NormedMLP, symlog
from rl_engine.nn.world.rssm import unimix
from rl_engine.ops.actions.layout import is_bounded

# Its exponential is exactly 0. Unlike -inf, it gives no NaN where a predicted mask allows nothing.
_FORBIDDEN = -1e4


class LatentPolicy(nn.Module):
    """An MLP through `sizes`, from states `[N, sizes[0]]` to a distribution over `space`.

    Choices have a share `unimix` of the uniform distribution. Reals are Gaussian on a scale where
    their bounds are -1 and 1, with a mean within those and a std within `std_range`.

    `allowed` is `[N, mask_size]`, as `head.allowed` makes of an env's masks. `draws` are as in
    `ops.sample_actions`, and `head.actions` turns a sample into what an env takes.
    """

    _bounded: Tensor
    _limits: Tensor

    def __init__(
        self,
        sizes: Sequence[int],
        space: Space[Any],
        *,
        unimix: float = 0.01,
        std_range: tuple[float, float] = (0.1, 1.0),
    ) -> None:
        super().__init__()
        self.head, self.unimix, self.std_range = ActionHead(space), unimix, std_range
        given = self.head.layout
        choices = (*given.categories, *[2] * given.bits)  # A bit is mixed and masked as any choice.
        self._layout = layout = dataclasses.replace(given, categories=choices, bits=0)
        self._runs = [(len(list(run)), size) for size, run in itertools.groupby(choices)]
        self._one_hot = Encoder(spaces.MultiDiscrete(list(choices))) if choices else None
        self.mask_size, self.action_size = layout.logits, layout.logits + layout.reals
        self.network = NormedMLP(sizes, layout.width(state_dependent_std=True), gain=0.01)
        ranges = list(zip(layout.low or (), layout.high or (), strict=True))
        bounded = torch.tensor([is_bounded(*pair) for pair in ranges], dtype=torch.bool)
        limits = torch.tensor([_drawn_range(*pair) for pair in ranges], dtype=torch.float32)
        self.register_buffer("_bounded", bounded, False)
        self.register_buffer("_limits", limits.view(len(ranges), 2), False)

    def forward(self, states: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Return `[N, width]`: the logits of every choice, the means, and then the log stds."""
        layout, outputs = self._layout, self.network(states)
        logits, means, spreads = outputs.split([layout.logits, layout.reals, layout.reals], 1)
        parts = [self._mixed(logits, allowed)] if layout.logits else []
        if layout.reals:
            least, most = self.std_range
            std = least + (most - least) * (spreads + 2).sigmoid()
            parts += means.tanh().where(self._bounded, means), std.log()
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def sample(
        self,
        states: Tensor,
        allowed: Tensor | None = None,
        *,
        deterministic: bool = False,
        generator: torch.Generator | None = None,
    ) -> ops.SampledActions:
        """Draw allowed actions, or with `deterministic` take the most likely ones."""
        return ops.sample_actions(
            self(states, allowed), self._layout, deterministic=deterministic, generator=generator
        )

    def logprob_entropy(
        self, states: Tensor, draws: Tensor, allowed: Tensor | None = None
    ) -> ops.LogprobEntropy:
        """Return the log-probs `[N]` of `draws`, and the distributions' entropies `[N]`."""
        return ops.action_logprob_entropy(self(states, allowed), draws, self._layout)

    def encode(self, actions: Nested) -> Tensor:
        """Encode an env's actions `[N, ...]` as `[N, action_size]` for a world model."""
        return self._encode_draws(self.head.draws(actions))

    def _encode_draws(self, draws: Tensor) -> Tensor:
        """Encode `draws`: choices as one-hot vectors, and reals by their symlog after clipping."""
        choices, reals = draws.split([self._layout.discrete, self._layout.reals], 1)
        parts = [] if self._one_hot is None else [self._one_hot(choices)]
        if self._layout.reals:
            parts.append(symlog(reals.clamp(self._limits[:, 0], self._limits[:, 1])))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _mixed(self, logits: Tensor, allowed: Tensor | None) -> Tensor:
        # Masked before the mixing too, or a forbidden favourite would leave the rest all alike.
        logits = logits if allowed is None else logits.where(allowed, _FORBIDDEN)
        runs = logits.split([count * size for count, size in self._runs], 1)
        groups = [x.unflatten(1, shape) for x, shape in zip(runs, self._runs, strict=True)]
        if self.unimix:
            logs = [unimix(x, self.unimix).log().flatten(1) for x in groups]
        else:
            logs = [F.log_softmax(x, -1).flatten(1) for x in groups]
        logits = logs[0] if len(logs) == 1 else torch.cat(logs, 1)
        return logits if allowed is None else logits.where(allowed, _FORBIDDEN)


def _drawn_range(low: float, high: float) -> tuple[float, float]:
    if is_bounded(low, high):
        return (-1.0, 1.0) if low < high else (0.0, 0.0)
    return low if is_bounded(low, 0) else -math.inf, high if is_bounded(0, high) else math.inf
