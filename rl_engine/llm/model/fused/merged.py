"""A projection for the few rows of a decoding step: one product, and two more for all its adapters.

On a GPU the layers' weights are moved next to each other, so that the merged matrix is a view. The
CPU's kernel takes them where they lie. Adapters are not added to their base: that would take a
second copy of it, and bf16 would round a small update away.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine.llm.model.converted_weight import ConvertedWeight, as_stored
from rl_engine.llm.model.fused.projection import Projection, Source, operand
from rl_engine.ops.decoding_linear import decoding_linear
from rl_engine.ops.product import product

MOST_ROWS = 1024
"""Beyond this the products take longer than their launches, and run apart."""

Buffers = dict[tuple[Any, ...], tuple[Tensor, Tensor]]
"""The merged adapters of each projection. They stay at one address, as a CUDA graph needs."""


class MergedProjection(Projection):
    """A `Projection` with no gradient, for as long as the weights that are installed now.

    Args:
        may_move: whether weights may get new addresses, which no CUDA graph would follow.
    """

    def __init__(
        self, layers: Iterable[nn.Module], dtype: torch.dtype, buffers: Buffers, *, may_move: bool
    ) -> None:
        super().__init__(layers, dtype)
        self._base = self._merged_base(may_move)
        self._widths = [part.base.out_features for part in self.parts] if self._base else []
        self._adapters = self._merged_adapters(buffers) if self._base else None

    def __call__(self, x: Tensor, source: Source | None = None) -> Sequence[Tensor]:
        if self._base is None or not 0 < x.numel() <= MOST_ROWS * x.shape[-1]:
            return super().__call__(x)
        if x.dtype != self.dtype:
            x = x.to(self.dtype)
        out = self._base(x)
        if self._adapters:
            down, up, scale = self._adapters
            low = product(x.reshape(-1, x.shape[-1]), down)
            product(low, up, out.view(-1, out.shape[-1]), add=True, alpha=scale)
        return out.split_with_sizes(self._widths, -1) if len(self._widths) > 1 else (out,)

    def _merged_base(self, may_move: bool) -> Callable[[Tensor], Tensor] | None:
        """Return a function that gives the results of all the bases side by side, if that pays."""
        bases, dtype = [part.base for part in self.parts], self.dtype
        if all(part.is_plain for part in self.parts):
            weights, biases = [x.weight for x in bases], [x.bias for x in bases]
            if linear := decoding_linear([*map(as_stored, weights)], biases, dtype):
                return linear
            if (weight := _merged(weights, dtype, may_move)) is not None:
                bias = _merged(biases, dtype, may_move)
                if bias is not None or all(x is None for x in biases):
                    return partial(nn.functional.linear, weight=weight, bias=bias)
        adapted = sum(part.lora is not None for part in self.parts)
        if adapted > 1 and all(isinstance(base, nn.Linear) for base in bases):
            return lambda x: torch.cat([base(x) for base in bases], -1).to(dtype)
        return None

    def _merged_adapters(self, buffers: Buffers) -> tuple[Tensor, Tensor, float] | None:
        """Return the adapters' `down` side by side, their `up` along a diagonal, and a scale."""
        dtype, starts = self.dtype, accumulate(self._widths, initial=0)
        adapters = [(x.lora, row) for x, row in zip(self.parts, starts, strict=False) if x.lora]
        if not adapters:
            return None
        first = adapters[0][0]
        downs = [operand(lora.down.weight, dtype) for lora, _ in adapters]
        ups = [operand(lora.up.weight, dtype) for lora, _ in adapters]
        if len(self.parts) == 1 and downs[0] is first.down.weight and ups[0] is first.up.weight:
            return downs[0].T, ups[0].T, first.scale
        ranks = [len(down) for down in downs]
        key = dtype, downs[0].device, *(lora.down for lora, _ in adapters), *ranks
        if key not in buffers:
            with torch.inference_mode(False):
                shapes = (sum(ranks), downs[0].shape[1]), (sum(self._widths), sum(ranks))
                buffers[key] = tuple(downs[0].new_zeros(x, dtype=dtype) for x in shapes)
        down, up = buffers[key]
        torch.cat(downs, out=down)
        for (lora, row), own, columns in zip(adapters, ups, up.split(ranks, 1), strict=True):
            torch.mul(own, lora.scale, out=columns[row : row + len(own)])
        return down.T, up.T, 1.0


def _merged(tensors: Sequence[Any], dtype: torch.dtype, may_move: bool) -> Tensor | None:
    """Return the tensors' concatenation as a view, moving them if that takes no more memory."""
    if any(x is None or type(x) is ConvertedWeight or x.dtype != dtype for x in tensors):
        return None
    first = tensors[0]
    if len(tensors) == 1:
        return first
    sizes = [len(x) for x in tensors]
    if not _are_adjacent(tensors):
        if not (may_move and all(map(_is_movable, tensors))):
            return None
        with torch.inference_mode(False), torch.no_grad():
            for x, moved in zip(tensors, torch.cat(list(tensors)).split(sizes), strict=True):
                x.data = moved
    return first.detach().as_strided((sum(sizes), *first.shape[1:]), first.stride())


def _are_adjacent(tensors: Sequence[Tensor]) -> bool:
    storage, address = tensors[0].untyped_storage().data_ptr(), tensors[0].data_ptr()
    for x in tensors:
        if (x.untyped_storage().data_ptr(), x.data_ptr()) != (storage, address):
            return False
        address += x.nbytes
    return all(x.is_contiguous() for x in tensors)


def _is_movable(x: Tensor) -> bool:
    """A master stays, and so does what is mapped from a file or shared with another tensor."""
    if x.is_cpu or (x.requires_grad and x.dtype == torch.float32):
        return False
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # `x`, and `storage`
