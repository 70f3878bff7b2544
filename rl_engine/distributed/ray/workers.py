"""Ray workers that restart after a crash, and a pool that shares a call between them."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError

from rl_engine.distributed.ray.config import RayConfig
from rl_engine.distributed.ray.payload import WorkerPayload
from rl_engine.envs.workers import WorkerTraceback
from rl_engine.errors import UserError
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 3
_SLOW_START_SECONDS = 60


class WorkerError(NamedTuple):
    """An exception in a worker. It is returned, so anything that Ray raises means a crash."""

    by_user: bool
    message: str
    traceback: str


class RayWorker:
    """The base of the classes that run in a Ray actor."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._error: WorkerError | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Run the method `_<method>`. After an exception, every later call returns that error."""
        if self._error is None:
            try:
                return getattr(self, f"_{method}")(*arguments)
            except (Exception, SystemExit) as error:
                by_user = isinstance(error, UserError)
                message = str(error) if by_user else describe(error)
                self._error = WorkerError(by_user, message, traceback.format_exc())
        return self._error

    def close(self) -> None:
        self._stack.close()


class RestartingWorker:
    """The trainer's handle on a Ray worker, which it restarts after a crash.

    Calls are answered in order, and a crash loses those not yet answered. `on_restart` is called
    once the new worker is starting, to submit its first calls.
    """

    def __init__(
        self,
        label: str,
        payload: WorkerPayload,
        config: RayConfig,
        on_restart: Callable[[], None],
        kind: type[RayWorker],
    ) -> None:
        self.label, self.restarts = label, 0
        self.error: Exception | None = None
        """What the worker raised, or why it will not be restarted again."""
        self._payload, self._config, self._on_restart = payload, config, on_restart
        self._pending: deque[tuple[Any, str, Callable[[Any], None] | None]] = deque()
        self._kind = _remote(cast(Hashable, kind))
        self._deaths = 0  # since the last delivery
        self._start()

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    @property
    def starting(self) -> bool:
        return self.busy and self._pending[0][1] in ("prepare", "begin")

    def submit(
        self, method: str, *arguments: Any, receive: Callable[[Any], None] | None = None
    ) -> None:
        """Queue a call. `poll_workers` passes its answer to `receive`."""
        if not self._pending:
            self._heard_at = time.monotonic()
        self._pending.append((self._actor.call.remote(method, *arguments), method, receive))

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    def _start(self) -> None:
        needs = {"num_cpus": self._config.collector_cpus, "num_gpus": self._config.collector_gpus}
        self._actor = self._kind.options(**needs).remote()
        self.submit("prepare", self._payload)

    def _receive(self) -> None:
        reference, method, receive = self._pending.popleft()
        try:
            answer = ray.get(reference)
        except RayError as error:
            return self._restart(f"died ({_cause(error)})")
        self._heard_at = time.monotonic()
        if isinstance(answer, WorkerError):
            kind = UserError if answer.by_user else RuntimeError
            self.error = kind(f"{answer.message} (in {self.label})")
            self.error.__cause__ = WorkerTraceback(f"\n{answer.traceback}")
            self._pending.clear()
        elif receive:
            if method != "state":
                self._deaths = 0
            receive(answer)

    def _check_timeout(self) -> None:
        limit = self._config.collector_timeout
        if limit and self.busy and not self.starting and time.monotonic() - self._heard_at > limit:
            self._restart(f"gave no answer in {limit:g} s")

    def _restart(self, what: str) -> None:
        ray.kill(self._actor)
        self._pending.clear()
        self._deaths += 1
        if self._deaths > self._config.collector_restarts:
            self.error = UserError(
                f"{self.label} {what}. That is {self._deaths} in a row, and --collector-restarts "
                f"is {self._config.collector_restarts}. Its work may crash its process or run out "
                "of memory. With no workers it runs in the trainer, where the cause will show"
            )
            return
        _log.warning("%s %s, and is being replaced", self.label, what)
        self.restarts += 1
        self._start()
        self._on_restart()


@cache
def _remote(kind: Any) -> Any:
    options: dict[str, Any] = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
    return ray.remote(**options)(kind)


