"""A run's use of memory: errors that name the settings to lower, and reuse of freed blocks."""

import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rl_engine.errors import UserError
from rl_engine.user_code import describe

# torch raises a plain RuntimeError on the CPU, and sizes may overflow before they are allocated.
_TOO_LARGE = re.compile(
    "can't allocate memory|Cannot allocate memory|out of memory|bad_alloc|calculation overflowed"
    "|multiplication overflow|Overflow when unpacking|array is too big|Maximum allowed dimension"
    "|_STATUS_ALLOC_FAILED"  # from cuBLAS and cuDNN
)
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's parameters
_MADV_PAGEOUT = 21


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed, on a GPU or on the host."""
    if isinstance(error, UserError):
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    untyped = isinstance(error, RuntimeError | ValueError | TypeError)
    return untyped and bool(_TOO_LARGE.search(str(error)))


@contextmanager
def naming_lack_of_memory(advice: str) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a UserError that gives `advice`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"out of memory. {advice}. {describe(error)}") from error


def check_fits(what: str, count: int, least_bytes: int) -> None:
    """Refuse a `count` of things that cannot fit, since making them would seem to hang."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if count * least_bytes > memory:
        raise UserError(
            f"{what} is {count:,}, which needs more than this machine's {memory / 1e9:,.0f} GB of "
            "memory. Lower it"
        )


def check_samples_fit(config: Any) -> None:
    """Check that a language model's samples fit in memory. Each takes at least 2 kB."""
    if hasattr(config, "group_size"):
        count = config.prompts_per_step * config.group_size
        check_fits("prompts_per_step times group_size", count, 2000)
        check_fits("eval_samples", config.eval_samples, 2000)
    else:
        check_fits("prompts_per_step", config.prompts_per_step, 2000)


def reusing_memory() -> AbstractContextManager[None]:
    """Keep freed memory in the process during the block, for training on the CPU.

    glibc hands large blocks back to the system when they are freed, so every step would fault its
    activations and gradients in again, which takes a tenth of its time.
    """
    return _allocator({_MMAP_MAX: 0, _TRIM_THRESHOLD: -1})


def returning_memory() -> AbstractContextManager[None]:
    """Give each freed tensor back to the system during the block, so that the heap has no holes."""
    return _allocator({_MMAP_THRESHOLD: 1 << 18})


def page_out(address: int, size: int) -> None:
    """Let Linux reclaim these pages now. Their content is kept, as with any reclaimed page."""
    if sys.platform == "linux":
        start = address + -address % mmap.PAGESIZE
        length = max(address + size - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


@contextmanager
def _allocator(options: Mapping[int, int]) -> Iterator[None]:
    """Set options of glibc's allocator during the block, unless the user has set their own."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in options.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        # The thresholds no longer adapt once set, so they get the values that they would grow to.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
