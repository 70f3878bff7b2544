"""The grouped product on the CPU: our matrix kernel, once for each group that has rows.

That kernel streams a weight past a few rows without packing it, and converts it as it reads.
"""

import torch
from torch import Tensor

from rl_engine.ops.cpu_products import is_native
from rl_engine.ops.grouped import reference
from rl_engine.ops.native import kernels
from rl_engine.ops.product import product, with_torch

_FEW_ROWS = 16  # Reading the weight bounds these, whichever BLAS the processor suits.


def forward(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, max_rows: int, out: Tensor
) -> None:
    reference.group_by_group(_multiply, x, weight, offsets, bias, out)


def weight_gradient(x: Tensor, d_out: Tensor, offsets: Tensor, out: Tensor) -> None:
    reference.gradient_by_group(_multiply, x, d_out, offsets, out)


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if len(a) == 1 == b.stride(1) and a.dtype == b.dtype == out.dtype == torch.float32:
        with_torch(a.detach(), b.detach(), out, add, 1.0)  # Ours would pack a weight that lies so.
    elif len(a) <= _FEW_ROWS:
        kernels.matmul_kernel.default(a, b, add, out)
    else:
        if add and not is_native(a, b, out):  # Or the product would be rounded before the sum.
            b = b.to(a.dtype)
        product(a, b, out, add=add)
