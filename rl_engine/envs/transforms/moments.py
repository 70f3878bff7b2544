"""A running mean and variance. On the CPU, csrc/envs/moments.cpp updates the same tensors."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.backends import extension, selection
from rl_engine.errors import UserError

_OUTLIER = 1e4  # times the usual size of a value; as in csrc/envs/moments.cpp
_SPIKE = 300.0  # the same, for the first few of a feature that varies
_MAX_SPIKES = 3
_VARIES = 1e-12
_LONG_BATCH = 20


class Moments:
    """The running mean and variance of [B, *shape] batches, in float64. They start at 0 and 1.

    One huge value would stay in the variance for good, and flatten every later one. So an outlier,
    which lies over 10,000 times `sqrt(1 + var + mean^2)` from the mean, counts as a value ten
    deviations from it. If such values keep coming, the variance grows until they are ordinary.

    With `spikes`, so does a value over 300 times that size from the mean. It may be a true rare
    event, so this holds only for the first three batches that have one. It never holds for a sparse
    feature, which begins constant or often 0, or is later 0 in a whole batch: a contact force leaps
    by thousands in ordinary runs.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device, spikes: bool = False) -> None:
        self.mean = torch.zeros(shape, dtype=torch.float64, device=device)
        self.var, self.count = torch.ones_like(self.mean), self.mean.new_zeros(())
        self.warming_up = True
        """Whether `warm_up` must still be called with each batch."""
        self._spikes = torch.zeros_like(self.mean) if spikes else None
        """For each feature, the number of batches in which a spike was replaced; 3 if sparse."""
        self._batches = 0
        self._peak = torch.zeros_like(self.mean)  # the largest square in the first two batches

    def warm_up(self, x: Tensor) -> Tensor | None:
        """Look for outliers in the first batches. Call it before each merge while `warming_up`.

        The first two have too little history to be compared with, as a feature may begin at 0 and
        then be large. So they are compared with the third: a feature whose values were outliers
        beside `x` takes the moments of `x`. That call returns which features did.
        """
        self._batches += 1
        if self._batches < 3:
            self._peak = torch.maximum(self._peak, x.double().square().amax(0))
            return None
        # Rows that were not counted put off the time from which the native scaler finds outliers.
        self.warming_up, x = x.is_cpu and bool(self.count <= len(x)), x.double()
        usual = 1 + x.square().amax(0)
        distorted = self.var + self.mean.square() > _OUTLIER**2 * usual
        if self._spikes is not None:
            sparse = (self.var <= _VARIES) | (10 * (x == 0).sum(0) >= len(x))
            self._spikes.masked_fill_(sparse, _MAX_SPIKES)
            # A peak that was replaced or not counted is not in the sum of the squares.
            peak = self._peak.minimum(2 * self.count * (self.var + self.mean.square()))
            spiked = (peak > _SPIKE**2 * usual) & (self._spikes < _MAX_SPIKES)
            self._spikes += spiked
            self._peak, distorted = torch.zeros_like(peak), distorted | spiked
        var, mean = torch.var_mean(x, 0, correction=0)
        self.mean.copy_(mean.where(distorted, self.mean))
        self.var.copy_(var.where(distorted, self.var))
        return distorted

    def update(self, x: Tensor, counted: Tensor | None = None) -> None:
        """Learn from the rows of `x`, or from those that the [B] bool `counted` marks."""
        if self.warming_up:
            self.warm_up(x)
        self.merge(x, counted)

    def merge(self, x: Tensor, counted: Tensor | None = None) -> Tensor:
        """Merge in a batch (Chan et al.), and return it in float64 with its outliers replaced."""
        x = self._without_outliers(x.double(), counted)
        added: Any = len(x)
        if counted is None:
            var, mean = torch.var_mean(x, 0, correction=0)
        else:
            rows, added = counted.view(-1, *[1] * self.mean.ndim), counted.sum()
            divisor = added.clamp(min=1)
            mean = x.where(rows, 0).sum(0) / divisor
            var = (x - mean).where(rows, 0).square().sum(0) / divisor
        if self._spikes is not None and not self.warming_up:
            self._spikes.masked_fill_((mean == 0) & (var == 0) & (added > 0), _MAX_SPIKES)
        self.count += added
        weight, gap = added / self.count.clamp(min=1), mean - self.mean
        self.mean.addcmul_(weight, gap)
        self.var.addcmul_(weight * gap, gap).lerp_(var, weight)
        return x

    def _without_outliers(self, x: Tensor, counted: Tensor | None) -> Tensor:
        if self.warming_up:
            return _without_outlier_rows(x, spikes=self._spikes is not None)
        gap, usual = x - self.mean, (self.var + 1).addcmul_(self.mean, self.mean)
        far = (gap.square() > _OUTLIER**2 * usual) & (self.count > 0)
        if self._spikes is not None:
            replaces = (self._spikes < _MAX_SPIKES) & (self.var > _VARIES) & (self.count > 0)
            spiked = (gap.square() > _SPIKE**2 * usual) & replaces
            if counted is not None:
                spiked &= counted.view(-1, *[1] * self.mean.ndim)
            self._spikes += spiked.any(0)
            far |= spiked
        reach = torch.where(self.var > 1e-8, 100 * self.var, usual).sqrt_()
        return torch.where(far, self.mean.addcmul(reach, gap.sign()), x)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the mean, variance and count, which processes can share."""
        return {"mean": self.mean.clone(), "var": self.var.clone(), "count": self.count.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in ("mean", "var", "count"):
            own, saved = getattr(self, name), torch.as_tensor(state[name])
            if own.shape != saved.shape:
                raise UserError(
                    f"the normaliser's saved {name} has shape {list(saved.shape)}, and the env "
                    f"needs {list(own.shape)}"
                )
            own.copy_(saved)
        count = torch.as_tensor(state["count"])
        self.warming_up, self._batches = count.is_cpu and not count, 0
        self._peak = torch.zeros_like(self.mean)

    def save(self) -> dict[str, Tensor]:
        """Return `state_dict` with the spike counts, which processes do not share."""
        spikes = {} if self._spikes is None else {"forgiven": self._spikes.clone()}
        return self.state_dict() | spikes

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` gave."""
        self.load_state_dict(state)
        if self._spikes is not None:
            self._spikes.copy_(torch.as_tensor(state.get("forgiven", 0)))

    def arrays(self, **more: Tensor) -> dict[str, np.ndarray]:
        """Return NumPy views of the statistics and of `more`, for a native scaler to hold."""
        tensors = {"mean": self.mean, "var": self.var, "count": self.count} | more
        if self._spikes is not None:
            tensors["forgiven"] = self._spikes
        return {name: x.numpy() for name, x in tensors.items()}


