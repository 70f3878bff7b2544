"""The layouts that the decoder layers' kernels read in place. Any other layout is copied."""

import torch
from torch import Tensor


def dense_last(x: Tensor) -> Tensor:
    """`x` with a stride of 1 in its last dimension, unless that dimension has one element."""
    return x if x.stride()[-1] == 1 else x.contiguous()


def dense_rows(x: Tensor) -> Tensor:
    """`x` `[..., H]` with dense rows that are evenly spaced, so that `x.view(-1, H)` works."""
    if x.is_contiguous():
        return x
    sizes, strides = x.shape, x.stride()
    if strides[-1] != 1:
        return x.contiguous()
    step = None
    for d in range(len(sizes) - 2, -1, -1):
        if sizes[d] != 1:
            if step is not None and strides[d] != step:
                return x.contiguous()
            step = strides[d] * sizes[d]
    return x


def row_stride(x: Tensor) -> int:
    """How many elements apart the rows of a result of `dense_rows` are."""
    for d in range(x.ndim - 2, -1, -1):
        if x.shape[d] != 1:
            return x.stride(d)
    return x.shape[-1]


def empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor of the shape of `like`, for a kernel to fill."""
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
