"""The arguments and results of every back end's row kernels. All per-row tensors are flat."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check


class LogitTransform(NamedTuple):
    """The temperature, scale and soft cap, as a function from logits `x` to logits `z`.

    `z = gain * x`, or `z = gain * tanh(squash * x)` when `squash` is not 0.
    """

    gain: float
    squash: float

    @property
    def slope(self) -> float:
        """The largest `dz / dx`."""
        return self.gain * (self.squash or 1.0)


def bounded(gain: float) -> float:
    """Limits a gain to what fp32 can hold, so that `0 * gain` at a row's maximum stays 0."""
    return min(max(gain, 1e-30), 1e38)


def make_transform(temperature: float, scale: float, softcap: float | None) -> LogitTransform:
    temperature = check.number("temperature", temperature, 0.0, above=True)
    scale = check.number("scale", scale, 0.0, above=True)
    if softcap is None:
        return LogitTransform(bounded(scale / temperature), 0.0)
    softcap = check.number("softcap", softcap, 0.0, above=True)
    return LogitTransform(bounded(softcap / temperature), scale / softcap)


class TokenTargets(NamedTuple):
    tokens: Tensor
    mask: Tensor | None


def make_targets(tokens: Tensor, mask: Tensor | None, rows: Tensor, vocab: int) -> TokenTargets:
    """Checks `tokens` and `mask` against the leading dimensions of `rows`."""
    mask = check.flags("mask", mask, rows.shape[:-1], rows.device)
    tokens = check.tokens(tokens, rows.shape[:-1], rows.device, vocab, mask)
    return TokenTargets(tokens.view(-1), None if mask is None else mask.contiguous().view(-1))


class RowStats(NamedTuple):
    """A row's results, and the softmax's two constants for the backward pass.

    With `y = z / gain`: `log p = gain * (y - peak) - log_sum`. The two stay apart because their
    sum would round `log_sum` away beside large logits.
    """

    logprobs: Tensor
    entropy: Tensor
    peak: Tensor
    log_sum: Tensor


def empty_stats(tokens: Tensor, dtype: torch.dtype) -> RowStats:
    return RowStats(*[torch.empty_like(tokens, dtype=dtype) for _ in range(4)])
