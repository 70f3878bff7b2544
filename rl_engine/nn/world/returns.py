"""The returns of imagined steps, their normalisation, and the actor's and critic's losses."""

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.nn.world.layers import TwoHot
from rl_engine.ops import checks as check


def lambda_returns(
    rewards: Tensor,
    values: Tensor,
    discounts: Tensor,
    *,
    lam: float = 0.95,
    truncated: Tensor | None = None,
) -> Tensor:
    """Return the lambda-returns `[T, B]` of steps with `values [T + 1, B]`, with no gradient.

        R[t] = rewards[t] + discounts[t] * ((1 - lam) * values[t + 1] + lam * R[t + 1])

    After the last step, and after one that is `truncated`, `R[t + 1]` is `values[t + 1]`.
    """
    check.tensor("values", values, (len(rewards) + 1, *rewards.shape[1:]))
    return ops.gae(
        rewards,
        values[:-1],
        next_values=values[1:],
        dim=0,
        gamma=discounts,
        lam=lam,
        truncated=truncated,
    ).returns


class ReturnNormalizer(nn.Module):
    """Tracks the gap between two quantiles of the returns, by which advantages are divided.

    It is at least `floor`, so that noise is not magnified while there is no reward in reach.
    """

    gap: Tensor
    _quantiles: Tensor

    def __init__(
        self, *, rate: float = 0.01, low: float = 0.05, high: float = 0.95, floor: float = 1.0
    ) -> None:
        super().__init__()
        self.rate = check.number("rate", rate, 0.0, 1.0)
        self.floor = check.number("floor", floor, 0.0)
        ends = [check.number("low", low, 0.0, 1.0), check.number("high", high, low, 1.0)]
        self.register_buffer("_quantiles", torch.tensor(ends, dtype=torch.float32), False)
        self.register_buffer("gap", torch.zeros((), dtype=torch.float32))

    @property
    def scale(self) -> Tensor:
        return self.gap.clamp(min=self.floor)

    def update(self, returns: Tensor) -> Tensor:
        """Move towards the gap in `returns`, ignoring any NaN, and return the new `scale`."""
        low, high = returns.detach().to(self.gap.dtype).nanquantile(self._quantiles)
        moved = self.gap.lerp(high - low, self.rate)
        self.gap.copy_(moved.where(moved.isfinite(), self.gap))
        return self.scale


def actor_loss(
    logprobs: Tensor,
    entropy: Tensor,
    advantages: Tensor,
    weights: Tensor,
    *,
    entropy_coef: float = 3e-4,
) -> Tensor:
    """Return the mean of `-weights * (logprobs * advantages + entropy_coef * entropy)`.

    All have one shape. `weights` is how far each step is discounted, ends included. It and
    `advantages` get no gradient.
    """
    for name, x in {"entropy": entropy, "advantages": advantages, "weights": weights}.items():
        check.tensor(name, x, logprobs.shape)
    return -(weights.detach() * (logprobs * advantages.detach() + entropy_coef * entropy)).mean()


def critic_loss(
    logits: Tensor,
    returns: Tensor,
    slow_values: Tensor,
    weights: Tensor,
    two_hot: TwoHot,
    *,
    slow_coef: float = 1.0,
) -> Tensor:
    """Return the critic's loss, a weighted mean of two-hot losses.

    It is the loss to `returns`, plus `slow_coef` times the loss to the `slow_values` of a moving
    average of the critic. Only `logits [..., bins]` gets a gradient.
    """
    for name, x in {"returns": returns, "slow_values": slow_values, "weights": weights}.items():
        check.tensor(name, x, logits.shape[:-1])
    target = two_hot.encode(returns).add_(two_hot.encode(slow_values), alpha=slow_coef)
    return -(weights.detach() * (target * logits.log_softmax(-1)).sum(-1)).mean()
