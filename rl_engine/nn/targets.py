"""Moving a target network towards the one that learns."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl_engine.ops import checks as check

Weights = nn.Module | Iterable[Tensor]


@torch.no_grad()
def soft_update(target: Weights, source: Weights, tau: float) -> None:
    """`target += tau * (source - target)`, for two modules or two lists of tensors.

    A module's buffers, such as batch norm's statistics, are copied.
    """
    tau = check.number("tau", tau, 0.0, 1.0)
    if isinstance(target, nn.Module) and isinstance(source, nn.Module):
        soft_update(target.parameters(), source.parameters(), tau)
        soft_update(target.buffers(), source.buffers(), 1.0)
        return
    targets, sources = (
        list(x.parameters() if isinstance(x, nn.Module) else x) for x in (target, source)
    )
    shapes = [[tuple(x.shape) for x in side] for side in (targets, sources)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"target and source must have the same shapes; got {shapes[0]} and {shapes[1]}"
        )
    move(targets, sources, tau)


def hard_update(target: Weights, source: Weights) -> None:
    """Copies `source` into `target`."""
    soft_update(target, source, 1.0)


def move(targets: list[Tensor], sources: list[Tensor], tau: float) -> None:
    """`soft_update` with no checks, and with gradients already off."""
    if targets and tau == 1:
        torch._foreach_copy_(targets, sources)
    elif targets:
        torch._foreach_lerp_(targets, sources, tau)
