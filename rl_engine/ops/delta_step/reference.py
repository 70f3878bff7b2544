"""The PyTorch path, which defines the steps.

Every back end has a `step` with these arguments. There is at least one row. `q`, `k` and `v` are
dense in their last dimension, and `out` is contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import state_pool

EPS = 1e-6  # under the root that normalises q and k


class Tokens(NamedTuple):
    """One token for each row. Each tensor has a dtype of its own."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None  # None for linear attention


def step(
    tokens: Tokens, states: Tensor, slots: Tensor, scale: float, normalize: bool, out: Tensor
) -> None:
    q, k, v, g = [x.to(states.dtype) for x in tokens[:4]]
    if normalize:
        q, k = [x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS) for x in (q, k)]
    group = v.shape[1] // q.shape[1]
    q, k = [x[:, :, None, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (q, k)]

    # Sums of products, since a matrix product would follow autocast and TF32.
    def update(old: Tensor) -> tuple[Tensor, Tensor]:
        decayed, written = old * g.exp()[:, :, None, None], v
        if tokens.beta is not None:
            written = tokens.beta.to(v.dtype)[:, :, None] * (v - (decayed * k).sum(2))
        new = decayed + k * written[:, :, None]
        return (new * q).sum(2) * scale, new

    state_pool.advance(states, slots, update, out)