def _without_outlier_rows(x: Tensor, spikes: bool) -> Tensor:
    """Replace the outliers of a long early batch, such as a dataset's, judged by its own rows."""
    if len(x) < _LONG_BATCH:
        return x
    sizes = x.abs()
    usual = sizes.sort(0).values[len(x) * 9 // 10]
    far = sizes > _OUTLIER * (1 + usual)
    if spikes:
        spiked = (sizes > _SPIKE * (1 + usual)) & (usual > 0)
        far |= spiked & (spiked.sum(0) <= _MAX_SPIKES)
    return torch.where(far, usual * x.sign(), x)


def inverse_deviation(var: Tensor) -> Tensor:
    """Return `1 / sqrt(var + 1e-8)` in float32."""
    return (1 / (var + 1e-8).sqrt()).float()


def extension_for(device: torch.device) -> ModuleType | None:
    """Return the C++ extension, if its scalers may be used on this device."""
    return extension.module if device.type == "cpu" and selection.forced() != "torch" else None


def as_contiguous(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Return `x` in a form that a native scaler can read by its address."""
    if x.dtype is dtype and x.shape == shape and x.is_cpu and x.is_contiguous():
        return x
    if x.shape != shape:
        raise UserError(f"the env gave a tensor of shape {list(x.shape)}, not {list(shape)}")
    return torch.empty(shape, dtype=dtype).copy_(x)