def poll_workers(workers: Sequence[RestartingWorker], *, wait: bool) -> None:
    """Receive the answers that are ready. With `wait`, first wait a moment for one."""
    while pending := {worker._pending[0][0]: worker for worker in workers if worker.busy}:
        count, timeout = (1, _POLL_SECONDS) if wait else (len(pending), 0)
        ready, _ = ray.wait(list(pending), num_returns=count, timeout=timeout)
        if not ready:
            break
        for reference in ready:
            pending[reference]._receive()
        wait = False
    for worker in workers:
        worker._check_timeout()


def poll_or_raise(workers: Sequence[RestartingWorker], *, wait: bool) -> None:
    """Call `poll_workers`, then raise the error of any worker that has failed."""
    poll_workers(workers, wait=wait)
    for worker in workers:
        worker.raise_if_failed()


def wait_until_started(workers: Sequence[RestartingWorker]) -> None:
    """Wait for new workers to start, and raise if one cannot."""
    warn_at = time.monotonic() + _SLOW_START_SECONDS
    while late := [worker.label for worker in workers if worker.busy]:
        poll_or_raise(workers, wait=True)
        if time.monotonic() > warn_at:
            warn_at = float("inf")
            free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
            _log.warning("still waiting for %s; the cluster has free %s", ", ".join(late), free)


def stop_workers(workers: Sequence[RestartingWorker]) -> None:
    """Give the envs a moment to close, and end the workers."""
    with suppress(RayError):
        closing = [worker._actor.close.remote() for worker in workers if not worker.starting]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
    for worker in workers:
        ray.kill(worker._actor)


def _cause(error: RayError) -> str:
    text = " ".join(str(error).split())
    if "connection error code" in text or "Owner worker" in text:
        return "its process was killed or crashed"
    return f"{text:.300}"


class WorkerPool:
    """Workers that each do a share of a call, and do it again if they crash.

    Each worker has at most one call pending, so nothing queues up.
    """

    def __init__(
        self, label: str, kind: type[RayWorker], payload: WorkerPayload, config: RayConfig
    ) -> None:
        self._label, self._closed = label, False
        self._make = lambda i: RestartingWorker(
            f"{label} {i}", payload, config, self.loaded[i].clear, kind
        )
        self.loaded: list[dict[str, Any]] = [{} for _ in range(config.collectors)]
        """The caller's record of what each worker has loaded. A restart empties it."""
        self.workers = [self._make(i) for i in range(config.collectors)]

    def run(
        self, method: str, shares: Mapping[int, tuple[Any, ...]], supply: Callable[[], None] | None
    ) -> dict[int, Any]:
        """Return each share's answer. Before each try, `supply` sends what the workers lack."""
        if self._closed:
            raise UserError(f"each {self._label} ended with its `with RayWorkers(...)` block")
        answers: dict[int, Any] = {}
        try:
            while missing := shares.keys() - answers.keys():
                wait_until_started(self.workers)
                if supply:
                    supply()
                for i in missing:
                    self.workers[i].submit(
                        method, *shares[i], receive=partial(answers.__setitem__, i)
                    )
                self.wait()
        except BaseException:
            self.replace_failed()
            raise
        return answers

    def offer(
        self, index: int, method: str, arguments: tuple[Any, ...], receive: Callable[[Any], None]
    ) -> None:
        """Start a call if that worker is free. One that gets no answer is left for `run`."""
        if not (self._closed or self.workers[index].busy):
            self.workers[index].submit(method, *arguments, receive=receive)

    def poll(self) -> None:
        """Receive the answers that are ready, and raise the error of any worker that has failed."""
        if not self._closed:
            poll_or_raise(self.workers, wait=False)

    def wait(self) -> None:
        """Wait until each call has been answered, or lost with its worker."""
        while not self._closed and any(x.busy and not x.starting for x in self.workers):
            poll_or_raise(self.workers, wait=True)

    def close(self) -> None:
        self._closed = True
        stop_workers(self.workers)

    def replace_failed(self) -> None:
        """Replace the workers that raised, since a script may catch the error and go on."""
        for i, worker in enumerate(self.workers):
            if (worker.error or worker.busy) and not self._closed:
                stop_workers([worker])
                self.loaded[i].clear()
                self.workers[i] = self._make(i)
