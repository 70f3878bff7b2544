"""Shard a model's weights by rows with FSDP2, with one unit for each layer and one for the rest.

The functions on tensors accept plain tensors too.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine.llm.parallel.ranks import World


def is_sharded(x: Tensor) -> bool:
    """Return whether `x` is a DTensor."""
    return hasattr(x, "device_mesh")


def local(x: Any) -> Tensor:
    """Return this rank's rows of `x`, detached and in the same memory."""
    with torch.no_grad():
        return (x.to_local() if is_sharded(x) else x).detach()


def full_tensor(x: Any) -> Tensor:
    """Gather all the rows of `x`. Every rank must call this."""
    return x.detach().full_tensor() if is_sharded(x) else x.detach()


def as_part_of(like: Any, rows: Tensor) -> Tensor:
    """Return a tensor that is sharded as `like` is, with `rows` as this rank's shard."""
    if not is_sharded(like):
        return rows
    from torch.distributed.tensor import DTensor

    layout = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(rows, like.device_mesh, like.placements, **layout)


def sharded_like(like: Any, x: Tensor) -> Tensor:
    """Shard `x` as `like` is, by copying this rank's rows. A sharded `x` is returned as it is."""
    if is_sharded(x) or not is_sharded(like):
        return x
    mesh = like.device_mesh
    each = -(-len(x) // mesh.size())  # as torch.chunk divides them
    rows = x[each * mesh.get_local_rank() :][:each]
    return as_part_of(like, rows.to(like.device, copy=True).contiguous())


def empty(mesh: Any, shape: list[int], *, dtype: torch.dtype) -> Tensor:
    """Make an uninitialised tensor whose rows are sharded over `mesh`."""
    from torch.distributed import tensor

    return tensor.empty(*shape, dtype=dtype, device_mesh=mesh, placements=[tensor.Shard(0)])


T = TypeVar("T")
WeightKey = tuple[nn.Module, str]
"""A module, and the name of a parameter in it."""

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class _Root(nn.Module):
    """The outermost FSDP unit.

    It also surrounds the fused head, which reads its weight after the model's `forward` has
    returned.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        # FSDP registers hooks on the outputs, and those of a view are unreliable.
        return tree_map_only(Tensor, lambda x: x if x._base is None else x.clone(), compute())


class ShardedModel:
    """Shards `model` in place, moving it from the host to the device one layer at a time.

    Shards stay in the dtype that they have. With `gathered_as`, a pass gathers them in that one.
    """

    def __init__(self, model: nn.Module, world: World, gathered_as: torch.dtype | None) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self._model, self._world = model, world
        self._root: Any = _Root(model)
        self._inside = False
        scalars = {p for p in model.parameters() if p.ndim == 0}  # These stay replicated.
        for p in model.parameters():
            p.data = p.data.to(world.device) if p in scalars else p.data.contiguous()
        layers = _layers(model)
        before = {(m, kind): {*getattr(m, kind)} for m in layers for kind in _HOOKS}
        precision = MixedPrecisionPolicy(gathered_as, cast_forward_inputs=False)
        unit: Any
        for unit in (*layers, self._root):
            outermost = unit is self._root
            options = {"reshard_after_forward": not outermost, "ignored_params": scalars}
            fully_shard(unit, mesh=world.mesh, mp_policy=precision, **options)  # type: ignore[call-overload]
            # Each loss is already divided by the global count.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            # Otherwise ranks whose tokens reach different experts would reduce tensors of different
            # sizes.
            if not outermost and hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True)
        self._hooks = {place: {*getattr(*place)} - own for place, own in before.items()}

    def run(self, compute: Callable[[], T]) -> T:
        """Run `compute`, which calls the model once. The full weights exist only during it."""
        if self._inside:
            return compute()
        self._inside = True
        try:
            return self._root(compute)
        finally:
            self._inside = False

    def in_step(self, work: Sequence[T], idle: Callable[[], None]) -> Iterator[T]:
        """Yield each item of `work` for one pass, and keep the ranks' numbers of passes equal.

        Every pass is a collective, so a rank with fewer items than another makes `idle` passes.
        """
        with self._world.lockstep("passes", len(work)) as counts:
            yield from work
            for _ in range(max(counts) - len(work)):
                idle()
            self._root.reshard()  # only a backward pass does that by itself

    @contextmanager
    def swapped(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Use the weights of `snapshot` during the block.

        FSDP keeps its own views of the shards, so their contents are swapped and not the tensors.
        """

        def swap() -> None:
            for own, other in pairs:
                kept = own.clone()
                own.copy_(other)
                other.copy_(kept)

        named = self._model.named_parameters()
        pairs = [(local(p), local(snapshot[n])) for n, p in named if n in snapshot]
        swap()
        try:
            yield
        finally:
            swap()

    @contextmanager
    def gathered(
        self, device: torch.device | None, dtypes: Mapping[WeightKey, torch.dtype] | None = None
    ) -> Iterator[None]:
        """Make the model an unsharded one during the block, with a copy of its weights on `device`.

        Every rank must call this. A rank that gives no device only sends its shards to the others.
        `dtypes` gives a smaller dtype for some weights.
        """
        sharded = {
            (module, name): p
            for module in self._model.modules()
            for name, p in module._parameters.items()
            if p is not None and is_sharded(p)
        }
        hooks = {place: getattr(*place) for place in self._hooks}
        copies: dict[tuple[int, torch.dtype], Any] = {}  # tied weights stay tied
        try:
            with self._world.lockstep("gathering the weights"), torch.inference_mode(False):
                for (module, name), p in sharded.items():
                    key = id(p), (dtypes or {}).get((module, name), p.dtype)
                    if key not in copies:
                        full = full_tensor(p.detach().to(key[1]))
                        copies[key] = device and nn.Parameter(full.to(device), p.requires_grad)
                    if device:
                        module._parameters[name] = copies[key]
            for place, own in hooks.items():
                setattr(*place, _without(own, self._hooks[place]))
            yield
        finally:
            for (module, name), p in sharded.items():
                module._parameters[name] = p
            for place, own in hooks.items():
                setattr(*place, own)


def _without(hooks: Mapping[int, Any], keys: Collection[int]) -> "OrderedDict[int, Any]":
    return OrderedDict((key, hook) for key, hook in hooks.items() if key not in keys)


def _layers(model: nn.Module) -> list[nn.Module]:
    """Return the outermost repeated blocks, except any that shares a weight with another module."""
    names = getattr(model, "_no_split_modules", None) or ()
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if (
                not isinstance(child, GradientCheckpointingLayer)
                and type(child).__name__ not in names
            ):
                yield from search(child)
            elif all(uses[p] == 1 for p in child.parameters()):
                yield child

    return list(search(model))
