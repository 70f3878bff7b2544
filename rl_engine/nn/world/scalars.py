"""Predicting numbers whose scale is not known beforehand."""

import torch
from torch import Tensor, nn

from rl_engine.ops import checks as check


def symlog(x: Tensor) -> Tensor:
    """`sign(x) log(1 + |x|)`, with a slope of 1 at 0."""
    sign = torch.where(x < 0, -1, 1)
    return sign * (sign * x).log1p()


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    sign = torch.where(x < 0, -1, 1)
    return sign * (sign * x).expm1()


class TwoHot(nn.Module):
    """A number as a distribution over the bins `symexp(linspace(-limit, limit, bins))`.

    The loss's gradient is bounded whatever the target, and the mean is unbiased within the bins.
    """

    bins: Tensor

    def __init__(self, bins: int = 255, limit: float = 20.0) -> None:
        super().__init__()
        count, limit = check.integer("bins", bins, 2), check.number("limit", limit, 1e-3, 80.0)
        # Counted from the middle, so that each bin is exactly minus its mirror image.
        places = torch.arange(count, dtype=torch.float64) - (count - 1) / 2
        self.register_buffer("bins", symexp(places * (2 * limit / (count - 1))).float(), False)

    def encode(self, values: Tensor) -> Tensor:
        """`[..., bins]`: weights on the two bins around each value, whose mean is that value."""
        bins = self.bins
        values = values.detach().to(bins.dtype).clamp(bins[0], bins[-1])[..., None].contiguous()
        above = torch.bucketize(values, bins).clamp_(1, len(bins) - 1)
        low = bins[above - 1]
        share = (values - low) / (bins[above] - low)
        weights = values.new_zeros(*values.shape[:-1], len(bins))
        return weights.scatter_(-1, above, share).scatter_(-1, above - 1, 1 - share)

    def mean(self, logits: Tensor) -> Tensor:
        """`[...]` from `[..., bins]`. Equal logits give exactly 0."""
        probs, half = logits.softmax(-1), len(self.bins) // 2
        # The outer bins are so large that they must cancel in pairs before anything is added.
        return (probs[..., -half:] - probs[..., :half].flip(-1)) @ self.bins[-half:]

    def loss(self, logits: Tensor, values: Tensor) -> Tensor:
        """`[...]`: the cross-entropy to `encode(values)`."""
        check.tensor("values", values, logits.shape[:-1])
        return -(self.encode(values) * logits.log_softmax(-1)).sum(-1)
