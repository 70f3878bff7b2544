"""Run users' functions, plain or async, with time limits.

Rewards, tools and environments share these threads and one event loop. On the main thread a signal
enforces the limit, so a function may use signals itself and a hang is interrupted.
"""

import asyncio
import concurrent.futures
import ctypes
import functools
import inspect
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rl_engine.errors import UserError

T = TypeVar("T")
Task = Generator[Callable[[], Any], Any, T]
"""A generator that yields functions for a `TaskScheduler` to call, and returns a `T`."""

_ASYNC_AT_ONCE = 64
# The errors with which Python's signals and sqlite3 say that they are bound to one thread.
_WRONG_THREAD = ("only works in main thread", "can only be used in that same thread")
_REPEAT_SECONDS = 0.05  # a bare `except:` in the user's loop can swallow one interruption


class Expired(BaseException):
    """Interrupts a function that has run out of time.

    It is not an Exception, so `except Exception: return 0` cannot turn it into a score.
    """


class TimedOutError(Exception):
    """Raised in a task whose call timed out. Unlike TimeoutError, no user's function raises it."""


def time_limit(seconds: float | None) -> float | None:
    """Return `seconds`, or None for a limit too long for the system's timers."""
    return None if seconds is None or seconds > 1e8 else seconds


def call_with_limit(function: Callable[[], T], seconds: float | None) -> T:
    """Return `function()`, or raise `Expired` once it has taken `seconds`."""
    if seconds is None:
        return function()
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM"):
        return _call_under_signal(function, seconds)
    # Signals reach only the main thread, so use a thread that can be left behind.
    return wait_with_limit(in_thread(function), seconds)


def in_thread(function: Callable[[], T]) -> "_ThreadFuture[T]":
    """Start `function` on a daemon thread of its own.

    Unlike an executor's worker, such a thread does not hold up the process's exit if it hangs.
    """
    return _ThreadFuture(function)


def in_event_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Start `awaitable` on the shared event loop, which runs in the background."""

    async def guarded() -> T:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop itself
            raise RuntimeError(f"it tried to exit: {error!r}") from error

    return asyncio.run_coroutine_threadsafe(guarded(), _shared_loop(os.getpid()).loop)


def await_with_limit(function: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    """Await `function()`, or raise `Expired` once it has taken `seconds`.

    If it can, the main thread runs the event loop meanwhile, so that the function may use signals.
    """
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or asyncio._get_running_loop():  # a notebook's main thread has a loop of its own
        future = in_event_loop(function())
        try:
            return wait_with_limit(future, seconds)
        finally:
            future.cancel()

    def here() -> T:
        with _shared_loop(os.getpid()).on_this_thread() as loop:
            task = asyncio.ensure_future(function(), loop=loop)
            try:
                return loop.run_until_complete(task)
            finally:
                task.cancel()

    return call_with_limit(here, seconds)


def wait_with_limit(future: Future[T], seconds: float | None) -> T:
    """Return the future's result, or raise `Expired` after `seconds`."""
    try:
        future.exception(seconds)
    except TimeoutError:
        raise Expired from None
    return future.result()


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of them concurrently. The first failure cancels the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class TaskScheduler:
    """Runs the calls of many tasks, each call with a time limit.

    A task is a generator that yields a function, and gets back its result or has its error raised
    at the `yield`. So a task's own calls keep their order, and only those functions ever leave the
    calling thread.

    Args:
        seconds: the time limit of one call.
        concurrency: how many calls may run at once. Above 1, each plain function gets a thread.
            Otherwise plain functions run in order on the calling thread.
    """

    def __init__(self, seconds: float | None, concurrency: int | None) -> None:
        self._seconds = time_limit(seconds)
        self._concurrency = concurrency or _ASYNC_AT_ONCE
        self._uses_threads = (concurrency or 1) > 1

    def run(self, tasks: Sequence[Task[T]], *, in_order: bool = False) -> list[T]:
        """Return each task's result. `in_order` keeps plain functions on the calling thread."""
        inline = in_order or not self._uses_threads
        results: list[Any] = [None] * len(tasks)
        waiting = deque(range(len(tasks)))
        running: dict[Future[Any], tuple[int, float]] = {}  # the task and the deadline of a call

        def resume(task: int, value: Any = None, error: BaseException | None = None) -> None:
            try:
                function = tasks[task].send(value) if error is None else tasks[task].throw(error)
            except StopIteration as end:
                results[task] = end.value
                return
            deadline = self._deadline()
            running[self._start(function, inline)] = task, deadline

        try:
            while waiting or running:
                if waiting and len(running) < self._concurrency:
                    resume(waiting.popleft())
                    continue
                left = min(deadline for _, deadline in running.values()) - time.monotonic()
                seconds = None if left == math.inf else max(left, 0)
                concurrent.futures.wait(running, seconds, FIRST_COMPLETED)
                for future, (task, deadline) in list(running.items()):
                    if future.done():
                        del running[future]
                        value, error = self._outcome(future)
                        if inspect.isawaitable(value):
                            running[in_event_loop(value)] = task, self._deadline()
                        else:
                            resume(task, value, error)
                    elif time.monotonic() >= deadline:
                        del running[future]
                        future.cancel()
                        resume(task, error=self._timed_out())
        finally:
            for future in running:
                future.cancel()
        return results

    def _deadline(self) -> float:
        return time.monotonic() + (self._seconds or math.inf)

    def _start(self, function: Callable[[], Any], inline: bool) -> Future[Any]:
        if not (inline or inspect.iscoroutinefunction(function)):
            return in_thread(function)
        future: Future[Any] = Future()
        try:
            future.set_result(call_with_limit(function, self._seconds if inline else None))
        except (Exception, SystemExit, Expired) as error:
            future.set_exception(error)
        return future

    def _outcome(self, future: Future[Any]) -> tuple[Any, Exception | None]:
        """Return a finished call's result, and the error to raise in its task, if any."""
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None:
            return future.result(), None
        if isinstance(error, Expired):
            return None, self._timed_out()
        if isinstance(future, _ThreadFuture) and any(text in str(error) for text in _WRONG_THREAD):
            raise UserError(
                f"a tool or an environment cannot run on a thread of its own: {error}. "
                "Set --tool-concurrency to 1"
            ) from error
        if isinstance(error, Exception):
            return None, error
        return None, RuntimeError(f"it tried to exit: {error!r}")

    def _timed_out(self) -> TimedOutError:
        return TimedOutError(f"timed out after {self._seconds:g} seconds")


