"""A linear layer for the few rows of a decoding step, where a BLAS runs at half speed or less."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops.frozen_linear import frozen_linear
from rl_engine.ops.native import kernels

_MOST_ROWS = 192  # Beyond this, packing the weight as a BLAS does has paid for itself.

Linear = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor | None]], Tensor]


def decoding_linear(device: torch.device, dtype: torch.dtype) -> Linear | None:
    """A faster `linear` with no gradient, if there is one. It is chosen once for many calls.

    Its weight may be stored in 16 bits.
    """
    if device.type != "cpu" or dtype != torch.float32:
        return None
    backend = select("decoding_linear", ("native", "torch"), device, dtype)
    return _linear if backend == "native" else None


def _linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    if isinstance(weights, Tensor):
        return _one(x, weights, biases)
    return torch.cat([_one(x, *layer) for layer in zip(weights, biases, strict=True)], -1)


def _one(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    plain = x.dtype == torch.float32 and weight.dtype.itemsize <= 4 and weight.stride(1) == 1
    if not plain or x.shape[-1] != inputs or not 0 < x.numel() <= _MOST_ROWS * inputs:
        linear = torch.nn.functional.linear if x.dtype == weight.dtype else frozen_linear
        return linear(x, weight, bias)
    out = x.new_empty((*x.shape[:-1], outputs))
    kernels.matmul_kernel.default(x.reshape(-1, inputs), weight.T, False, out.view(-1, outputs))
    return out if bias is None else out.add_(bias)
