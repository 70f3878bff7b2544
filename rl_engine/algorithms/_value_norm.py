"""Value normalisation: a critic learns standardised returns, whatever the scale of the rewards."""

import torch
from torch import Tensor, nn

from rl_engine.errors import UserError

_OUTLIER = 1e6  # times the usual size of a return
_LEAST_VARIANCE = 1e-2  # Equal returns would otherwise magnify the critic's noise without bound.


class ValueNorm(nn.Module):
    """The mean and variance of the returns, in which each update counts `decay` times as much as
    the next. Before the first they are 0 and 1."""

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
        """One would stay in the variance, and in every value read with it, for the whole run."""
        sizes = returns.double().abs()
        usual = (self.var + self.mean.square()).sqrt().where(self.weight > 0, sizes.median())
        if _OUTLIER * (usual + 1) < sizes.max() < torch.inf:  # The update names an infinite one.
            raise UserError(
                f"a return of {float(sizes.max()):.3g}, where {float(usual):.3g} is usual, would "
                "ruin the critic's scale. Mend the env's reward, or use --normalize-rewards or "
                "--reward-clip"
            )

    @property
    def _deviation(self) -> Tensor:
        return self.var.clamp(min=_LEAST_VARIANCE).sqrt().float()
