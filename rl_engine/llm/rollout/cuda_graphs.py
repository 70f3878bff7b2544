"""Replay the decoding step from CUDA graphs, since kernel launches cost more than its work."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_log = logging.getLogger(__name__)


def padded_size(rows: int) -> int:
    """Round a batch size up to one of the few that get a graph."""
    return max(8, 1 << (rows - 1).bit_length())


class CudaGraphs:
    """One graph for each padded size, captured when it is first needed.

    A graph holds addresses, so its owner must `clear` it before a tensor of the step moves.
    """

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self._device = device
        self._captured: dict[int, tuple[Any, Tensor]] = {}
        self._stream: Any = None

    def run(self, step: Callable[[int], Tensor], rows: int) -> Tensor:
        """Return `step(n)` for some `n >= rows`. The next call may overwrite the result."""
        size = padded_size(rows)
        if self.enabled and size not in self._captured:
            step(size)  # Warm up outside the `try`, since an error here is not the graph's.
            try:
                self._captured[size] = self._capture(partial(step, size))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.enabled = False
                self.clear()
                reason = str(error).strip().partition("\n")[0]
                _log.warning("decoding cannot use a CUDA graph, so it is slower: %s", reason)
        if not self.enabled:
            return step(rows)
        graph, result = self._captured[size]
        graph.replay()
        return result

    def clear(self) -> None:
        """Drop all captured graphs."""
        self._captured.clear()

    def _capture(self, step: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        self._stream = stream = self._stream or torch.cuda.Stream(self._device)
        # They can share memory, since each result is used up before another graph runs.
        pool = next((graph.pool() for graph, _ in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                # A trial run gives this stream its BLAS workspace. It also turns a wait for the
                # device into a plain error, before that can break a capture.
                with _raising_on_sync():
                    step()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    result = step()
        finally:
            torch.cuda.synchronize(self._device)
        return graph, result


@contextmanager
def _raising_on_sync() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