class _ThreadFuture(Future[T]):
    """The result of a function that runs on a daemon thread."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._thread = threading.Thread(
            target=self._run, args=(function,), name="rl-engine", daemon=True
        )
        self._thread.start()

    def cancel(self) -> bool:
        """Raise `Expired` in the thread, since an endless loop would slow all that follows."""
        if self._thread.ident is not None and not self.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident), ctypes.py_object(Expired)
            )
        return False

    def _run(self, function: Callable[[], T]) -> None:
        with suppress(Expired):  # `cancel` may raise it at any point.
            try:
                self.set_result(function())
            except BaseException as error:
                if not self.done():
                    self.set_exception(error)


class _SharedLoop:
    """The one event loop of all tools and rewards.

    There is only one because users' clients bind to the first loop that they meet.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._run_in_background()

    @contextmanager
    def on_this_thread(self) -> Iterator[asyncio.AbstractEventLoop]:
        """Stop the loop's own thread during the block, so that the caller can run the loop."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        try:
            self._thread.join()
            yield self.loop
        finally:
            self._run_in_background(after=self._thread)

    def _run_in_background(self, after: threading.Thread | None = None) -> None:
        def serve() -> None:
            if after:  # It is still alive if the loop was blocked and the caller gave up.
                after.join()
            self.loop.run_forever()

        self._thread = threading.Thread(target=serve, name="async functions", daemon=True)
        self._thread.start()


@functools.cache
def _shared_loop(process: int) -> _SharedLoop:
    """Return this process's loop. The argument keeps a forked child from using its parent's."""
    return _SharedLoop()


def _call_under_signal(function: Callable[[], T], seconds: float) -> T:
    """Run on the main thread, where the function may use SIGALRM itself (math-verify does).

    SIGVTALRM has two senders. A thread sends it by the clock, which ends a blocked call. The
    kernel sends it by CPU time, which ends a regular expression that never yields to that thread.
    """
    deadline = time.monotonic() + seconds
    running, interrupted = True, False
    finished = threading.Event()
    main = threading.get_ident()

    def interrupt(number: int, frame: Any) -> None:
        nonlocal interrupted
        if running and time.monotonic() >= deadline:
            interrupted = True
            raise Expired

    def watch() -> None:
        delay = seconds
        while not finished.wait(delay):
            signal.pthread_kill(main, signal.SIGVTALRM)
            delay = _REPEAT_SECONDS

    watcher = threading.Thread(target=watch, name="reward deadline", daemon=True)
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        watcher.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
        result = function()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        if watcher.is_alive():  # Ctrl-C may have come as it was starting.
            watcher.join()
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if previous is None else previous)
    if interrupted:
        raise Expired
    return result
