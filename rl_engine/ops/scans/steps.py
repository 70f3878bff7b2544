"""What the scan kernels of every back end take."""

from typing import NamedTuple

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
