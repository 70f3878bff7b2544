"""A linear layer over a frozen weight that is stored in another dtype than its input's.

In both directions the weight is converted as it is used, so no whole copy of it is ever made or
kept for the backward pass. Our CPU kernel does that as it packs. Elsewhere it goes by slabs.
"""

from typing import Any

import torch
from torch import Tensor

from rl_engine.ops.cpu_products import is_native
from rl_engine.ops.native import kernels

# On a CPU a slab stays in the cache between its conversion and its product.
CPU_SLAB_ELEMENTS, GPU_SLAB_ELEMENTS = 1 << 20, 1 << 25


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
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return frozen_linear(gradient, ctx.weight.T), None


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    if not is_native(rows, weight, rows):
        return slab_product(rows, weight)
    out = rows.new_empty(len(rows), len(weight))
    kernels.matmul_kernel.default(rows, weight.T, False, out)
    return out


def slab_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T` in the dtype of `rows`, converting the weight by slabs."""
    if weight.numel() == 0:
        return rows.new_zeros(len(rows), len(weight))
    # A transposed weight is read in the order that it lies in, and its slabs' products are added
    # up. In 16 bits that would round once for each slab.
    adds = weight.stride(0) == 1 < weight.stride(1) and rows.dtype == torch.float32
    stored = weight.T if adds else weight
    size = max((CPU_SLAB_ELEMENTS if rows.is_cpu else GPU_SLAB_ELEMENTS) // stored.shape[1], 1)
    out = rows.new_empty(len(rows), len(weight))
    buffer = torch.empty_like(stored[:size], dtype=rows.dtype)
    for start in range(0, len(stored), size):
        part = slice(start, start + size)
        slab = buffer[: len(stored[part])].copy_(stored[part])
        if adds:
            out.addmm_(rows[:, part], slab, beta=1 if start else 0)
        else:
            torch.mm(rows, slab.T, out=out[:, part])
    return out
