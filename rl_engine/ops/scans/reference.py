"""The PyTorch path, which defines the scans. It takes log T passes rather than T Python steps."""

from typing import NamedTuple

import torch
from torch import Tensor


class Steps(NamedTuple):
    """Two-dimensional tensors of one shape and any strides. `log_ratios` selects V-trace."""

    rewards: Tensor
    values: Tensor
    next_values: Tensor | None
    discounts: Tensor | None
    log_ratios: Tensor | None
    terminated: Tensor | None
    truncated: Tensor | None
    mask: Tensor | None


class Trace(NamedTuple):
    dim: int  # time: 0 or 1
    gamma: float  # unused when there are per-step discounts
    lam: float
    rho_clip: float
    c_clip: float


def scan(steps: Steps, trace: Trace, advantages: Tensor, returns: Tensor) -> None:
    if steps.rewards.numel() == 0:
        return
    dim, values, mask = trace.dim, steps.values, steps.mask
    gamma = torch.full_like(values, trace.gamma) if steps.discounts is None else steps.discounts

    next_values = steps.next_values
    if next_values is None:
        carried = values
        if mask is not None:  # A hidden step passes on the value that follows it.
            carried = _recur(values.where(mask, 0.0), (~mask).to(values.dtype), dim)
        next_values = _later(carried, 1, dim)
    if steps.terminated is not None:
        next_values = next_values.masked_fill(steps.terminated, 0.0)
    delta = steps.rewards + gamma * next_values - values

    onward = gamma
    for ended in (steps.terminated, steps.truncated):
        if ended is not None:
            onward = onward.masked_fill(ended, 0.0)
    term, decay = delta, onward * trace.lam
    if steps.log_ratios is not None:
        ratio = steps.log_ratios.exp()
        rho = ratio.clamp(max=trace.rho_clip)
        term, decay = rho * delta, decay * ratio.clamp(max=trace.c_clip)
    if mask is not None:
        term, decay = term.where(mask, 0.0), decay.where(mask, 1.0)

    excess = _recur(term, decay, dim)
    advantages.copy_(
        excess
        if steps.log_ratios is None
        else rho * (delta + _times(onward, _later(excess, 1, dim)))
    )
    returns.copy_(excess + values)
    if mask is not None:
        advantages.masked_fill_(~mask, 0.0)
        returns.masked_fill_(~mask, 0.0)


def _later(x: Tensor, steps: int, dim: int) -> Tensor:
    """`x[t + steps]`, and 0 past the end."""
    padding = (0, steps) if dim == 1 else (0, 0, 0, steps)
    return torch.nn.functional.pad(x, padding).narrow(dim, steps, x.shape[dim])


def _times(factor: Tensor, x: Tensor) -> Tensor:
    """A product in which a factor of 0 stops a NaN, so one episode cannot spoil another."""
    return (factor * x).masked_fill_(factor == 0, 0.0)


def _recur(term: Tensor, decay: Tensor, dim: int) -> Tensor:
    """Solves `x[t] = term[t] + decay[t] * x[t + 1]`, doubling the span covered at each pass."""
    span = 1
    while span < term.shape[dim]:
        term = term + _times(decay, _later(term, span, dim))
        decay = _times(decay, _later(decay, span, dim))
        span *= 2
    return term
