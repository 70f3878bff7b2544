"""The fastest product of two matrices, with no gradient."""

import torch
from torch import Tensor

from rl_engine.ops.frozen_linear import frozen_linear


def product(
    a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False, alpha: float = 1.0
) -> Tensor:
    """Return `alpha * a @ b` in the dtype of `a`, written to `out`, or added to it with `add`."""
    if out is None:
        if add:
            raise ValueError("add needs the tensor `out` to add to")
        out = a.new_empty(a.shape[0], b.shape[1])
    with torch.no_grad():
        if a.dtype == b.dtype == out.dtype:
            return torch.addmm(out, a, b, beta=int(add), alpha=alpha, out=out)
        with torch.autocast(a.device.type, enabled=False):
            result = frozen_linear(a, b.T)
        return out.add_(result, alpha=alpha) if add else torch.mul(result, alpha, out=out)
