"""Seeded inputs, and the memory layouts that a kernel must cope with."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]
"""The arguments of one call, by keyword. Gradients are checked for those that require them."""

LAYOUTS = ("sliced", "transposed", "column_strided", "misaligned")
"""The layouts that keep a tensor's values. "expanded" repeats its first row instead."""


class Maker:
    """Makes random inputs on the host, so that a seed gives the same numbers on every device."""

    def __init__(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, seed: int = 0
    ) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, shape: Sequence[int], std: float = 1.0) -> Tensor:
        return torch.empty(shape).normal_(0, std, generator=self.generator)

    def uniform(self, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self.generator)

    def integers(self, shape: Sequence[int], high: int) -> Tensor:
        return torch.randint(high, tuple(shape), generator=self.generator)

    def flags(self, shape: Sequence[int], share: float) -> Tensor:
        """Bools that are true with probability `share`."""
        return self.uniform(shape) < share

    def floats(
        self, values: Tensor, keep: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`values` on the device and in the dtype, with NaN wherever `keep` is false."""
        if dtype is None:
            dtype = self.dtype
        elif self.dtype == torch.float64:  # The contract does not mix fp64 with narrower types.
            dtype = torch.float64
        values = values.to(dtype)
        if keep is not None:
            keep = keep.reshape(keep.shape + (1,) * (values.ndim - keep.ndim))
            values = values.masked_fill(~keep, math.nan)
        return values.to(self.device)

    def tokens(self, ids: Tensor, keep: Tensor | None, dtype: torch.dtype = torch.int64) -> Tensor:
        """`ids` on the device, with ids far out of range wherever `keep` is false."""
        if keep is not None:
            bad = torch.where(self.flags(ids.shape, 0.5), -100, torch.iinfo(dtype).max)
            ids = torch.where(keep, ids, bad)
        return ids.to(self.device, dtype)

    def mask(self, keep: Tensor | None, dtype: torch.dtype = torch.bool) -> Tensor | None:
        return None if keep is None else keep.to(self.device, dtype)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Applies a function to an argument's tensors, also inside lists and named tuples."""
    if isinstance(value, list):
        return [map_tensors(x, change) for x in value]
    if hasattr(value, "_make"):
        return value._make(map_tensors(x, change) for x in value)
    return change(value) if isinstance(value, Tensor) else value


def tensors(inputs: Inputs) -> dict[str, Tensor]:
    """Every tensor among the arguments, by a name such as "x" or "states[1].step"."""
    found: dict[str, Tensor] = {}
    for name, value in inputs.items():
        if isinstance(value, list):
            found |= tensors({f"{name}[{i}]": x for i, x in enumerate(value)})
        elif hasattr(value, "_asdict"):
            found |= tensors({f"{name}.{key}": x for key, x in value._asdict().items()})
        elif isinstance(value, Tensor):
            found[name] = value
    return found


def lay_out(tensor: Tensor, layout: str) -> Tensor:
    """Copies a tensor with other strides. The gaps hold bad values, so that reading one shows."""
    if tensor.ndim == 0 or layout == "contiguous":
        return tensor
    shape = tensor.shape

    def buffer(*size: int) -> Tensor:
        return tensor.new_full(size, math.nan if tensor.is_floating_point() else 113)

    if layout == "expanded":
        return tensor.detach()[:1].expand(shape).requires_grad_(tensor.requires_grad)
    if layout == "sliced":
        view = buffer(*(n + 1 for n in shape))[tuple(slice(n) for n in shape)]
    elif layout == "transposed":
        view = buffer(*reversed(shape)).permute(*reversed(range(tensor.ndim)))
    elif layout == "column_strided":
        view = buffer(*shape[:-1], 2 * shape[-1])[..., ::2]
    elif layout == "misaligned":
        view = buffer(tensor.numel() + 2)[1:-1].view(shape)
    else:
        raise ValueError(f"layout must be 'expanded' or one of {LAYOUTS}; got {layout!r}")
    return view.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)


def side_by_side(*parts: Tensor, leading: int) -> list[Tensor]:
    """Copies of `parts` that are column slices of one matrix, as a merged projection gives them.

    They share their first `leading` dimensions.
    """
    flat = [x.detach().flatten(leading) for x in parts]
    slices = torch.cat(flat, -1).split([x.shape[-1] for x in flat], -1)
    return [
        columns.view(x.shape).detach().requires_grad_(x.requires_grad)
        for columns, x in zip(slices, parts, strict=True)
    ]


def lay_out_all(inputs: Inputs, layout: str | dict[str, str]) -> Inputs:
    """Applies one layout to every tensor, a different one to each ("mixed"), or one by name."""
    names = [name for name, value in inputs.items() if tensors({name: value})]
    if layout == "mixed":
        turns = (*LAYOUTS, "contiguous")
        layout = {name: turns[i % len(turns)] for i, name in enumerate(names)}
    elif isinstance(layout, str):
        layout = dict.fromkeys(names, layout)
    changes = {name: partial(lay_out, layout=kind) for name, kind in layout.items()}
    return inputs | {name: map_tensors(inputs[name], change) for name, change in changes.items()}
