"""Runs a user's function, plain or async, with a time limit."""

import asyncio
import concurrent.futures
import functools
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_REPEAT_SECONDS = 0.05  # a bare `except:` in the user's loop can swallow one interruption


class Expired(BaseException):
    """Not an Exception, so that `except Exception: return 0` cannot turn it into a score."""


def call(function: Callable[[], T], seconds: float | None) -> T:
    """`function()`, or `Expired` once it has taken `seconds`."""
    if seconds is None:
        return function()
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM"):
        return _call_under_signal(function, seconds)
    # No signal reaches this thread, so the function gets one that can be left behind.
    return wait(in_thread(function), seconds)


def in_thread(function: Callable[[], T]) -> "concurrent.futures.Future[T]":
    """Begin `function` on a thread that will not keep the process alive; follow with `wait`."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="reward", daemon=True).start()
    return future


def start(awaitable: Awaitable[T]) -> "concurrent.futures.Future[T]":
    """Begin `awaitable` on a background event loop; follow with `wait`."""

    async def guarded() -> T:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop itself
            raise RuntimeError(f"it tried to exit: {error!r}") from error

    return asyncio.run_coroutine_threadsafe(guarded(), _shared_loop(os.getpid()).loop)


def run(function: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    """Await `function()`, or raise `Expired` once it has taken `seconds`.

    The main thread runs the event loop meanwhile if it can, so that the function may use signals.
    """
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or asyncio._get_running_loop():  # a notebook's main thread has a loop of its own
        future = start(function())
        try:
            return wait(future, seconds)
        finally:
            future.cancel()

    def here() -> T:
        with _shared_loop(os.getpid()).on_this_thread() as loop:
            task = asyncio.ensure_future(function(), loop=loop)
            try:
                return loop.run_until_complete(task)
            finally:
                task.cancel()

    return call(here, seconds)


def wait(future: "concurrent.futures.Future[T]", seconds: float | None) -> T:
    try:
        future.exception(seconds)
    except TimeoutError:
        raise Expired from None
    return future.result()


class _SharedLoop:
    """The event loop of all tools and rewards, since users' clients bind to the first they meet."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._run_in_background()

    @contextmanager
    def on_this_thread(self) -> Iterator[asyncio.AbstractEventLoop]:
        """Stop the loop's own thread for the length of the block, so the caller can run it."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        try:
            self._thread.join()
            yield self.loop
        finally:
            self._run_in_background(after=self._thread)

    def _run_in_background(self, after: threading.Thread | None = None) -> None:
        def serve() -> None:
            if after:  # which is still alive if a blocked loop made the caller give up
                after.join()
            self.loop.run_forever()

        self._thread = threading.Thread(target=serve, name="async functions", daemon=True)
        self._thread.start()


@functools.cache
def _shared_loop(process: int) -> _SharedLoop:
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
        watcher.join()
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if previous is None else previous)
    if interrupted:
        raise Expired
    return result
