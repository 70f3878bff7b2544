"""Preallocated slots of nested tensors, in memory, on a device or in a file."""

import contextlib
import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.backends import extension, selection
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.replay import checks

Folder = str | os.PathLike[str] | None

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20
_SYSTEM = Path("/")


def place_of(on: str, device: torch.device | str, folder: Folder) -> torch.device | Path:
    """Return the device, or the folder on disk, that the `on` setting stands for."""
    if on == "disk":
        return Path(tempfile.gettempdir() if folder is None else folder)
    if on not in ("memory", "device"):
        raise UserError(f"on must be 'memory', 'device' or 'disk', got {on!r}")
    return torch.device(device if on == "device" else "cpu")


def bits(x: Tensor) -> Tensor:
    """View `x` as integers, which torch can index for any dtype, and in which NaN equals itself."""
    return x.view(_INTEGERS.get(x.dtype.itemsize, x.dtype))


def rows_of(column: Tensor, slots: Tensor) -> Tensor:
    """Return `column[slots]`. The slots must be on the column's device."""
    rows = bits(column).index_select(0, slots.reshape(-1)).view(column.dtype)
    return rows.view((*slots.shape, *column.shape[1:]))


class Storage:
    """`size` slots that each hold a copy of `example`'s shapes, and begin as zeros.

    `example` is a tensor or a nested mapping of them. `on` is "memory", "device" (which `device`
    names) or "disk" (a mapped file in `folder`, by default the temporary one). Dtypes are kept, so
    an image of bytes stays one.
    """

    def __init__(
        self,
        example: Nested,
        size: int,
        *,
        on: str = "memory",
        device: torch.device | str = "cpu",
        folder: Folder = None,
    ) -> None:
        self.size, place = checks.count("size", size), place_of(on, device, folder)
        example = apply(lambda x: checks.tensor("example", x), example)
        self.nbytes = self.size * sum(x.nbytes for x in leaves(example))
        check_room(f"a storage of {self.size:,} slots", self.nbytes, place)

        @torch.inference_mode(False)
        def allocate(x: Tensor) -> Tensor:
            shape = (self.size, *x.shape)
            if isinstance(place, Path):
                return _file_zeros(shape, x.dtype, place)
            if place.type == "cpu":
                return host_zeros(shape, x.dtype)
            return torch.zeros(shape, dtype=x.dtype, device=place)

        self.tensors: Nested = apply(allocate, example)
        """[size, ...], nested as the example was."""
        self.device = torch.empty(0, device="cpu" if isinstance(place, Path) else place).device

    def __len__(self) -> int:
        return self.size

    def read(self, slots: Any) -> Nested:
        """Return copies of the slots, as [*slots.shape, ...]."""
        index = self._index(slots)
        return apply(lambda column: rows_of(column, index), self.tensors)

    def write(self, slots: Any, values: Nested) -> None:
        """Write [*slots.shape, ...] values into distinct slots."""
        index = self._index(slots)
        columns, given = named_leaves(self.tensors, "values"), named_leaves(values, "values")
        if columns.keys() != given.keys():
            raise UserError(f"the storage holds {list(columns)}, got {list(given)}")
        for name, column in columns.items():
            x = given[name] = checks.tensor(name, given[name])
            shape = (*index.shape, *column.shape[1:])
            if x.shape != shape or x.dtype != column.dtype:
                raise UserError(
                    f"{name} must be {column.dtype} {list(shape)}, got {x.dtype} {list(x.shape)}"
                )
        for name, column in columns.items():
            bits(column)[index] = bits(given[name].to(self.device))

    def _index(self, slots: Any) -> Tensor:
        return torch.from_numpy(checks.indices("slots", slots, self.size)).to(self.device)


def native_extension(op: str) -> ModuleType | None:
    """Return the extension if `op` is to run natively. Index work is always on the CPU."""
    backend = selection.select(op, ("native", "torch"), torch.device("cpu"), torch.float32)
    return extension.module if backend == "native" else None


def raw_bytes(x: Tensor) -> np.ndarray:
    """View a contiguous tensor as bytes, for native code to hold. It can no longer be resized."""
    return x.view(-1).view(torch.uint8).numpy() if x.numel() else np.zeros(0, np.uint8)


# A tensor that is made in inference mode cannot be written outside it, and these outlive the call.
@torch.inference_mode(False)
def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate zeros in main memory. The system hands over a page when it is first written."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    # With small pages, each random read of a large buffer also misses the address cache.
    _advise(pages, "MADV_HUGEPAGE")
    return torch.frombuffer(pages, dtype=dtype).view(shape)


@torch.inference_mode(False)
def _file_zeros(shape: tuple[int, ...], dtype: torch.dtype, folder: Path) -> Tensor:
    """Allocate zeros in an unnamed file, which disappears however the process ends."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return host_zeros(shape, dtype)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a disk that fills later kills the process
                os.posix_fallocate(file.fileno(), 0, size)
            pages = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise UserError(
            f"cannot keep {_format_bytes(size)} of replay in {folder}: {error}"
        ) from None
    _advise(pages, "MADV_RANDOM")
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def _advise(pages: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has each
        pages.madvise(getattr(mmap, advice))


def check_room(what: str, size: int, place: torch.device | Path) -> None:
    """Raise unless `size` more bytes fit on a device, or on the disk that holds a folder."""
    if isinstance(place, Path):
        existing = next(x for x in (place.absolute(), *place.absolute().parents) if x.exists())
        free: float = shutil.disk_usage(existing).free
        where, advice = f"disk in {place}", ""
    elif place.type == "cpu":
        free, where, advice = free_memory(), "memory", ", or set buffer_on to 'disk'"
    else:
        free, where = _free_on(place), f"memory on {place}"
        advice = ", or set buffer_on to 'memory' or 'disk'"
    if size > free:
        raise UserError(
            f"{what} needs {_format_bytes(size)} of {where}, and {_format_bytes(free)} is free. "
            f"Lower buffer_size{advice}"
        )


def _free_on(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def free_memory() -> float:
    """Return the bytes that this process can still take, within any limit of its container."""
    free = math.inf
    with contextlib.suppress(AttributeError, ValueError, OSError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, KeyError):
        free = 1024 * _table(_SYSTEM / "proc/meminfo")["MemAvailable:"]
    with contextlib.suppress(OSError):
        for line in (_SYSTEM / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(name.lstrip("/"))
                for level in (group, *group.parents):
                    folder = _SYSTEM / "sys/fs/cgroup" / controllers / level
                    free = min(free, _left_in_group(folder, bool(controllers)))
    return free


def _left_in_group(folder: Path, version_1: bool) -> float:
    limit, used = ("memory.limit_in_bytes", "total_rss") if version_1 else ("memory.max", "anon")
    try:
        return max(0, int((folder / limit).read_text()) - _table(folder / "memory.stat")[used])
    except (OSError, KeyError, ValueError):  # no limit is written "max"
        return math.inf


def _table(file: Path) -> dict[str, int]:
    rows = (line.split() for line in file.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"
