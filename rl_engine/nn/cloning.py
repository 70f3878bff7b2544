"""Turns recorded actions and a teacher's outputs into targets for a policy's head."""

import math

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.nested import Nested
from rl_engine.nn.head import ActionHead

# Under tanh, an action on its bound lies at infinity. It is taken to be this close to the bound.
_EDGE = 0.995
_LEAST_LOG_STD = -5.0  # With exact targets the likelihood has no maximum, so the std has a floor.


def recorded_draws(head: ActionHead, actions: Nested) -> Tensor:
    """Like `head.draws`, for actions that another policy chose, which may lie on a bound."""
    draws, layout = head.draws(actions), head.layout
    if layout.squash and layout.reals:
        draws[:, layout.discrete :].clamp_(-math.atanh(_EDGE), math.atanh(_EDGE))
    return draws


def floor_std(head: ActionHead) -> None:
    if head.log_std is not None:
        head.log_std.data.clamp_(min=_LEAST_LOG_STD)


def taught_outputs(
    head: ActionHead, outputs: Tensor, student: ops.ActionLayout, temperature: float
) -> Tensor:
    """Convert a teacher's outputs `[N, width]` to the `student`'s form, for `distillation_loss`.

    If just one of the two has tanh, the Gaussian is moved to the student's side of it. Its
    likeliest action stays the same, and its std is half the distance between its moved ends.
    """
    layout = head.layout
    logits, means = outputs[:, : layout.logits], outputs[:, layout.logits : layout.width()]
    if not layout.reals:
        return logits / temperature
    log_std = outputs[:, layout.width() : head.width] if head.log_std is None else head.log_std
    std = log_std.clamp(max=2.0).exp().expand_as(means) * math.sqrt(temperature)
    if layout.squash != student.squash:
        points = torch.stack([means - std, means, means + std])
        low, means, high = points.tanh() if layout.squash else points.clamp(-_EDGE, _EDGE).atanh()
        # atanh only stretches, so a narrower result comes from the clipping.
        std = (high - low) / 2 if layout.squash else std.maximum((high - low) / 2)
    return torch.cat([logits / temperature, means, std.log().clamp(min=_LEAST_LOG_STD)], 1)
