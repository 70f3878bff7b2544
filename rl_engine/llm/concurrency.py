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
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from rl_engine.errors import UserError

T = TypeVar("T")
Task = Generator[Callable[[], Any], Any, T]
"""A generator that yields functions for a `TaskScheduler` to call, and returns a `T`."""

_ASYNC_AT_ONCE = 64
# The errors with which Python's signals and sqlite3 say that they are bound to one thread.
_WRONG_THREAD = ("only works in main thread", "can only be used in that same thread")
_REPEAT_SECONDS = 0.05  # a bare `except:` in the user's loop can swallow one interruption
# Each turn of the event loop moves every coroutine on by one `await`, and takes some microseconds.
_TURNS_PER_POLL = 16
_LONGEST_PAUSE_SECONDS = 0.25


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
    if _on_main_thread() and hasattr(signal, "SIGVTALRM"):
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
    return _call_in_event_loop(lambda: awaitable)


def _call_in_event_loop(function: Callable[[], Awaitable[T]]) -> Future[T]:
    """If this is cancelled before it starts, it leaves no coroutine that was never awaited."""

    async def guarded() -> T:
        try:
            return await function()
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop itself
            if isinstance(error, KeyboardInterrupt) and _on_main_thread():
                raise
            raise RuntimeError(f"it tried to exit: {error!r}") from error

    return asyncio.run_coroutine_threadsafe(guarded(), _shared_loop(os.getpid()).loop)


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


class Coroutines:
    """Coroutines on the shared event loop, which go on while the caller does other work.

    The main thread can borrow the loop, so that they may use signals. They then advance only in
    `poll` and `wait`. Any method raises `Expired` if it has taken `seconds`.
    """

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._futures: list[Future[Any]] = []
        self._borrowing = ExitStack()
        self._loop: _EventLoop | None = None  # while it is borrowed
        self._paused_at = 0.0

    def start(self, function: Callable[[], Awaitable[Any]], *, here: bool) -> None:
        """Start `function()`. With `here`, this thread borrows the loop if it can."""
        # A notebook's main thread has a loop of its own.
        if here and not self._loop and _on_main_thread() and not asyncio._get_running_loop():
            borrow = functools.partial(
                self._borrowing.enter_context, _shared_loop(os.getpid()).borrowed()
            )
            self._loop, self._paused_at = call_with_limit(borrow, self._seconds), time.monotonic()
        self._futures.append(_call_in_event_loop(function))

    def poll(self) -> None:
        """Let them do what they can without waiting, and raise the error of any that has failed."""
        if self._loop and self._futures:
            self._run_here(self._loop, _take_turns())
        for future in [future for future in self._futures if future.done()]:
            self._futures.remove(future)
            future.result()

    def wait(self) -> None:
        """Wait until all have ended or one has failed, and give the loop back."""

        async def all_ended() -> None:
            await gather(map(asyncio.wrap_future, self._futures))

        if self._loop:
            self._run_here(self._loop, all_ended())
        elif self._futures:
            wait_with_limit(in_event_loop(all_ended()), self._seconds)
        self.close()

    def close(self) -> None:
        """Cancel those that have not ended, and give the loop back."""
        for future in self._futures:
            future.cancel()
        self._futures, self._loop = [], None
        self._borrowing.close()

    def _run_here(self, loop: "_EventLoop", awaitable: Awaitable[None]) -> None:
        loop.skipped += max(time.monotonic() - self._paused_at - _LONGEST_PAUSE_SECONDS, 0)
        task = asyncio.ensure_future(awaitable, loop=loop)
        try:
            call_with_limit(functools.partial(loop.run_until_complete, task), self._seconds)
        finally:
            task.cancel()
            self._paused_at = time.monotonic()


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


if sys.platform == "win32":
    _PlatformLoop = asyncio.ProactorEventLoop
else:
    _PlatformLoop = asyncio.SelectorEventLoop


class _EventLoop(_PlatformLoop):
    """An event loop whose clock leaves out the long pauses in which no thread ran it.

    Otherwise a long prefill could make a client time out on a request that has been answered.
    """

    skipped = 0.0

    def time(self) -> float:
        return super().time() - self.skipped


class _SharedLoop:
    """The one event loop of all tools and rewards.

    There is only one because users' clients bind to the first loop that they meet.
    """

    def __init__(self) -> None:
        self.loop = _EventLoop()
        self._run_in_background()

    @contextmanager
    def borrowed(self) -> Iterator[_EventLoop]:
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


async def _take_turns() -> None:
    for _ in range(_TURNS_PER_POLL):
        await asyncio.sleep(0)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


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
