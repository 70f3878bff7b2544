"""Measures the peak memory of a language model's run, in each phase of its steps."""

import multiprocessing
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar
from unittest import mock

import torch

from benchmarks.measure import reset_peak_memory, resident_megabytes
from rl_engine.llm import minibatches
from rl_engine.llm.learner import Learner
from rl_engine.nn import Optimizer

T = TypeVar("T")

# The phase that begins as each function is called, and the one that begins as it returns.
_BOUNDARIES = [
    (Learner, "advance", "rollout", "saving"),
    (minibatches, "prepare", "targets", "backward"),
    (Optimizer, "step", "optimizer", "optimizer"),
]


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a new interpreter, whose memory holds nothing of this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def a_gpu(**card: Any) -> AbstractContextManager[None]:
    """A block with a `cuda` device: this machine's own, or else the tests' stand-in for `card`."""
    if torch.cuda.is_available():
        return nullcontext()
    from tests.gpu import standin

    return standin.cuda(**card)


def gpu_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the stand-in device"


class Phases:
    """The peak bytes of each phase: on a GPU those of tensors, and else the resident ones."""

    def __init__(self, on_gpu: bool) -> None:
        self.current = "loading"
        self.peaks: dict[str, int] = {}
        self.reserved = 0
        """The most that a GPU's allocator has held."""
        self._on_gpu = on_gpu

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the trainer that is made and run in this block."""
        with ExitStack() as stack:
            for owner, name, *phases in _BOUNDARIES:
                marked = self._between(getattr(owner, name), *phases)
                stack.enter_context(mock.patch.object(owner, name, marked))
            yield
        self._begin(self.current)

    def _between(self, function: Callable[..., T], during: str, after: str) -> Callable[..., T]:
        def call(*args: Any, **kwargs: Any) -> T:
            self._begin(during)
            result = function(*args, **kwargs)
            self._begin(after)
            return result

        return call

    def _begin(self, phase: str) -> None:
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated()
            self.reserved = max(self.reserved, torch.cuda.max_memory_reserved())
            torch.cuda.reset_peak_memory_stats()
        else:
            peak = round(resident_megabytes("VmHWM") * 1e6)
            reset_peak_memory()
        self.peaks[self.current] = max(self.peaks.get(self.current, 0), peak)
        self.current = phase


@contextmanager
def sampling_heap(phases: Phases) -> Iterator[dict[str, int]]:
    """Yield each phase's peak of resident bytes that no file backs, read every 5 ms.

    Linux keeps no peak of its own for these.
    """
    peaks: dict[str, int] = {}
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(0.005):
            phase, now = phases.current, round(resident_megabytes("RssAnon") * 1e6)
            peaks[phase] = max(peaks.get(phase, 0), now)

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield peaks
    finally:
        ended.set()
        thread.join()
