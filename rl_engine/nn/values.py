"""Value heads (a number, a categorical distribution or quantiles), and the loss of each."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import guard, refuse_second_order, refuse_transforms
from rl_engine.settings import Needs, Settings

_FIRST_RANGE = -100.0, 100.0  # of a grid that widens itself
_CHECK_EVERY = 200  # losses; looking at a target on a GPU waits for the device
_MOST_CLIPPED = 0.2  # the share of the targets
_MOST_LOST = 0.005  # their mean distance beyond the range, as a share of its width


@dataclass(frozen=True, kw_only=True)
class ValueConfig(Settings):
    """The settings of a critic's value head."""

    value_head: Literal["scalar", "categorical", "quantile"] = "scalar"
    """One number, or the distribution of the return: on a grid (C51), or as quantiles."""
    atoms: Annotated[int, Needs("value_head", "categorical", "quantile")] = 51
    """The number of points on the categorical grid, or of quantiles."""
    value_range: Annotated[tuple[float, float] | None, Needs("value_head", "categorical")] = None
    """The grid's ends, after any scaling of the rewards. By default it widens from -100 and 100."""
    discount_heads: int = 1
    """The number of value heads. Each has its own discount, and their mix is hyperbolic."""
    hyperbolic_k: Annotated[float, Needs("discount_heads")] = 0.02
    """Several discount heads weigh a reward t steps away by gamma^t / (1 + k t)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(2, "atoms")
        self._require("discount_heads", 1 <= self.discount_heads <= 100, "from 1 to 100")
        self._above(0, "hyperbolic_k")
        low, high = self.value_range or (0, 1)
        self._require("value_range", low < high, "in order")


def td_loss(
    values: Tensor, targets: Tensor, *, huber: bool = False, weights: Tensor | None = None
) -> Tensor:
    """Return the mean squared error, or Huber's loss, with each error times its replay weight."""
    check.floating("values", values)
    for name, x in (("targets", targets), ("weights", weights)):
        if x is not None:
            check.floating(name, x, values.shape, values.device)
    losses = _errors(values, targets.detach(), huber)
    return (losses if weights is None else losses * weights.detach()).mean()


def project_distribution(
    locations: Tensor, probs: Tensor | None, *, low: float, high: float, atoms: int
) -> Tensor:
    """Project point masses `[..., J]` onto an even grid `[..., atoms]` from `low` to `high`.

    Each mass is shared between its two neighbours (Bellemare et al., 2017). Without `probs`, the
    masses are equal.
    """
    check.floating("locations", locations)
    atoms = check.integer("atoms", atoms, 2)
    high = check.number("high", high, check.number("low", low), above=True)
    if probs is None:
        probs = torch.full_like(locations, 1 / locations.shape[-1])
    check.floating("probs", probs, locations.shape, locations.device)
    place = (locations.clamp(low, high) - low) * ((atoms - 1) / (high - low))
    below = place.nan_to_num(0.0).floor().clamp(max=atoms - 2)
    upper = probs * (place - below).clamp(max=1)
    grid = locations.new_zeros((*locations.shape[:-1], atoms))
    return grid.scatter_add(-1, below.long(), probs - upper).scatter_add(
        -1, below.long() + 1, upper
    )


def categorical_loss(
    logits: Tensor, locations: Tensor, probs: Tensor | None = None, *, low: float, high: float
) -> Tensor:
    """Return the cross-entropy `[...]` of `logits [..., atoms]` to projected `[..., J]` masses."""
    check.floating("logits", logits)
    with torch.no_grad():
        target = project_distribution(locations, probs, low=low, high=high, atoms=logits.shape[-1])
    return -(target * logits.log_softmax(-1)).sum(-1)


