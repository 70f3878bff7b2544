"""The targets and the loss of a team's Q-learning, on sequences `[L, N]`."""

import math

import torch.nn.functional as F
from torch import Tensor

from rl_engine import ops


def greedy_values(values: Tensor, judged: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Pick from `values [..., choices]` the allowed choice that is highest in `judged`."""
    judged = judged if allowed is None else judged.where(allowed, -math.inf)
    return values.gather(-1, judged.argmax(-1, keepdim=True))[..., 0]


def lambda_targets(
    rewards: Tensor,
    next_values: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
    mask: Tensor | None = None,
) -> Tensor:
    """The returns of Peng's Q(lambda), from the best values of the next observations.

        target = reward + gamma * ((1 - lam) * next_value + lam * target[next step])

    A time limit and the last step take the next value whole, and a termination none of it. `mask`
    is false for the steps that pad the end of a sequence, which get 0.
    """
    # GAE's returns are the same sum, if each step's own value is the next value of the one before.
    ends = {"terminated": terminated, "truncated": truncated, "mask": mask}
    next_values = next_values.detach().masked_fill(terminated, 0.0)
    values = F.pad(next_values[:-1], (0, 0, 1, 0))
    return ops.gae(
        rewards, values, dim=0, gamma=gamma, lam=lam, next_values=next_values, **ends
    ).returns


def sequence_loss(
    values: Tensor,
    targets: Tensor,
    mask: Tensor,
    *,
    huber: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """The mean squared error, or Huber's loss, over `mask`. `weights [N]` come from replay."""
    errors = (values - targets.detach()).where(mask, 0.0)
    losses = (
        F.huber_loss(errors, errors.new_zeros(errors.shape), reduction="none")
        if huber
        else errors.square()
    )
    return (losses if weights is None else losses * weights).sum() / mask.sum().clamp(min=1)
