"""A run's use of memory: errors that name the settings to lower, and reuse of freed blocks."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory in the process during the block, for training on the CPU.

    glibc hands large blocks back to the system when they are freed, so every step would fault its
    activations and gradients in again, which takes a tenth of its time. A user's own allocator
    settings are left alone.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The thresholds no longer adapt once set, so they get the values that they would grow to.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