def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return the quantile Huber loss `[...]` of `quantiles [..., K]` to `targets [..., J]`.

    Quantile `i` is at the level `(i + 0.5) / K`, and the loss is the mean over all K x J pairs
    (Dabney et al., 2018).
    """
    check.floating("quantiles", quantiles)
    check.floating("targets", targets, device=quantiles.device)
    refuse_transforms("quantile_loss", quantiles)
    loss = _QuantileLoss.apply(quantiles, targets.detach())
    return guard(loss, quantiles, first_order="quantile_loss")


class _QuantileLoss(torch.autograd.Function):
    """The quantile loss. It reduces the gradient at once, so as not to keep the K x J pairs."""

    @staticmethod
    def forward(ctx: Any, quantiles: Tensor, targets: Tensor) -> Tensor:
        count, pairs = quantiles.shape[-1], quantiles.shape[-1] * targets.shape[-1]
        levels = (torch.arange(count, device=quantiles.device, dtype=quantiles.dtype) + 0.5) / count
        errors = targets[..., None, :] - quantiles[..., None]
        held = errors.clamp(-1.0, 1.0)
        # |level - 1{error < 0}| * held = held / 2 + (level - 1/2) * |held|
        slopes = held.abs().mul_((levels - 0.5)[:, None]).add_(held, alpha=0.5)
        ctx.save_for_backward(slopes.sum(-1) / -pairs)
        return errors.sub_(held, alpha=0.5).mul_(slopes).sum((-2, -1)) / pairs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        refuse_second_order("quantile_loss", upstream)
        return ctx.saved_tensors[0] * upstream[..., None], None


class ReturnDistribution(NamedTuple):
    """A distribution of the return for each row and discount head, as point masses `[N, G, J]`."""

    locations: Tensor
    probs: Tensor | None = None
    """None means equal probabilities."""

    @property
    def means(self) -> Tensor:
        return (
            self.locations.mean(-1) if self.probs is None else (self.locations * self.probs).sum(-1)
        )


class RangeCheck:
    """Stops a run whose targets a fixed grid from `low` to `high` clips often, or by much."""

    def __init__(self, low: float, high: float, name: str, advice: str) -> None:
        """`name` and `advice` are for the message."""
        self._low, self._high, self._name, self._advice = low, high, name, advice
        self._sums: Any = 0.0
        self._count = 0

    def add(self, *targets: Tensor) -> None:
        """Count one batch's targets. Raises `UserError` if the latest batches were clipped."""
        low, high = self._low, self._high
        for x in targets:
            lost = (x - x.clamp(low, high)).abs().nan_to_num(0.0, 0.0) / (high - low)
            self._sums = self._sums + torch.stack([lost > 1e-3, lost]).flatten(1).mean(1)
        self._count += 1
        if self._count < _CHECK_EVERY:
            return
        share, mean_lost = (self._sums / self._count).tolist()
        self._sums, self._count = 0.0, 0
        if share > _MOST_CLIPPED or mean_lost > _MOST_LOST:
            raise UserError(
                f"{share:.1%} of the critic's targets lie outside {self._name} ({low:g} to "
                f"{high:g}), so its values would be wrong. {self._advice}"
            )


