"""Replay the decoding step from CUDA graphs, since kernel launches cost more than its work."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

_log = logging.getLogger(__name__)
# Training and evaluation each have their settings, and neither should evict the other's graphs.
_SETTINGS_KEPT = 4


def padded_size(rows: int) -> int:
    """Round a batch size up to one of the few that get a graph.

    Up to 64 rows a step is bound by reading the weights, so padding costs less than a capture. Past
    that the products take over, and there are up to four sizes to a doubling.
    """
    power = max(8, 1 << (rows - 1).bit_length())
    return power if power <= 64 else rows + -rows % max(power // 8, 32)


class CudaGraphs:
    """One graph for each padded size and each set of settings, captured when it is first needed.

    A graph holds addresses, so its owner must `clear` it before a tensor of the step moves.
    """

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self._device = device
        self._captured: dict[Hashable, dict[int, Any]] = {}  # with the latest settings last
        self._stream: Any = None

    def prepared(
        self,
        step: Callable[[], None],
        state: Tensor,
        size: int,
        settings: Hashable,
        rehearsing: Callable[[], AbstractContextManager[None]],
    ) -> Callable[[], None]:
        """Return a function that does what `step` does: its graph's replay, if it can have one.

        Args:
            state: what `step` changes, other than by writes that it is harmless to repeat. It is
                put back after each of the runs that come before a replay.
            settings: the Python values that the step's launches depend on, other than its size.
            rehearsing: surrounds those runs, and turns off the writes that are too large to undo.
        """
        if not self.enabled:
            return step
        graphs = self._captured[settings] = self._captured.pop(settings, {})
        if len(self._captured) > _SETTINGS_KEPT:
            del self._captured[next(iter(self._captured))]
        if size not in graphs:
            saved = state.clone()
            with rehearsing():
                step()  # Warm up outside the `try`, since an error here is not the graph's.
            try:
                with rehearsing():
                    graphs[size] = self._capture(step, lambda: state.copy_(saved))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.enabled = False
                self.clear()
                reason = str(error).strip().partition("\n")[0]
                _log.warning("decoding cannot use a CUDA graph, so it is slower: %s", reason)
            state.copy_(saved)
        return graphs[size].replay if self.enabled else step

    def clear(self) -> None:
        """Drop all captured graphs."""
        self._captured.clear()

    def _capture(self, step: Callable[[], None], rewind: Callable[[], Any]) -> Any:
        self._stream = stream = self._stream or torch.cuda.Stream(self._device)
        # They can share memory, since no result outlives its replay.
        others = (graph for graphs in self._captured.values() for graph in graphs.values())
        pool = next((graph.pool() for graph in others), None)
        graph = torch.cuda.CUDAGraph()
        rewind()
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                # A trial run gives this stream its BLAS workspace. It also turns a wait for the
                # device into a plain error, before that can break a capture.
                with _raising_on_sync():
                    step()
                rewind()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    step()
        finally:
            torch.cuda.synchronize(self._device)
        return graph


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
