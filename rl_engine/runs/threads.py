"""Keep torch's threads from spinning while another process needs their cores.

Between parallel loops, OpenMP's threads spin for milliseconds. On an idle machine that is fastest.
Beside a busy process, a thread spins through its turn on a core while the thread that it waits for
has none, and a step takes three times as long. `OMP_WAIT_POLICY` is read only as torch loads.

GNU OpenMP does sleep at once, though, whenever it has more threads than the machine has cores. So
while this process is being preempted, a further team of threads is kept asleep. No result changes.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SECONDS = 0.05  # between two looks
_QUIET_LOOKS = 40  # in a row, before the threads spin again
# Each second. A shared core is taken away about a hundred times, and an idle machine's a few.
_PREEMPTIONS, _PREEMPTIONS_PER_THREAD = 50, 5


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Let torch's threads sleep between loops whenever other work competes with the block."""
    chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    libraries = ctypes.CDLL(None) if sys.platform == "linux" else None
    if chosen or torch.get_num_threads() == 1 or not hasattr(libraries, "GOMP_parallel"):
        yield
        return
    most = _PREEMPTIONS + _PREEMPTIONS_PER_THREAD * torch.get_num_threads()
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(libraries, most, ended), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(libraries: Any, most: float, ended: threading.Event) -> None:
    def hold_a_team() -> None:
        """The team lasts as long as the thread that made it. Its members do no work."""
        size = len(os.sched_getaffinity(0)) + 1
        libraries.GOMP_parallel(libraries.sched_yield, None, size, 0)
        quiet = 0
        while quiet < _QUIET_LOOKS and not ended.is_set():
            quiet = 0 if _preemption_rate(ended) > most else quiet + 1

    while not ended.is_set():
        if _preemption_rate(ended) > most and _preemption_rate(ended) > most:
            holder = threading.Thread(target=hold_a_team, daemon=True)
            holder.start()
            holder.join()


def _preemption_rate(ended: threading.Event) -> float:
    """Wait a moment, and return how often each second this process lost a core meanwhile."""
    import resource  # Windows has none.

    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw, time.monotonic()
    ended.wait(_SECONDS)
    count = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - before
    return count / max(time.monotonic() - began, _SECONDS)
