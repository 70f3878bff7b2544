"""The action distributions in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_engine.ops.actions.layout import ActionLayout, bounds

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def logprob_entropy(
    outputs: Tensor,
    draws: Tensor,
    layout: ActionLayout,
    log_std: Tensor | None,
    allowed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    logprobs, entropies, part = [], [], 0
    for logs in _choices(outputs, layout, allowed):
        drawn = draws[:, part : part + logs.shape[1]]
        index = drawn.nan_to_num(0.0).clamp(0, logs.shape[2] - 1).long()
        picked = logs.gather(2, index[..., None])[..., 0]
        logprobs.append(picked.where(index == drawn, math.nan))
        entropies.append(-(logs.exp() * logs.masked_fill(logs == -math.inf, 0.0)).sum(2))
        part += logs.shape[1]
    if layout.reals:
        mean, log_std = _gaussian(outputs, layout, log_std)
        u = draws[:, part:]
        z = (u - mean) * (-log_std).exp()
        logprob, entropy = -0.5 * z * z - log_std - _HALF_LOG_2PI, log_std + 0.5 + _HALF_LOG_2PI
        if layout.squash:
            # No closed form, so it is estimated at the draw, which moves with the mean and the std.
            moved = mean + log_std.exp() * z.detach()
            logprob = logprob - _log_tanh_slope(u)
            entropy = entropy + _log_tanh_slope(u + (moved - moved.detach()))
        logprobs.append(logprob)
        entropies.append(entropy)
    return torch.cat(logprobs, 1).sum(1), torch.cat(entropies, 1).sum(1)


def sample(
    outputs: Tensor,
    layout: ActionLayout,
    log_std: Tensor | None,
    allowed: Tensor | None,
    uniform: Tensor | None,
    normal: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Samples an action for each row, or takes the likeliest if given no random numbers."""
    picks, part = [], 0
    for logs in _choices(outputs, layout, allowed):
        if uniform is None:
            picks.append(logs.argmax(2))
            continue
        # The last possible category with at most u of the probability before it.
        probs, u = logs.exp(), uniform[:, part : part + logs.shape[1], None]
        before = F.pad(probs.cumsum(2)[..., :-1], (1, 0))
        index = torch.arange(logs.shape[2], device=logs.device)
        picks.append((index * ((probs > 0) & (before <= u))).amax(2))
        part += logs.shape[1]
    choices = torch.cat(picks, 1) if picks else outputs[:, :0].long()
    controls = raw = outputs[:, :0]
    if layout.reals:
        mean, spread = _gaussian(outputs, layout, log_std)
        raw = mean.clone() if normal is None else mean + spread.exp() * normal
        controls = raw.tanh() if layout.squash else raw
        if (table := bounds(layout, outputs)) is not None:
            controls = (table[0] + table[1] * controls).clamp(table[2], table[3])
    draws = torch.cat([choices.to(outputs.dtype), raw], 1)
    return choices, controls, draws, logprob_entropy(outputs, draws, layout, log_std, allowed)[0]


def _choices(outputs: Tensor, layout: ActionLayout, allowed: Tensor | None) -> list[Tensor]:
    """Log-probs `[N, parts, categories]` for each run of choices of one size, then for the bits."""
    runs: list[list[int]] = []
    for size in layout.categories:
        if runs and runs[-1][1] == size:
            runs[-1][0] += 1
        else:
            runs.append([1, size])
    groups, at = [], 0
    for parts, size in runs:
        groups.append(outputs[:, at : at + parts * size].reshape(-1, parts, size))
        at += parts * size
    if layout.bits:
        groups.append(F.pad(outputs[:, at : layout.logits, None], (1, 0)))
    if allowed is not None and groups:
        flags = allowed.split([z.shape[1] * z.shape[2] for z in groups], 1)
        pairs = zip(groups, flags, strict=True)
        groups = [z.masked_fill(~ok.reshape(z.shape), -math.inf) for z, ok in pairs]
    return [z.log_softmax(2) for z in groups]


def _gaussian(
    outputs: Tensor, layout: ActionLayout, log_std: Tensor | None
) -> tuple[Tensor, Tensor]:
    end = layout.logits + layout.reals
    mean = outputs[:, layout.logits : end]
    return mean, outputs[:, end:].clamp(-20.0, 2.0) if log_std is None else log_std.expand_as(mean)


def _log_tanh_slope(u: Tensor) -> Tensor:
    """log(1 - tanh(u)^2), without the cancellation."""
    return 2 * (math.log(2) - u - F.softplus(-2 * u, threshold=40))
