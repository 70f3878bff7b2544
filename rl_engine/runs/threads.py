"""Keep torch's threads from spinning while another process needs their cores.

Between parallel loops, OpenMP's threads spin for milliseconds. On an idle machine that is fastest.
Beside a busy process, a thread spins through its turn on a core while the thread that it waits for
has none, and a step takes three times as long. `OMP_WAIT_POLICY` is read only as torch loads.

GNU OpenMP does sleep at once, though, whenever it has more threads than the machine has cores. So
while our threads have to wait for cores, a further team is kept asleep. No result changes.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

_SECONDS = 0.2  # between two looks
_QUIET_LOOKS = 5  # in a row, before the threads spin again
_MOST_WAITING = 0.3  # threads on average. It is about 0.8 beside a busy process, and else 0.02.


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Let torch's threads sleep between loops whenever other work competes with the block."""
    chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    idle = torch.get_num_threads() == 1 or torch.cuda.is_initialized()
    libraries = ctypes.CDLL(None) if sys.platform == "linux" else None
    if chosen or idle or not hasattr(libraries, "GOMP_parallel"):
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(libraries, ended), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(libraries: Any, ended: threading.Event) -> None:
    def hold_a_team() -> None:
        """The team lasts as long as the thread that made it. Its members do no work."""
        size = len(os.sched_getaffinity(0)) + 1
        libraries.GOMP_parallel(libraries.sched_yield, None, size, 0)
        quiet = 0
        while quiet < _QUIET_LOOKS and not ended.is_set():
            quiet = 0 if _waiting_threads(ended) > _MOST_WAITING else quiet + 1

    while not ended.is_set():
        if _waiting_threads(ended) > _MOST_WAITING:
            holder = threading.Thread(target=hold_a_team, daemon=True)
            holder.start()
            holder.join()


def _waiting_threads(ended: threading.Event) -> float:
    """Pause, and return how many of our threads were meanwhile waiting for a core, on average."""
    before, began = _seconds_waited(), time.monotonic()
    if ended.wait(_SECONDS):
        return 0
    waited = sum(now - before.get(thread, now) for thread, now in _seconds_waited().items())
    return waited / (time.monotonic() - began)


def _seconds_waited() -> dict[Path, float]:
    found = {}
    with suppress(OSError):  # A thread may end meanwhile, and some kernels keep no such count.
        for thread in Path("/proc/self/task").iterdir():
            found[thread] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return found
