"""A place for one worker, which is filled again when that worker dies."""

import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, cast

import ray
from ray.exceptions import RayError

from rl_engine.distributed.ray._actor import Actor, Fault
from rl_engine.distributed.ray._parcel import Parcel
from rl_engine.distributed.ray._worker import Worker
from rl_engine.distributed.ray.config import RayConfig
from rl_engine.envs.workers import WorkerTraceback
from rl_engine.errors import UserError

_log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_CLOSE_SECONDS = 3
_SLOW_START_SECONDS = 60


class Post:
    """Calls are answered in order, each to its `receive`. A death loses those not yet answered.

    `replaced` is called once a new worker is on its way, to give it its first orders.
    """

    def __init__(
        self,
        label: str,
        parcel: Parcel,
        config: RayConfig,
        replaced: Callable[[], None],
        kind: type[Actor] = Worker,
    ) -> None:
        self.label, self.restarts = label, 0
        self.fault: Exception | None = None
        """What the worker raised, or why there will be no other."""
        self._parcel, self._config, self._replaced = parcel, config, replaced
        self._owed: deque[tuple[Any, str, Callable[[Any], None] | None]] = deque()
        self._kind = _remote(cast(Hashable, kind))
        self._deaths = 0  # since the last delivery
        self._hire()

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

    def _hire(self) -> None:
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
        if isinstance(answer, Fault):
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
        self._hire()
        self._replaced()


@cache
def _remote(kind: Any) -> Any:
    options: dict[str, Any] = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
    return ray.remote(**options)(kind)


def listen(posts: Sequence[Post], *, wait: bool) -> None:
    """Takes the answers that are there. With `wait`, it first waits a moment for one."""
    while owed := {post._owed[0][0]: post for post in posts if post.busy}:
        count, timeout = (1, _LOOK_SECONDS) if wait else (len(owed), 0)
        ready, _ = ray.wait(list(owed), num_returns=count, timeout=timeout)
        if not ready:
            break
        for reference in ready:
            owed[reference]._take()
        wait = False
    for post in posts:
        post._watch()


def settle(posts: Sequence[Post]) -> None:
    """Waits for new workers to start, and raises if one cannot."""
    warn_at = time.monotonic() + _SLOW_START_SECONDS
    while late := [post.label for post in posts if post.busy]:
        listen(posts, wait=True)
        for post in posts:
            post.check()
        if time.monotonic() > warn_at:
            warn_at = float("inf")
            free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
            _log.warning("still waiting for %s; the cluster has free %s", ", ".join(late), free)


def dismiss(posts: Sequence[Post]) -> None:
    """Gives the envs a moment to close, and ends the workers."""
    with suppress(RayError):
        closing = [post._actor.close.remote() for post in posts if not post.starting]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
    for post in posts:
        ray.kill(post._actor)


def _cause(error: RayError) -> str:
    text = " ".join(str(error).split())
    if "connection error code" in text or "Owner worker" in text:
        return "its process was killed or crashed"
    return f"{text:.300}"
