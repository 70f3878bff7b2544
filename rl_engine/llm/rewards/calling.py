"""Call reward functions under a time limit, on a whole batch or on its parts as they come.

Plain functions run in order on the calling thread. There signals work, a hang can be interrupted,
and draws from the global generators repeat when a run is resumed. Async functions then run
together.
"""

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm import concurrency
from rl_engine.llm.rewards.functions import RewardBatch, RewardFunction, RewardLog
from rl_engine.user_code import describe


@dataclass(eq=False)
class Call:
    """One function's call on the samples from `first` on."""

    name: str
    batch: RewardBatch
    first: int
    notes: RewardLog = field(default_factory=RewardLog)
    result: Any = None


class RewardCalls:
    """The calls that score one batch. Each is made once, and the first failure ends them all.

    Args:
        threads: plain functions that do not need the main thread run on this many others, at the
            same time as the rest. A function keeps to one, so its own calls never overlap.
        shares_loop: whether tools need the event loop between the calls of `poll`. Async functions
            then run on the loop's own thread until `finish`.
    """

    def __init__(
        self,
        functions: Mapping[str, RewardFunction],
        timeout: float | None,
        threads: int,
        *,
        shares_loop: bool = False,
    ) -> None:
        self._functions, self._timeout, self._shares_loop = functions, timeout, shares_loop
        movable = [name for name, x in functions.items() if not (x.is_async or x.main_thread)]
        self._lanes = {name: i % threads for i, name in enumerate(movable)} if threads else {}
        self._last_in_lane: dict[int, Future[None]] = {}
        self._calls: list[Call] = []
        self._queue: deque[list[Call]] = deque()  # for each part, what this thread is to start
        self._on_threads: dict[Future[None], Call] = {}
        self._awaited: list[Call] = []  # those that have begun and not ended
        self._coroutines = concurrency.Coroutines(timeout)

    def add(self, names: Sequence[str], batch: RewardBatch, first: int = 0) -> None:
        """Have these functions score `batch`. Those that run on other threads start at once."""
        calls = [Call(name, batch, first) for name in names]
        self._calls += calls
        for call in calls:
            if (lane := self._lanes.get(call.name)) is not None:
                work = functools.partial(self._after, self._last_in_lane.get(lane), call)
                future = self._last_in_lane[lane] = concurrency.in_thread(work)
                self._on_threads[future] = call
        if own := [call for call in calls if call.name not in self._lanes]:
            self._queue.append(sorted(own, key=lambda call: self._functions[call.name].is_async))

    def poll(self) -> None:
        """Do this thread's work on one part, and raise the error of any call that has failed."""
        if self._queue:
            self._start(self._queue.popleft(), here=not self._shares_loop)
        with self._naming_timeouts():
            self._coroutines.poll()
        # A call fails with the one before it in its lane, so the latest are looked at first. Then
        # none is found to have failed without the one that is to be named.
        self._collect([future for future in reversed(self._on_threads) if future.done()][::-1])

    def finish(self) -> list[Call]:
        """Make the calls that are left, and return all of them with their results."""
        while self._queue:
            self._start(self._queue.popleft(), here=True)
        with self._naming_timeouts():
            self._coroutines.wait()
        self._collect(list(self._on_threads))
        # A plain function, such as a decorator's wrapper, may have returned something to await.
        for call in self._calls:
            if inspect.isawaitable(call.result):
                self._await(call, functools.partial(getattr, call, "result"), here=True)
        with self._naming_timeouts():
            self._coroutines.wait()
        return self._calls

    def close(self) -> None:
        """Cancel whatever still runs."""
        for future in self._on_threads:
            future.cancel()
        self._coroutines.close()

    def _start(self, calls: list[Call], *, here: bool) -> None:
        for call in calls:
            function = self._functions[call.name]
            work = functools.partial(function, call.batch, call.notes)
            if function.is_async:
                self._await(call, work, here=here)
            else:
                with _naming_errors(call.name, self._timeout):
                    call.result = concurrency.call_with_limit(work, self._timeout)

    def _after(self, before: Future[None] | None, call: Call) -> None:
        """Wait for the call that has this thread's turn before `call`, and then make it."""
        if before is not None:
            before.result()
        call.result = self._functions[call.name](call.batch, call.notes)

    def _collect(self, futures: Sequence[Future[None]]) -> None:
        for future in futures:
            with _naming_errors(self._on_threads[future].name, self._timeout):
                concurrency.wait_with_limit(future, self._timeout)
            del self._on_threads[future]

    def _await(self, call: Call, work: Callable[[], Awaitable[Any]], *, here: bool) -> None:
        async def run() -> None:
            with _naming_errors(call.name, self._timeout):
                call.result = await work()
            self._awaited.remove(call)

        self._awaited.append(call)
        with self._naming_timeouts():
            self._coroutines.start(run, here=here)

    @contextmanager
    def _naming_timeouts(self) -> Iterator[None]:
        try:
            yield
        except concurrency.Expired:
            late = [*self._awaited, *self._calls]
            raise _timed_out(late[0].name, self._timeout) from None


@contextmanager
def _naming_errors(name: str, timeout: float | None) -> Iterator[None]:
    """Turn whatever the function `name` raises into an error that names it."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except concurrency.Expired as error:
        raise _timed_out(name, timeout) from error
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and _was_cancelled():
            raise
        raise UserError(f"reward function {name!r} raised {describe(error)}") from error


def _was_cancelled() -> bool:
    """Return whether the current task was cancelled, as opposed to a task that it waited for."""
    try:
        task = asyncio.current_task()
    except RuntimeError:  # no loop is running
        return False
    return bool(task and task.cancelling())


def _timed_out(name: str, timeout: float | None) -> UserError:
    return UserError(
        f"reward function {name!r} timed out after {timeout:g} seconds. "
        "If it needs longer, raise --reward-timeout"
    )
