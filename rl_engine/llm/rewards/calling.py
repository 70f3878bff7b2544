"""Call reward functions under a time limit, on a whole batch or on its parts as they come.

Plain functions run in order on the calling thread. There signals work, a hang can be interrupted,
and draws from the global generators repeat when a run is resumed. Async functions then run
together.
"""

import asyncio
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """

    def __init__(
        self, functions: Mapping[str, RewardFunction], timeout: float | None, threads: int
    ) -> None:
        self._functions, self._timeout = functions, timeout
        movable = [name for name, x in functions.items() if not (x.is_async or x.main_thread)]
        lanes = [_Lane() for _ in range(min(threads, len(movable)))]
        self._lanes = dict(zip(movable, itertools.cycle(lanes)))
        self._calls: list[Call] = []
        self._here: deque[Call] = deque()  # what this thread has yet to call
        self._elsewhere: dict[Future[None], Call] = {}

    def add(self, names: Sequence[str], batch: RewardBatch, first: int, *, early: bool) -> None:
        """Have these functions score `batch`. `early` async ones start on the loop's own thread."""
        for call in (Call(name, batch, first) for name in names):
            self._calls.append(call)
            if lane := self._lanes.get(call.name):
                self._elsewhere[lane.add(functools.partial(self._make, call))] = call
            elif early and self._functions[call.name].is_async:
                self._elsewhere[concurrency.in_event_loop(self._await(call))] = call
            else:
                self._here.append(call)

    def poll(self) -> None:
        """Make one of this thread's calls, and raise the error of any call that has failed."""
        for lane in self._lanes.values():
            lane.start(if_idle=True)
        if self._here:
            self._make_here(self._here.popleft())
        self._collect([future for future in self._elsewhere if future.done()])

    def finish(self) -> list[Call]:
        """Make the calls that are left, and return all of them with their results."""
        for lane in self._lanes.values():
            lane.start(if_idle=False)
        awaited = [call for call in self._here if self._functions[call.name].is_async]
        for call in self._here:
            if call not in awaited:
                self._make_here(call)
        self._await_all(awaited)
        self._collect(list(self._elsewhere))
        # A plain function, such as a decorator's wrapper, may have returned something to await.
        self._await_all([call for call in self._calls if inspect.isawaitable(call.result)])
        return self._calls

    def close(self) -> None:
        """Cancel whatever still runs."""
        for future in self._elsewhere:
            future.cancel()
        for lane in self._lanes.values():
            lane.cancel()

    def _make(self, call: Call) -> None:
        call.result = self._functions[call.name](call.batch, call.notes)

    def _make_here(self, call: Call) -> None:
        with _naming_errors(call.name, self._timeout):
            concurrency.call_with_limit(functools.partial(self._make, call), self._timeout)

    async def _await(self, call: Call) -> None:
        if not inspect.isawaitable(call.result):
            self._make(call)
        call.result = await call.result

    def _await_all(self, calls: list[Call]) -> None:
        """Await the calls concurrently. The first failure cancels the others."""
        unfinished = list(calls)

        async def one(call: Call) -> None:
            with _naming_errors(call.name, self._timeout):
                await self._await(call)
            unfinished.remove(call)

        try:
            if calls:
                work = functools.partial(concurrency.gather, map(one, calls))
                concurrency.await_with_limit(work, self._timeout)
        except concurrency.Expired:
            raise _timed_out((unfinished or calls)[0].name, self._timeout) from None

    def _collect(self, futures: Sequence[Future[None]]) -> None:
        for future in futures:
            with _naming_errors(self._elsewhere[future].name, self._timeout):
                concurrency.wait_with_limit(future, self._timeout)
            del self._elsewhere[future]


class _Lane:
    """Calls that run one after another, off the calling thread. A failure ends them."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[], None], Future[None]]] = []
        self._threads: list[Future[None]] = []

    def add(self, work: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._waiting.append((work, future))
        return future

    def start(self, *, if_idle: bool) -> None:
        """Start the calls that are waiting, after any that are under way."""
        before = self._threads[-1:]
        if not self._waiting or (if_idle and not all(thread.done() for thread in before)):
            return
        calls, self._waiting = self._waiting, []

        def run() -> None:
            for thread in before:
                thread.result()
            for work, future in calls:
                try:
                    future.set_result(work())
                except BaseException as error:
                    if not future.done():
                        future.set_exception(error)
                    raise

        self._threads = [*before, concurrency.in_thread(run)]

    def cancel(self) -> None:
        for thread in self._threads:
            thread.cancel()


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