@fast_paths_skip("means", "combine", "backup", "loss")
class ValueHead(nn.Module):
    """Reads a critic's outputs `[..., G, K]`: K numbers for each of G discounts. It has no weights.

    With no `value_range`, a categorical head multiplies its grid by `stretch`, which `loss` raises
    whenever a target reaches beyond the grid. That scales all values alike, keeping their order.

    Hyperbolic discounting (Fedus et al., 2019) rests on `1 / (1 + k t)` being the mean of `x^(k t)`
    over x from 0 to 1. The heads are the points of a Gauss-Legendre rule for that integral.
    """

    shares: Tensor
    grid: Tensor
    stretch: Tensor

    def __init__(self, config: ValueConfig, gamma: float, *, huber: bool = False) -> None:
        super().__init__()
        self.kind, self._huber = config.value_head, huber
        self._low, self._high = config.value_range or _FIRST_RANGE
        self._widens = self.kind == "categorical" and config.value_range is None
        advice = "Leave value_range unset, so that the grid widens as needed, or give a wider one"
        self._range_check = RangeCheck(self._low, self._high, "value_range", advice)
        self.shape = config.discount_heads, 1 if self.kind == "scalar" else config.atoms
        self.width = self.shape[0] * self.shape[1]
        self.gammas: tuple[float, ...] = (gamma,)
        shares = np.ones(1)
        if config.discount_heads > 1:
            points, doubled = np.polynomial.legendre.leggauss(config.discount_heads)
            self.gammas = tuple((gamma * ((points + 1) / 2) ** config.hyperbolic_k).tolist())
            shares = doubled / 2
        self.register_buffer("shares", torch.tensor(shares, dtype=torch.float32), False)
        grid = torch.linspace(self._low, self._high, config.atoms, dtype=torch.float32)
        self.register_buffer("grid", grid, False)
        self.register_buffer("stretch", torch.ones((), dtype=torch.float32), self._widens)

    def means(self, outputs: Tensor) -> Tensor:
        """Return the expected values `[..., G]` of `outputs [..., G, K]`."""
        if self.kind == "scalar":
            return outputs.squeeze(-1)
        return outputs.mean(-1) if self.kind == "quantile" else outputs.softmax(-1) @ self._atoms

    def combine(self, means: Tensor) -> Tensor:
        """Combine the discount heads' `[..., G]` into the value `[...]` that the agent acts on."""
        return means.squeeze(-1) if self.shape[0] == 1 else means @ self.shares

    def backup(self, outputs: Tensor, rewards: Tensor, discounts: Tensor) -> ReturnDistribution:
        """Return the distribution of `rewards + discounts * value`. Both are `[N]` or `[N, G]`."""
        rewards, discounts = (x.view(len(x), -1, 1) for x in (rewards, discounts))
        if self.kind != "categorical":
            return ReturnDistribution(torch.addcmul(rewards, discounts, outputs))
        return ReturnDistribution(
            (rewards + discounts * self._atoms).expand_as(outputs), outputs.softmax(-1)
        )

    def loss(self, outputs: Tensor, target: ReturnDistribution) -> Tensor:
        """Return the losses `[..., N]` of `outputs [..., N, G, K]`, averaged over the discounts."""
        if self.kind == "scalar":
            losses = _errors(outputs, target.locations.expand_as(outputs), self._huber).squeeze(-1)
        elif self.kind == "quantile":
            losses = quantile_loss(outputs, target.locations)
        else:
            locations, probs = self._on_grid(target)
            losses = categorical_loss(outputs, locations, probs, low=self._low, high=self._high)
        return losses.squeeze(-1) if self.shape[0] == 1 else losses.mean(-1)

    @property
    def _atoms(self) -> Tensor:
        return self.grid * self.stretch if self._widens else self.grid

    @torch.no_grad()
    def _on_grid(self, target: ReturnDistribution) -> ReturnDistribution:
        """Return `target` in the units of `grid`, after widening the grid or checking the fit."""
        if not self._widens:
            self._range_check.add(target.means)
            return target
        # The grid grows by the most that clipping would take from any row. So it covers a single
        # return at once, and a distribution's tail only as fast as that tail has weight.
        beyond = (target.locations.abs() / self._high - self.stretch).clamp_(min=0)
        self.stretch.add_(
            ReturnDistribution(beyond, target.probs).means.nan_to_num(0.0, 0.0).amax()
        )
        return ReturnDistribution(target.locations / self.stretch, target.probs)


def _errors(values: Tensor, targets: Tensor, huber: bool) -> Tensor:
    return (F.huber_loss if huber else F.mse_loss)(values, targets, reduction="none")


_OUTLIER = 1e6  # times the usual size of a return
_LEAST_VARIANCE = 1e-2  # Equal returns would otherwise magnify the critic's noise without bound.


class ValueNorm(nn.Module):
    """Standardises returns, so that a critic learns at one scale whatever the rewards.

    It keeps their running mean and variance, in which each update counts `decay` times as much as
    the next. They start at 0 and 1.
    """

    mean: Tensor
    var: Tensor
    weight: Tensor

    def __init__(self, decay: float = 0.99) -> None:
        super().__init__()
        self.decay = decay
        for name, value in (("mean", 0.0), ("var", 1.0), ("weight", 0.0)):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    @torch.no_grad()
    def update(self, returns: Tensor, mask: Tensor | None = None) -> None:
        returns = returns if mask is None else returns[mask]
        if returns.numel():
            self._refuse_outlier(returns)
            var, mean = torch.var_mean(returns.double(), correction=0)
            share, gap = 1 / self.weight.mul_(self.decay).add_(1), mean - self.mean
            self.mean += share * gap
            self.var.add_(share * gap * gap).lerp_(var, share)

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.mean.float()) / self._deviation

    def denormalize(self, values: Tensor) -> Tensor:
        return values * self._deviation + self.mean.float()

    def _refuse_outlier(self, returns: Tensor) -> None:
        """Raise on a huge return, which would stay in the variance for the whole run."""
        sizes = returns.double().abs()
        usual = (self.var + self.mean.square()).sqrt().where(self.weight > 0, sizes.median())
        if _OUTLIER * (usual + 1) < sizes.max() < torch.inf:  # The update names an infinite one.
            raise UserError(
                f"a return of {float(sizes.max()):.3g}, where {float(usual):.3g} is usual, would "
                "ruin the critic's scale. Fix the env's reward, or use --normalize-rewards or "
                "--reward-clip"
            )

    @property
    def _deviation(self) -> Tensor:
        return self.var.clamp(min=_LEAST_VARIANCE).sqrt().float()
