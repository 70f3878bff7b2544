"""How much memory a run has on its device."""

import functools
import importlib.util
import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.memory.sizes import parse_size
from rl_engine.llm.model.working_weights import product_dtype

# The memory that CUDA's context, its libraries and gaps between torch's blocks take on a GPU.
_RESERVE_BYTES, _RESERVE_SHARE, _LARGEST_RESERVE_SHARE = 1e9, 0.03, 0.08
# A CPU's memory is shared with other programs, so a run saves memory before it passes this share.
_FAIR_SHARE = 0.7
_LEAST_PROCESS_BYTES = 4e8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, kw_only=True)
class Device:
    """The memory of one rank, in bytes."""

    name: str
    on_gpu: bool
    dtype: torch.dtype
    """The precision of matrix products."""
    total: float
    """The size of the whole device."""
    capacity: float
    """What this run may have of it."""
    limit: float
    """What a plan may count on."""
    preferred: float
    """What a plan stays within if it can."""
    in_use: float
    """What this process holds there already, apart from the run's models."""
    host: float = math.inf
    """What a GPU may offload to the host."""

    @property
    def has_fla(self) -> bool:
        """Whether recurrences may run on flash-linear-attention. Importing it would take long."""
        return self.on_gpu and self.dtype.itemsize == 2 and _is_fla_installed()


def device_of(config: TrainerConfig, device: torch.device, models: float = 0) -> Device:
    """Measure a device of this machine. `models` is the bytes of the run's that lie on it now."""
    stated = config.memory and parse_size(config.memory)
    dtype = product_dtype(config.precision, on_gpu=device.type == "cuda")
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        in_use = max(torch.cuda.memory_allocated(device) - models, 0)
        # Rounded, so that a few megabytes more or less do not change the plan of a repeated run.
        free = int(float(f"{free:.3g}"))
        gpu = _gpu(torch.cuda.get_device_name(device), dtype, min(stated or free, free))
        total, host = torch.cuda.mem_get_info(device)[1], _FAIR_SHARE * _host_memory()
        return replace(gpu, total=total, in_use=in_use, host=host)
    capacity = stated or _host_memory()
    return Device(
        name="the CPU" if device.type == "cpu" else str(device),
        on_gpu=False,
        dtype=dtype,
        total=capacity,
        capacity=capacity,
        limit=capacity,
        preferred=capacity if stated else _FAIR_SHARE * capacity,
        in_use=max(psutil.Process().memory_info().rss - models, _LEAST_PROCESS_BYTES),
    )


def imagined_gpu(config: TrainerConfig) -> Device:
    """Describe a GPU that has `config.memory` and bf16, whether or not this machine has one."""
    assert config.memory is not None
    precision = "bf16" if config.precision == "auto" else config.precision
    return _gpu("a GPU", product_dtype(precision, on_gpu=True), parse_size(config.memory))


def _gpu(name: str, dtype: torch.dtype, capacity: float) -> Device:
    reserve = min(_RESERVE_BYTES + _RESERVE_SHARE * capacity, _LARGEST_RESERVE_SHARE * capacity)
    limit = capacity - reserve
    return Device(
        name=name,
        on_gpu=True,
        dtype=dtype,
        total=capacity,
        capacity=capacity,
        limit=limit,
        preferred=limit,
        in_use=0,
    )


@functools.cache
def _is_fla_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def _host_memory() -> float:
    """Return this rank's share of the machine, or of its container."""
    memory = psutil.virtual_memory().total
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            memory = min(memory, int(Path(file).read_text()))
    return memory / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
