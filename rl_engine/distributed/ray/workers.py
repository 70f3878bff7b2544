"""A place for one worker, which is filled again when that worker dies."""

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
_LOOK_SECONDS = 0.25
_CLOSE_SECONDS = 3
_SLOW_START_SECONDS = 60


class WorkerError(NamedTuple):
    """An exception in a worker. It is returned, so that whatever Ray raises means a death."""

    by_user: bool
    message: str
    traceback: str


class RayWorker:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._fault: WorkerError | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        """After a fault, the calls that were queued behind it get the same."""
        if self._fault is None:
            try:
                return getattr(self, f"_{method}")(*arguments)
            except (Exception, SystemExit) as error:
                by_user = isinstance(error, UserError)
                message = str(error) if by_user else describe(error)
                self._fault = WorkerError(by_user, message, traceback.format_exc())
        return self._fault

    def close(self) -> None:
        self._stack.close()


class RestartingWorker:
    """Calls are answered in order, each to its `receive`. A death loses those not yet answered.

    `replaced` is called once a new worker is on its way, to give it its first orders.
    """

    def __init__(
        self,
        label: str,
        payload: WorkerPayload,
        config: RayConfig,
        replaced: Callable[[], None],
        kind: type[RayWorker],
    ) -> None:
        self.label, self.restarts = label, 0
        self.fault: Exception | None = None
        """What the worker raised, or why there will be no other."""
        self._parcel, self._config, self._replaced = payload, config, replaced
        self._owed: deque[tuple[Any, str, Callable[[Any], None] | None]] = deque()
        self._kind = _remote(cast(Hashable, kind))
        self._deaths = 0  # since the last delivery
        self._start()

    @property
    def busy(self) -> bool:
        return bool(self._owed)

    @property
    def starting(self) -> bool:
        return self.busy and self._owed[0][1] in ("prepare", "begin")

    def ask(
        self, method: str, *arguments: Any, receive: Callable[[Any], None] | None = None
    ) -> None:
        if not self._owed:
            self._heard_at = time.monotonic()
        self._owed.append((self._actor.call.remote(method, *arguments), method, receive))

    def check(self) -> None:
        if self.fault:
            raise self.fault

    def _start(self) -> None:
        needs = {"num_cpus": self._config.collector_cpus, "num_gpus": self._config.collector_gpus}
        self._actor = self._kind.options(**needs).remote()
        self.ask("prepare", self._parcel)

    def _take(self) -> None:
        reference, method, receive = self._owed.popleft()
        try:
            answer = ray.get(reference)
        except RayError as error:
            return self._replace(f"died ({_cause(error)})")
        self._heard_at = time.monotonic()
        if isinstance(answer, WorkerError):
            kind = UserError if answer.by_user else RuntimeError
            self.fault = kind(f"{answer.message} (in {self.label})")
            self.fault.__cause__ = WorkerTraceback(f"\n{answer.traceback}")
            self._owed.clear()
        elif receive:
            if method != "state":
                self._deaths = 0
            receive(answer)

    def _watch(self) -> None:
        limit = self._config.collector_timeout
        if limit and self.busy and not self.starting and time.monotonic() - self._heard_at > limit:
            self._replace(f"gave no answer in {limit:g} s")

    def _replace(self, what: str) -> None:
        ray.kill(self._actor)
        self._owed.clear()
        self._deaths += 1
        if self._deaths > self._config.collector_restarts:
            self.fault = UserError(
                f"{self.label} {what}. That is {self._deaths} in a row, and collector_restarts is "
                f"{self._config.collector_restarts}. Its work may crash its process or run out of "
                "memory; with no workers it runs in the trainer, where that shows"
            )
            return
        _log.warning("%s %s, and is being replaced", self.label, what)
        self.restarts += 1
        self._start()
        self._replaced()


@cache
def _remote(kind: Any) -> Any:
    options: dict[str, Any] = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
    return ray.remote(**options)(kind)


def poll_workers(workers: Sequence[RestartingWorker], *, wait: bool) -> None:
    """Takes the answers that are there. With `wait`, it first waits a moment for one."""
    while owed := {worker._owed[0][0]: worker for worker in workers if worker.busy}:
        count, timeout = (1, _LOOK_SECONDS) if wait else (len(owed), 0)
        ready, _ = ray.wait(list(owed), num_returns=count, timeout=timeout)
        if not ready:
            break
        for reference in ready:
            owed[reference]._take()
        wait = False
    for worker in workers:
        worker._watch()


def wait_until_started(workers: Sequence[RestartingWorker]) -> None:
    """Waits for new workers to start, and raises if one cannot."""
    warn_at = time.monotonic() + _SLOW_START_SECONDS
    while late := [worker.label for worker in workers if worker.busy]:
        poll_workers(workers, wait=True)
        for worker in workers:
            worker.check()
        if time.monotonic() > warn_at:
            warn_at = float("inf")
            free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
            _log.warning("still waiting for %s; the cluster has free %s", ", ".join(late), free)


def stop_workers(workers: Sequence[RestartingWorker]) -> None:
    """Gives the envs a moment to close, and ends the workers."""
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
    """Each worker owes one answer at most, so nothing queues up."""

    def __init__(
        self, label: str, kind: type[RayWorker], payload: WorkerPayload, config: RayConfig
    ) -> None:
        self._label, self._closed = label, False
        self._make = lambda i: RestartingWorker(
            f"{label} {i}", payload, config, self.holds[i].clear, kind
        )
        self.holds: list[dict[str, Any]] = [{} for _ in range(config.collectors)]
        """The caller's notes on what each worker has been given. A death empties them."""
        self.workers = [self._make(i) for i in range(config.collectors)]

    def run(
        self, method: str, shares: Mapping[int, tuple[Any, ...]], supply: Callable[[], None] | None
    ) -> dict[int, Any]:
        """Each share's answer. `supply` gives the workers what they lack, before each try."""
        if self._closed:
            raise UserError(f"each {self._label} ended with its `with RayWorkers(...)` block")
        answers: dict[int, Any] = {}
        try:
            while missing := shares.keys() - answers.keys():
                wait_until_started(self.workers)
                if supply:
                    supply()
                for i in missing:
                    self.workers[i].ask(method, *shares[i], receive=partial(answers.__setitem__, i))
                self.wait()
        except BaseException:
            self._forget_faults()
            raise
        return answers

    def wait(self) -> None:
        """Until each call has been answered, or lost with its worker."""
        while any(worker.busy and not worker.starting for worker in self.workers):
            poll_workers(self.workers, wait=True)
            for worker in self.workers:
                worker.check()

    def close(self) -> None:
        self._closed = True
        stop_workers(self.workers)

    def _forget_faults(self) -> None:
        """A script may go on after a reward has raised, and a worker stays faulty once it is."""
        for i, worker in enumerate(self.workers):
            if worker.fault or worker.busy:
                stop_workers([worker])
                self.holds[i].clear()
                self.workers[i] = self._make(i)
