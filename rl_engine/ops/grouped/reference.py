"""The grouped product in PyTorch.

`torch.nn.functional.grouped_mm` has a kernel only for bf16 on NVIDIA's compute capabilities 9 and
10. Anywhere else it copies the offsets to the host and loops over them, and it always refuses
strides that are not multiples of 16 bytes. So it is called only where it has that kernel.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from rl_engine.backends.support import constant_when_traced
from rl_engine.ops.frozen_linear import GPU_SLAB_ELEMENTS
from rl_engine.ops.product import with_torch

_MOST_GROUPS = 1023  # in one call of torch's kernel

Multiply = Callable[[Tensor, Tensor, Tensor, bool], object]
"""`(a, b, out, add)` writes `a @ b` to `out`, or adds it."""


def has_kernel(*operands: Tensor) -> bool:
    """Whether torch's own grouped kernel takes operands of these dtypes and sizes."""
    if not all(x.is_cuda and x.dtype == torch.bfloat16 for x in operands):
        return False
    sizes = [size for x in operands for size in x.shape[1:]]
    return all(size and size % 8 == 0 for size in sizes) and _has_cutlass(operands[0].device)


@constant_when_traced
def _has_cutlass(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _suits_kernel(x: Tensor, other: Tensor) -> bool:
    """Whether they also lie as that kernel needs."""
    dense = other.is_contiguous() or (other.ndim == 3 and other.mT.is_contiguous())
    if not (has_kernel(x, other) and x.is_contiguous() and dense and len(x)):
        return False
    return x.data_ptr() % 16 == other.data_ptr() % 16 == 0


def forward(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, max_rows: int, out: Tensor
) -> None:
    if _suits_kernel(x, weight) and len(weight) <= _MOST_GROUPS:
        products = torch.nn.functional.grouped_mm(x, weight.mT, offs=offsets[1:].int())
        if bias is None:
            out.copy_(products)
        else:
            groups = torch.bucketize(torch.arange(len(x), device=x.device), offsets[1:], right=True)
            torch.add(products, bias.to(x.dtype)[groups], out=out)
    elif max_rows and not x.is_cpu:
        padded(x, weight, offsets, bias, min(max_rows, len(x)), out)
    else:
        group_by_group(_multiply, x, weight, offsets, bias, out)


def weight_gradient(x: Tensor, d_out: Tensor, offsets: Tensor, out: Tensor) -> None:
    if _suits_kernel(x, d_out) and len(out) <= _MOST_GROUPS:
        out.copy_(torch.nn.functional.grouped_mm(d_out.T, x, offs=offsets[1:].int()))
    else:
        gradient_by_group(_multiply, x, d_out, offsets, out)


def padded(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, rows: int, out: Tensor
) -> None:
    """Give each group `rows` rows, so that no shape depends on the offsets' values.

    It reads each weight once, in batched products over as many groups as fit in a slab.
    """
    (count, inputs), outputs = x.shape, weight.shape[1]
    places = offsets[:-1, None] + torch.arange(rows, device=x.device)
    sources = places.clamp(0, count - 1)
    targets = sources.masked_fill(places >= offsets[1:, None], count)  # Padding goes to one side.
    results = x.new_full((count + 1, outputs), torch.nan)
    each = rows * (inputs + outputs) + (weight.dtype != x.dtype) * inputs * outputs
    step = max(GPU_SLAB_ELEMENTS // each, 1)
    for first in range(0, len(weight), step):
        part = slice(first, first + step)
        a, b = x[sources[part]], weight[part].to(x.dtype).mT
        products = x.new_empty(len(b), rows, outputs)
        if bias is None:
            torch.bmm(a, b, out=products)
        else:
            torch.baddbmm(bias[part, None].to(x.dtype), a, b, out=products)
        results.index_copy_(0, targets[part].flatten(), products.flatten(0, 1))
    out.copy_(results[:count])


def group_by_group(
    multiply: Multiply, x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """Make one product for each group that has rows."""
    matrices = weight.detach().mT
    for group, rows in _groups(offsets):
        if rows.start < rows.stop:
            own = out[rows]
            if bias is not None:
                own.copy_(bias[group].detach())
            multiply(x[rows], matrices[group], own, bias is not None)


def gradient_by_group(
    multiply: Multiply, x: Tensor, d_out: Tensor, offsets: Tensor, out: Tensor
) -> None:
    for group, rows in _groups(offsets):
        if rows.start < rows.stop:
            multiply(d_out[rows].T, x[rows], out[group], False)
        else:
            out[group].zero_()


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*bounds) for bounds in pairwise(offsets.tolist()))


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if a.is_cpu and a.itemsize == 2:  # Otherwise the product would be rounded before the bias.
        a, b = a.float(), b.to(a.dtype)
    with torch.no_grad():
        with_torch(a, b, out, add, 1.0)
