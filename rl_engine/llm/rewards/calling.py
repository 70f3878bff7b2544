"""Call each of a step's reward functions exactly once, under a time limit.

Plain functions run in order on the calling thread. There signals work, a hang can be interrupted,
and draws from the global generators repeat when a run is resumed. Async functions then run
together.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm import concurrency
from rl_engine.llm.rewards.functions import RewardBatch, RewardFunction
from rl_engine.user_code import describe


def call_all(
    functions: Mapping[str, RewardFunction], batch: RewardBatch, timeout: float | None, threads: int
) -> dict[str, Any]:
    """Return each function's result for `batch`.

    With `threads`, plain functions that do not need the main thread run on that many other
    threads, at the same time as the rest.
    """
    calls = {name: functools.partial(function, batch) for name, function in functions.items()}
    plain = [name for name, function in functions.items() if not function.is_async]
    threaded = [name for name in plain if threads and not functions[name].main_thread]
    futures: list[Future[Any]] = []
    for index, name in enumerate(threaded):
        before = futures[index - threads] if index >= threads else None
        futures.append(concurrency.in_thread(functools.partial(_after, before, calls[name])))

    results = {}
    for name in plain:
        if name not in threaded:
            with _naming_errors(name, timeout):
                results[name] = concurrency.call_with_limit(calls[name], timeout)
    results |= _await_all({name: calls[name] for name in calls if name not in plain}, timeout)
    for name, future in zip(threaded, futures, strict=True):
        with _naming_errors(name, timeout):
            results[name] = concurrency.wait_with_limit(future, timeout)
    # A plain function, such as a decorator's wrapper, may have returned something to await.
    late = [name for name in plain if inspect.isawaitable(results[name])]
    results |= _await_all({name: functools.partial(results.get, name) for name in late}, timeout)
    return {name: results[name] for name in functions}


def _after(before: Future[Any] | None, call: Callable[[], Any]) -> Any:
    """Wait for the function that has this thread's turn before `call`, and then call it."""
    if before is not None:
        before.result()
    return call()


def _await_all(calls: Mapping[str, Callable[[], Any]], timeout: float | None) -> dict[str, Any]:
    """Await the calls concurrently. The first failure cancels the others."""
    results: dict[str, Any] = {}

    async def one(name: str) -> None:
        with _naming_errors(name, timeout):
            results[name] = await calls[name]()

    try:
        if calls:
            concurrency.await_with_limit(lambda: concurrency.gather(map(one, calls)), timeout)
    except concurrency.Expired:
        unfinished = [name for name in calls if name not in results] or [*calls]
        raise _timed_out(unfinished[0], timeout) from None
    return results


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
