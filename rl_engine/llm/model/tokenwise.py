"""Find a model's MLPs and norms, and prove by experiment that they treat each token by itself.

Such a module may work through a long pass in pieces. No code here is specific to one model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine.llm.model.head import PROBE_FAILURES, agree
from rl_engine.llm.model.patching import has_hooks, kind_of

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of one call of a module."""

_SEQUENTIAL = nn.Conv1d | nn.Conv2d | nn.RNNBase | nn.MultiheadAttention


class Tokenwise(NamedTuple):
    """How a module that treats each token by itself is called."""

    axis: int
    """The axis of its tensor arguments along which the tokens lie."""
    is_mlp: bool
    """Otherwise it is a norm."""
    layer: nn.Module | None
    """The checkpointable layer that it is a part of, if any."""


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[nn.Module, list[Call]]]:
    """Yield the calls that the block makes of each module that might be an MLP or a norm."""
    calls: dict[nn.Module, list[Call]] = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _is_plain((args, kwargs)):
            calls.setdefault(module, []).append(tree_map_only(Tensor, torch.clone, (args, kwargs)))

    with ExitStack() as stack:
        for module in model.modules():
            if _is_norm(module) or _is_like_mlp(module):
                stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield calls


def find(
    model: nn.Module, calls: Mapping[nn.Module, Sequence[Call]], shape: torch.Size
) -> dict[nn.Module, Tokenwise]:
    """Return the outermost MLPs and norms that give the same result in pieces.

    `calls` are what `watching` saw in a pass over ids of `shape`. One module is tested for all that
    are built and called alike, since a test reads its weights several times.
    """
    found: dict[nn.Module, Tokenwise] = {}
    verdicts: dict[Any, bool] = {}

    def search(module: nn.Module, layer: nn.Module | None) -> None:
        is_mlp = not _is_norm(module)
        axes = {_token_axis(call, shape) for call in calls.get(module, ())}
        axis = axes.pop() if len(axes) == 1 else None
        if axis is not None and (layer is not None or not is_mlp):
            call = calls[module][0]
            kind = kind_of(module), axis, tuple(x.shape for x in _tensors(call))
            if kind not in verdicts and not is_observed(module):
                verdicts[kind] = _is_same_in_pieces(module, call, axis)
            if verdicts.get(kind):
                found[module] = Tokenwise(axis, is_mlp, layer)
                return
        for child in module.children():
            is_outermost = layer is None and isinstance(module, GradientCheckpointingLayer)
            search(child, module if is_outermost else layer)

    search(model, None)
    return found


def is_observed(module: nn.Module) -> bool:
    """Return whether a hook inside the module would see pieces. Its own hooks see the whole."""
    return any(has_hooks(inner) for inner in module.modules() if inner is not module)


def can_split(call: Call, axis: int) -> bool:
    """Return whether a call is plain, with tensors that are alike up to `axis`."""
    tensors = _tensors(call)
    alike = len({x.shape[: axis + 1] for x in tensors}) == 1
    return _is_plain(call) and alike and tensors[0].ndim > axis + 1


def split(call: Call, axis: int, size: int) -> list[Call]:
    """Divide a call into calls on at most `size` places along `axis`."""
    leaves, structure = tree_flatten(call)
    count = -(-length(call, axis) // size)
    if count <= 1:
        return [call]
    columns = [x.split(size, axis) if isinstance(x, Tensor) else [x] * count for x in leaves]
    pieces = (tree_unflatten(piece, structure) for piece in zip(*columns, strict=True))
    # Without the strides of a new tensor, experts could not view it as rows, and a frozen linear
    # layer would take a batched product.
    return [tree_map_only(Tensor, lambda x: x.flatten().view(x.shape), x) for x in pieces]


def join(results: Sequence[Any], first: Call, axis: int) -> Any:
    """Put the results of the calls from `split` together. `first` is the first of those calls."""
    if len(results) == 1:
        return results[0]
    leading = _tensors(first)[0].shape[: axis + 1]

    def joined(parts: Sequence[Any]) -> Any:
        if parts[0] is None:
            return None
        if parts[0].shape[: axis + 1] == leading:
            return torch.cat(list(parts), axis)
        # It has a row for each token, as a router's scores have.
        rows = [part.unflatten(0, (*leading[:-1], -1)) for part in parts]
        return torch.cat(rows, axis).flatten(0, axis)

    leaves, structures = zip(*map(tree_flatten, results), strict=True)
    return tree_unflatten([*map(joined, zip(*leaves, strict=True))], structures[0])


def length(call: Call, axis: int) -> int:
    """Return the size of a call's tensors along `axis`."""
    return _tensors(call)[0].shape[axis]


def device(call: Call) -> torch.device:
    return _tensors(call)[0].device


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_flatten(tree)[0] if isinstance(x, Tensor)]


def _is_plain(call: Call) -> bool:
    """Return whether a call has no argument that could carry state, as a cache does."""
    return all(isinstance(x, Tensor | int | float | None) for x in (*call[0], *call[1].values()))


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not module._modules


def _is_like_mlp(module: nn.Module) -> bool:
    """Return whether it has several parts with matrices, and none that a short test would miss.

    A convolution may start as the identity, and experts drop tokens only when they are full.
    """
    if isinstance(module, GradientCheckpointingLayer) or hasattr(module, "base_layer"):
        return False
    for inner in module.modules():
        if isinstance(inner, _SEQUENTIAL | GradientCheckpointingLayer):
            return False
        if any("capacity" in name or name == "is_causal" for name in vars(inner)):
            return False
    return sum(p.ndim > 1 for p in module.parameters()) > 1


def _token_axis(call: Call, shape: torch.Size) -> int | None:
    """Return the axis that has a place for each token of a row, in all the call's tensors."""
    rows, width = shape
    for axis, leading in ((1, (rows, width)), (0, (rows * width,))):
        if can_split(call, axis) and _tensors(call)[0].shape[: axis + 1] == leading:
            return axis
    return 2 if can_split(call, 2) and length(call, 2) == width else None  # heads come first


def _is_same_in_pieces(module: nn.Module, call: Call, axis: int) -> bool:
    def run(own: Call) -> Any:
        args, kwargs = copy = tree_map_only(Tensor, torch.clone, own)
        result = module.forward(*args, **kwargs)
        if not all(map(torch.equal, _tensors(copy), _tensors(own))):
            raise ValueError("it changes its input in place")
        return result

    try:
        pieces = split(call, axis, 2)
        whole = _tensors(run(call))
        joined = _tensors(join([run(x) for x in pieces], pieces[0], axis))
        pairs = zip(joined, whole, strict=True)
        return bool(whole[0].any()) and all(agree(a.float(), b.float()) for a, b in pairs)
    except (*PROBE_FAILURES, KeyError, AssertionError):
        return False
