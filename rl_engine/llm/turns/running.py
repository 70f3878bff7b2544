"""Runs the calls of many samples, each with a time limit.

A sample's side of the talk is a generator. It yields a function, and gets back its result or has
its error raised. So a sample's own calls keep their order, and only the user's code leaves the
calling thread.
"""

import ctypes
import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rl_engine.errors import UserError
from rl_engine.llm import concurrency as _deadline

T = TypeVar("T")
Task = Generator[Callable[[], Any], Any, T]

_ASYNC_AT_ONCE = 64
# How Python's signals and sqlite3 say that they are bound to one thread.
_WRONG_THREAD = ("only works in main thread", "can only be used in that same thread")


class TimedOutError(Exception):
    """Raised in a task. No user's function raises it, unlike TimeoutError."""


@dataclass
class _Running:
    task: int
    deadline: float
    thread: threading.Thread | None = None


class Runner:
    """Plain functions run in order on the calling thread, unless `concurrency` is above 1."""

    def __init__(self, seconds: float | None, concurrency: int | None) -> None:
        self._seconds = None if seconds is None or seconds > 1e8 else seconds
        self._concurrency, self._threads = concurrency or _ASYNC_AT_ONCE, (concurrency or 1) > 1

    def run(self, tasks: Sequence[Task[T]], *, in_order: bool = False) -> list[T]:
        """What each task returns. `in_order` keeps plain functions on this thread, as above."""
        inline = in_order or not self._threads
        results: list[Any] = [None] * len(tasks)
        waiting = deque(range(len(tasks)))
        running: dict[Future[Any], _Running] = {}

        def resume(task: int, value: Any = None, error: BaseException | None = None) -> None:
            try:
                function = tasks[task].send(value) if error is None else tasks[task].throw(error)
            except StopIteration as end:
                results[task] = end.value
                return
            deadline = time.monotonic() + (self._seconds or math.inf)
            future, thread = self._start(function, inline)
            running[future] = _Running(task, deadline, thread)

        try:
            while waiting or running:
                if waiting and len(running) < self._concurrency:
                    resume(waiting.popleft())
                    continue
                left = min(call.deadline for call in running.values()) - time.monotonic()
                wait(running, None if left == math.inf else max(left, 0), FIRST_COMPLETED)
                for future, call in list(running.items()):
                    if future.done():
                        del running[future]
                        value, error = self._outcome(future, call.thread is not None)
                        if inspect.isawaitable(value):
                            deadline = time.monotonic() + (self._seconds or math.inf)
                            running[_deadline.start(value)] = _Running(call.task, deadline)
                        else:
                            resume(call.task, value, error)
                    elif time.monotonic() >= call.deadline:
                        _abandon(future, running.pop(future).thread)
                        resume(call.task, error=self._timed_out())
        finally:
            for future, call in running.items():
                _abandon(future, call.thread)
        return results

    def _start(
        self, function: Callable[[], Any], inline: bool
    ) -> tuple[Future[Any], threading.Thread | None]:
        future: Future[Any] = Future()
        if inline or inspect.iscoroutinefunction(function):
            try:
                future.set_result(_deadline.call(function, self._seconds if inline else None))
            except (Exception, SystemExit, _deadline.Expired) as error:
                future.set_exception(error)
            return future, None

        def work() -> None:
            with suppress(_deadline.Expired):  # which may arrive at any point
                try:
                    future.set_result(function())
                except BaseException as error:
                    if not future.done():
                        future.set_exception(error)

        future.set_running_or_notify_cancel()
        # A daemon of its own, unlike a pool's worker, can be left behind if it never returns.
        thread = threading.Thread(target=work, name="tool", daemon=True)
        thread.start()
        return future, thread

    def _outcome(self, future: Future[Any], threaded: bool) -> tuple[Any, Exception | None]:
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None:
            return future.result(), None
        if isinstance(error, _deadline.Expired):
            return None, self._timed_out()
        if threaded and any(sign in str(error) for sign in _WRONG_THREAD):
            raise UserError(
                f"a tool or an environment cannot run on a thread of its own: {error}. "
                "Set tool_concurrency to 1"
            ) from error
        if isinstance(error, Exception):
            return None, error
        return None, RuntimeError(f"it tried to exit: {error!r}")

    def _timed_out(self) -> TimedOutError:
        return TimedOutError(f"timed out after {self._seconds:g} seconds")


def _abandon(future: Future[Any], thread: threading.Thread | None) -> None:
    """Cancel a coroutine, or interrupt a thread: an endless loop would slow all that follows."""
    future.cancel()
    if thread is not None and thread.ident is not None and not future.done():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(_deadline.Expired)
        )
