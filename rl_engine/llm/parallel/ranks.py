"""The processes of a run: how they connect, exchange messages and errors, and divide work.

Whatever the ranks do together begins with an exchange of JSON on the host. A rank that fails sends
its error in place of its next message, so the others raise it wherever they are waiting.
"""

import atexit
import functools
import heapq
import json
import os
import socket
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.samples import Sample
from rl_engine.runs.jsonl import plain
from rl_engine.runs.memory import is_out_of_memory

_SHARED = "_known_to_all_ranks"
_ERRORS = {"user": UserError, "memory": MemoryError, "other": RuntimeError}


class RankLostError(UserError):
    """The ranks can no longer work together, so nothing more can be saved."""


class World:
    """The ranks of a run, as one of them sees them.

    With a single rank, no method costs anything or touches torch.distributed.

    Attributes:
        device: this rank's device.
        group: the process group for tensors on that device.
        connected: False while the others may be waiting where no message can reach them.
    """

    def __init__(
        self, device: torch.device | None = None, group: Any = None, host_group: Any = None
    ) -> None:
        self.device, self.group, self._host_group = device, group, host_group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.connected = True

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes the run's folder and shows its progress."""
        return self.rank == 0

    @cached_property
    def mesh(self) -> Any:
        """The device mesh of sharded tensors."""
        assert self.device is not None
        return dist.DeviceMesh.from_group(self.group, self.device.type)

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Return each rank's `value`, passed through JSON. All must give the same `topic`."""
        if self.size == 1:
            return [value]
        messages = self._exchange({"topic": topic, "value": value})
        if error := _first_error(messages):
            raise error
        if any(message["topic"] != topic for message in messages):
            places = ", ".join(f"rank {i} at {m['topic']!r}" for i, m in enumerate(messages))
            cause = f"the ranks are out of step ({places}). "
            cause += "Every rank must make the same calls of the trainer"
            raise _mark_as_shared(UserError(cause))
        return [message["value"] for message in messages]

    def totals(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Sum each named value over the ranks. A rank that lacks a name adds nothing."""
        parts = self.gather("totals", {name: float(x) for name, x in values.items()})
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: sum(part[name] for part in parts if name in part) for name in names}

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.size > 1:
            with self.lockstep("sum"):
                dist.all_reduce(tensor, group=self.group_for(tensor))
        return tensor

    def broadcast_(self, tensors: list[Tensor]) -> None:
        """Overwrite these tensors with those of rank 0."""
        if self.size == 1:
            return
        with self.lockstep("broadcast"), torch.no_grad():
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, 0, group=self.group_for(dense))
                if not tensor.is_contiguous():
                    tensor.copy_(dense)

    def group_for(self, tensor: Tensor) -> Any:
        """Return the process group for the tensor's device."""
        return self._host_group if tensor.is_cpu else self.group

    @contextmanager
    def together(self) -> Iterator[None]:
        """End the block with a barrier, and raise any rank's error in it on all ranks."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            if self.connected and not _is_shared(error):
                kind = "memory" if is_out_of_memory(error) else "other"
                kind = "user" if isinstance(error, UserError) else kind
                text = str(error) if kind == "user" else f"{type(error).__name__}: {error}"
                first = _first_error(self._exchange({"error": text, "kind": kind}))
                if kind == "memory" and first and not isinstance(first, MemoryError):
                    raise first from error
                _mark_as_shared(error)
            raise
        self.gather("the end of a phase")

    @contextmanager
    def lockstep(self, topic: str, value: Any = None) -> Iterator[list[Any]]:
        """Wrap collectives on tensors, and yield the result of `gather(topic, value)`.

        After an error in the block, the ranks cannot work together again.
        """
        values = self.gather(topic, value)
        self.connected = False
        yield values
        self.connected = True

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if not self.connected:
            raise RankLostError("an earlier error has left the ranks out of step; start them again")
        text = json.dumps(message, default=plain)
        data = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
        self.connected = False
        try:
            sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)]))]
            parts = self._all_gather(torch.cat([data, data.new_zeros(max(sizes) - len(data))]))
        except RuntimeError as error:
            raise RankLostError(
                f"rank {self.rank} has lost the others: one has died, or was silent for longer "
                "than --rank-timeout. The run can be resumed from its last checkpoint"
            ) from error
        self.connected = True
        return [json.loads(x[:n].numpy().tobytes()) for x, n in zip(parts, sizes, strict=True)]

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self._host_group)
        return parts


SINGLE_PROCESS = World()


def _first_error(messages: Sequence[Mapping[str, Any]]) -> Exception | None:
    """Return the error that all ranks raise. A lack of memory comes last, as they may try again."""
    failed = [(m["kind"] == "memory", rank) for rank, m in enumerate(messages) if "error" in m]
    if not failed:
        return None
    message = messages[rank := min(failed)[1]]
    return _mark_as_shared(_ERRORS[message["kind"]](f"on rank {rank}: {message['error']}"))


def _mark_as_shared(error: Exception) -> Exception:
    """Note on an error that all the ranks have it, so that it is not sent again."""
    vars(error)[_SHARED] = True
    return error


def _is_shared(error: BaseException | None) -> bool:
    return error is not None and (_SHARED in vars(error) or _is_shared(error.__cause__))


def claim_gpu() -> None:
    """Make "cuda" mean this rank's GPU. Call it before a reward model is loaded."""
    index = os.environ.get("LOCAL_RANK", "")
    if "RANK" in os.environ and index.isdigit() and int(index) < torch.cuda.device_count():
        torch.cuda.set_device(int(index))


def place_in_job() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, for code that works on one rank alone."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def shards_weights(world: World, config: TrainerConfig) -> bool:
    """Return whether the run shards the model with FSDP."""
    return world.size > 1 and config.parallel == "fsdp"


def join(config: TrainerConfig) -> World:
    """Connect to the other ranks, starting the default process group if `torchrun` asks for one."""
    if dist.is_available() and dist.is_initialized():
        many = dist.get_world_size() > 1
    else:  # A cluster may set WORLD_SIZE for every process, but only a launcher gives a RANK.
        many = os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ
    if not many:
        return SINGLE_PROCESS
    return _connect(_own_device(config.device), config.rank_timeout)


def check_same(world: World, settings: Mapping[str, Any]) -> None:
    """Raise unless every rank has the same `settings`."""
    first, *others = world.gather("the run's settings", settings)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise UserError(
                    f"{name} is {first.get(name)!r} on rank 0 and {theirs.get(name)!r} on rank "
                    f"{rank}. Give every rank the same settings and all of the data"
                )


def broadcast_weights(world: World, model: torch.nn.Module) -> None:
    """Copy rank 0's weights to the others where they differ, as weights drawn with no seed do."""
    if world.size == 1:
        return
    tensors = {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}
    check_same(world, {f"the shape of {name}": x.shape for name, x in tensors.items()})
    sums = world.gather("weights", [*map(_checksum, tensors.values())])
    world.broadcast_(
        [x for x, *own in zip(tensors.values(), *sums, strict=True) if len(set(own)) > 1]
    )


def _checksum(tensor: Tensor) -> float:
    if tensor.is_floating_point():
        return float(tensor.sum(dtype=torch.float64))
    return zlib.crc32(tensor.cpu().numpy().tobytes())  # Quantised weights' sums often coincide.


def _own_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name not in ("auto", "cuda"):
        raise UserError(
            f"with several ranks, --device must be auto, cuda or cpu, got {name!r}. Each rank "
            "takes the GPU of its LOCAL_RANK; choose them with CUDA_VISIBLE_DEVICES"
        )
    count = torch.cuda.device_count()
    # With no LOCAL_RANK, the script that started the process group has chosen the device.
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if count else 0))
    if index >= count:
        raise UserError(
            f"local rank {index} needs a GPU of its own, but this machine shows {count}. "
            "Lower --nproc-per-node, or pass --device cpu"
        )
    return torch.device("cuda", index)


