"""A frozen weight that a model sees in another dtype than the one that it is stored in."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

from rl_engine.ops.frozen_linear import frozen_linear

# These only select or rearrange elements, so they need no conversion.
_SELECTING = {"T", "mT", "data", "detach", "t", "transpose", "permute", "view", "reshape"}
_SELECTING |= {"__getitem__", "select", "index_select", "narrow", "unbind", "split", "chunk"}
_DESCRIBING = {"size", "dim", "numel", "stride", "data_ptr", "is_contiguous", "is_floating_point"}
_DESCRIBING |= {"__len__", "__set__", "set_", "untyped_storage", "get_device"}


class ConvertedWeight(Tensor):
    """Stands in for `stored`, and gives every torch function the result of a converted copy.

    No such copy is kept. Products and lookups convert only the part that they are reading. Any
    other function converts the whole weight, and does so again for its backward pass.
    """

    stored: Tensor
    seen_as: torch.dtype
    _is_param = True  # peft adapts only what is an instance of nn.Parameter.

    @staticmethod
    def of(stored: Tensor, dtype: torch.dtype) -> "ConvertedWeight":
        stored = stored.detach()
        weight = Tensor._make_subclass(ConvertedWeight, stored)
        weight.stored, weight.seen_as = stored, dtype
        return weight

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (special := _SPECIAL.get(function)) and (result := special(*args, **kwargs)) is not None:
            return result
        reads_attribute = function.__name__ == "__get__"
        name = function.__self__.__name__ if reads_attribute else function.__name__
        if args and isinstance(weight := args[0], cls):
            if name == "dtype":
                return weight.seen_as
            if name == "requires_grad_":  # as `nn.Parameter(weight)` calls; it stays frozen
                return weight
            if name in _SELECTING:
                parts = function(weight.stored, *args[1:], **kwargs)
                return tree_map_only(Tensor, lambda x: cls.of(x, weight.seen_as), parts)
            if reads_attribute or name in _DESCRIBING:
                return function(*map(as_stored, args), **kwargs)
        return _with_whole_copies(function, args, kwargs)


def as_stored(weight: Any) -> Any:
    """Return the tensor behind a `ConvertedWeight`, or anything else as it is."""
    return weight.stored if type(weight) is ConvertedWeight else weight


def _with_whole_copies(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    dtypes = [x.seen_as if type(x) is ConvertedWeight else None for x in leaves]

    def run(*stored: Any) -> Any:
        own = [x if to is None else x.to(to) for x, to in zip(stored, dtypes, strict=True)]
        own_args, own_kwargs = tree_unflatten(own, structure)
        return function(*own_args, **own_kwargs)

    leaves, name = [*map(as_stored, leaves)], function.__name__
    in_place = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    wanted = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in leaves)
    if in_place or not wanted:
        return run(*leaves)
    return checkpoint(run, *leaves, use_reentrant=False, preserve_rng_state=False)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if type(weight) is not ConvertedWeight or weight.stored.ndim != 2:
        return None
    return frozen_linear(input.to(weight.seen_as), weight.stored, bias)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Tensor | None:
    """GPT-2 and its kin multiply this way."""
    return None if factors else _linear(x, weight.T, bias)


def _embedding(ids: Tensor, weight: ConvertedWeight, *args: Any, **kwargs: Any) -> Tensor:
    return nn.functional.embedding(ids, weight.stored, *args, **kwargs).to(weight.seen_as)


def _grouped_mm(x: Tensor, weights: Tensor, offs: Any = None, **options: Any) -> Tensor | None:
    """Convert only the experts that have tokens. On a GPU, finding those would wait for it."""
    plain = type(weights) is ConvertedWeight and x.ndim == 2 and weights.ndim == 3
    if not (plain and x.is_cpu) or any(option is not None for option in options.values()):
        return None
    ends = offs.tolist()
    parts = x.split([end - start for start, end in pairwise([0, *ends, len(x)])])
    stored = as_stored(weights)
    products = [frozen_linear(own, stored[i].T) for i, own in enumerate(parts[:-1]) if len(own)]
    return torch.cat([*products, x.new_zeros(len(parts[-1]), stored.shape[2])])


_SPECIAL: dict[Any, Callable[..., Tensor | None]] = {
    nn.functional.linear: _linear,
    nn.functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
}
