"""Linear layers for the few rows of a decoding step, where a BLAS runs at half speed or less."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops.cpu_products import KERNEL_DTYPES, beats_torch
from rl_engine.ops.native import kernels
from rl_engine.ops.product import product

_MOST_ROWS = 192  # Beyond this, packing the weight has paid for itself.
_NO_BIAS = torch.empty(0, device="cpu", dtype=torch.float32)

Linear = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor | None]], Tensor]
"""`linear(x, weights, biases)`: the outputs of several layers on `x` `[..., I]`, side by side."""


def decoding_linear(device: torch.device, dtype: torch.dtype) -> Linear | None:
    """A faster `linear` with no gradient, if there is one. It is chosen once for many calls.

    Each weight is `[O, I]` in fp32 or 16 bits, and each bias may be None. If `dtype` has 16 bits,
    `x`, the weights and the result are rounded to it, as under autocast. The sums are in fp32. Up
    to 192 rows, it is one kernel call, and a row's bits do not depend on the others.
    """
    if device.type != "cpu" or dtype not in KERNEL_DTYPES:
        return None
    if select("decoding_linear", ("native", "torch"), device, dtype) != "native":
        return None
    wins = dtype == torch.float32 or beats_torch(dtype, dtype, dtype)
    return partial(_linear, dtype) if wins else None


def _linear(
    dtype: torch.dtype, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> Tensor:
    if x.dtype != dtype and dtype != torch.float32 and x.dtype in KERNEL_DTYPES:
        x = x.to(dtype)
    rows = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    count, outputs, plain = rows.shape[0], 0, x.dtype in KERNEL_DTYPES
    given: list[Tensor] = []
    for weight, bias in zip(weights, biases, strict=True):
        outputs += weight.shape[0]
        plain = plain and weight.dtype in KERNEL_DTYPES and weight.stride(1) == 1
        given.append(_NO_BIAS if bias is None else bias)
    out = rows.new_empty(count, outputs)
    if plain and 0 < count <= _MOST_ROWS:
        kernels.linear_kernel.default(rows, weights, given, out)
    else:
        parts = out.split([len(weight) for weight in weights], 1)
        for weight, bias, part in zip(weights, biases, parts, strict=True):
            if bias is not None:
                part.copy_(bias.detach())
            product(rows, weight.T, part, add=bias is not None)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], outputs)