@functools.cache
def _connect(device: torch.device, seconds: float) -> World:
    """Make our own process groups, which have our timeout and none of a user's collectives."""
    backend, timeout = "gloo", timedelta(seconds=seconds)
    if device.type == "cuda":
        backend = "nccl"  # On ROCm, this is RCCL.
        torch.cuda.set_device(device)
    ours = not dist.is_initialized()
    try:
        with _loopback_on_one_machine():
            if ours:
                dist.init_process_group(backend, timeout=timeout)
            groups = [dist.new_group(backend=kind, timeout=timeout) for kind in (backend, "gloo")]
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot join the other ranks: {cause:.300}") from error
    world = World(device, *groups)
    if ours:
        atexit.register(_leave, world)
    return world


def _leave(world: World) -> None:
    # NCCL would first wait for collectives that a lost rank will never join.
    if world.connected and dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _loopback_on_one_machine() -> Iterator[None]:
    """Make gloo listen only on loopback if all the ranks are on this machine.

    By default it listens at the address of the host's name, and it does not authenticate its peers.
    """
    variable, size = "GLOO_SOCKET_IFNAME", os.environ.get("WORLD_SIZE")
    loopback = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    local = size is not None and os.environ.get("LOCAL_WORLD_SIZE") == size
    if variable in os.environ or not (local and loopback):
        yield
        return
    os.environ[variable] = loopback[0]
    try:
        yield
    finally:
        del os.environ[variable]


def partition(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide items among the ranks by cost, and return the indices of each rank's items.

    The costliest item left goes to the rank with the least so far. So no rank is ahead of another
    by more than one item, and the largest share is within 4/3 of the best possible. Every rank
    computes the same result by itself.
    """
    loads = [(0, rank) for rank in range(ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[item], rank))
        shares[rank].append(item)
    return [sorted(share) for share in shares]


def own_samples(world: World, groups: Sequence[Sequence[Sample]], *, packed: bool) -> list[Sample]:
    """Return this rank's share of the groups, balanced by the tokens that the model will run."""
    share = partition([_tokens(group, packed) for group in groups], world.size)[world.rank]
    return [sample for index in share for sample in groups[index]]


def _tokens(group: Sequence[Sample], packed: bool) -> int:
    segments = [segment for sample in group for segment in sample.segments]
    return sum(len(segment.ids) for segment in (set(segments) if packed else segments))
