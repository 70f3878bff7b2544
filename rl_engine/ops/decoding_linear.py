"""Linear layers for the few rows of a decoding step, where a BLAS runs at half speed or less."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops.cpu_products import KERNEL_DTYPES, beats_torch
from rl_engine.ops.native import kernels
from rl_engine.ops.product import product

_MOST_ROWS = 192  # Beyond this, packing the weight has paid for itself.
_NO_BIAS = torch.empty(0, device="cpu", dtype=torch.float32)


def decoding_linear(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype
) -> Callable[[Tensor], Tensor] | None:
    """Return a faster way to apply these layers with no gradient, if there is one.

    It takes `x` `[..., I]` in `dtype`, and gives the layers' outputs side by side. Each weight is
    `[O, I]` in fp32 or 16 bits, and each bias may be None. If `dtype` has 16 bits, the weights and
    the result are rounded to it, as under autocast. The sums are in fp32. Up to 192 rows, it is one
    kernel call, and a row's bits do not depend on the others.
    """
    plain = all(x.is_cpu and x.dtype in KERNEL_DTYPES and x.stride(1) == 1 for x in weights)
    if not plain or dtype not in KERNEL_DTYPES:
        return None
    if select("decoding_linear", ("native", "torch"), weights[0].device, dtype) != "native":
        return None
    if not (dtype == torch.float32 or beats_torch(dtype, dtype, dtype)):
        return None
    kernel, given = (
        kernels.linear_kernel.default._op,
        [_NO_BIAS if x is None else x for x in biases],
    )
    widths = [len(weight) for weight in weights]
    outputs = sum(widths)

    def linear(x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        rows = x.reshape(-1, inputs)
        count = rows.shape[0]
        out = rows.new_empty(count, outputs)
        if 0 < count <= _MOST_ROWS:
            kernel(rows, weights, given, out)
        else:
            for weight, bias, part in zip(weights, biases, out.split(widths, 1), strict=True):
                if bias is not None:
                    part.copy_(bias.detach())
                product(rows, weight.T, part, add=bias is not None)
        return out.view(*leading, outputs)

    return linear
