"""Advantages of samples against the other samples of their prompt."""

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check


def group_advantages(
    rewards: Tensor, *, baseline: str = "mean", scale: str = "group", eps: float = 1e-6
) -> Tensor:
    """Centres and scales `rewards` `[groups, samples]`.

    `baseline` is the group's `"mean"`, or that of the others (`"leave_one_out"`). `scale` divides
    by `std + eps` of the `"group"` or the `"batch"` (n - 1, over the raw rewards), or is `"none"`.
    NaN marks an unscored sample: it gets 0 and moves no other. So does a whole group whose scores
    are equal or fewer than two.
    """
    check.floating("rewards", rewards)
    if rewards.ndim != 2:
        raise ValueError(f"rewards must have shape [groups, samples]; got {list(rewards.shape)}")
    check.one_of("baseline", baseline, ("mean", "leave_one_out"))
    check.one_of("scale", scale, ("group", "batch", "none"))
    eps = check.number("eps", eps, 0.0)
    if check.readable(rewards) and rewards.isinf().any():
        raise ValueError("rewards must be finite, or NaN for unscored; got an infinity")
    dtype = check.result_dtype(rewards)
    select("group_advantages", ("torch",), rewards.device, dtype)
    if rewards.numel() == 0:
        return torch.zeros_like(rewards, dtype=dtype)

    # In float64 where there is one: close rewards cancel in the mean, and the std magnifies that.
    rewards = rewards.detach().to(dtype if rewards.is_mps else torch.float64)
    scored = ~rewards.isnan()
    advantages, std = _centre(rewards)
    if baseline == "leave_one_out":
        count = scored.sum(1, keepdim=True)
        advantages = advantages * count / (count - 1).clamp(min=1)
    if scale != "none":
        advantages = advantages / (
            eps + (std if scale == "group" else _centre(rewards.reshape(1, -1))[1])
        )
    highest = rewards.where(scored, -torch.inf).amax(1, keepdim=True)
    lowest = rewards.where(scored, torch.inf).amin(1, keepdim=True)
    return advantages.where(scored & (highest > lowest), 0.0).to(dtype)


def _centre(rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Subtracts each row's mean, and also returns the row's sample std. Both ignore NaN."""
    centred = rewards - rewards.nanmean(1, keepdim=True)
    count = (~rewards.isnan()).sum(1, keepdim=True)
    return centred, (centred.square().nansum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
