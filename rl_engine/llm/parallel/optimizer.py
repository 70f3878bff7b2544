"""The optimiser step on many ranks, for weights that are sharded, replicated, or some of each."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_engine.llm.parallel import sharding
from rl_engine.llm.parallel.ranks import World
from rl_engine.nn import Optimizer, Schedule
from rl_engine.nn.adam_8bit import QuantizedState
from rl_engine.ops.adam import reference

_BUCKET_BYTES = 32 << 20


class DistributedOptimizer(Optimizer):
    """An optimiser that sums gradients over the ranks and clips them by their global norm.

    FSDP has already summed the gradients of sharded weights, of which each rank updates its own
    rows.
    """

    def __init__(
        self,
        world: World,
        named_parameters: Iterable[tuple[str, nn.Parameter]],
        schedule: Schedule,
        *,
        max_grad_norm: float | None = None,
        **rates: Any,
    ) -> None:
        trained = {name: p for name, p in named_parameters if p.requires_grad}
        self._world, self._max_norm = world, max_grad_norm
        self._sharded = {name: p for name, p in trained.items() if sharding.is_sharded(p)}
        rows = {name: nn.Parameter(sharding.local(p)) for name, p in self._sharded.items()}
        super().__init__((trained | rows).items(), schedule, **rates)

    def _accumulating(self, *, several: bool) -> AbstractContextManager[None]:  # type: ignore[override]
        if not self._sharded:
            return super()._accumulating(several=several)
        self._free_gradients()
        return nullcontext()

    def _has_gradient(self, name: str) -> bool:
        return self._sharded.get(name, self._parameters[name]).grad is not None

    def step(self) -> dict[str, float]:
        for name, p in self._sharded.items():
            self._parameters[name].grad = None if p.grad is None else sharding.local(p.grad)
        whole = [p for name, p in self._parameters.items() if name not in self._sharded]
        with self._world.lockstep("gradients", [p.grad is not None for p in whole]) as flags:
            gradients = []
            for p, *used in zip(whole, *flags, strict=True):
                if any(used):  # AdamW must skip a weight that no rank has used.
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                    gradients.append(p.grad)
            for bucket in _buckets(gradients):
                _all_reduce(bucket, self._world.group)
        return super().step()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for name, p in self._sharded.items():
            if moments := state["moments"].get(name):
                moments |= {k: sharding.as_part_of(p, x) for k, x in moments.items() if x.ndim}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def own(name: str, x: Tensor) -> Tensor:
            if name in self._sharded and x.ndim:
                return sharding.local(sharding.sharded_like(self._sharded[name], x))
            return x.clone() if self._sharded else x  # It may be memory-mapped from its file.

        def of(name: str, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
            if name in self._sharded and "exp_avg" not in parts:  # Blocks are not divided by rows.
                parts = QuantizedState(**parts).widened(self._sharded[name].shape)._asdict()
            return {key: own(name, x) for key, x in parts.items()}

        moments = {name: of(name, parts) for name, parts in state["moments"].items()}
        super().load_state_dict({**state, "moments": moments})

    def _apply(self, names: list[str], gradients: list[Tensor], lr: float) -> Tensor:
        named = zip(names, gradients, strict=True)
        counted = [g for name, g in named if name in self._sharded or self._world.leads]
        own = float(reference.total_norm(counted)) if counted else 0.0
        norm = torch.tensor(math.hypot(*self._world.gather("the gradient's norm", own)))
        if norm.isfinite():
            if self._max_norm is not None and norm > self._max_norm:
                reference.clip(gradients, norm, self._max_norm)
            super()._apply(names, gradients, lr)
        return norm

    def _free_gradients(self) -> None:
        super()._free_gradients()
        for parameter in self._sharded.values():
            parameter.grad = None


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group small tensors for one all-reduce, since a collective has a large fixed cost."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


def _all_reduce(bucket: list[Tensor], group: Any) -> None:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        dist.all_reduce(bucket[0], group=group)
        return
    flat = torch.cat([tensor.flatten() for tensor in bucket])
    dist.all_reduce(flat, group=group)
    for tensor, summed in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
        tensor.copy_(summed.view(tensor.shape))
