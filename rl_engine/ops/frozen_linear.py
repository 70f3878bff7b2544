"""A linear layer over a frozen weight that is stored in another dtype than its input's.

The weight is converted a slab at a time, in both directions, so no whole copy of it is ever made
or kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

CPU_SLAB_ELEMENTS, GPU_SLAB_ELEMENTS = 1 << 22, 1 << 25


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in the dtype of `x`. The weight `[O, I]` gets no gradient."""
    rows = x.reshape(-1, x.shape[-1])
    wanted = x.requires_grad and torch.is_grad_enabled()
    out = _FrozenProduct.apply(rows, weight) if wanted else _product(rows, weight)
    if bias is not None:
        out += bias.to(out.dtype)
    return out.view(*x.shape[:-1], len(weight))


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # It is no activation, so checkpointing and offloading must not see it.
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return frozen_linear(gradient, ctx.weight.T), None


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    size = max((CPU_SLAB_ELEMENTS if rows.is_cpu else GPU_SLAB_ELEMENTS) // inputs, 1)
    out = rows.new_empty(len(rows), outputs)
    for start in range(0, outputs, size):
        slab = weight[start : start + size].to(rows.dtype)
        torch.mm(rows, slab.T, out=out[:, start : start + size])
    return out
