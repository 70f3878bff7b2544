"""Copies a run's metrics to the trackers in `report_to`, which can neither stop nor slow it."""

import logging
import math
import numbers
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rl_engine.errors import UserError, require
from rl_engine.runs.folder import RunFolder
from rl_engine.runs.progress import printable
from rl_engine.runs.tracker_clients import Mlflow, Tracker, Wandb

_log = logging.getLogger(__name__)

TRACKERS: dict[str, type[Wandb | Mlflow]] = {"wandb": Wandb, "mlflow": Mlflow}
_PATIENCE = 30.0  # seconds that the run waits for its trackers, at its start and at its end
_RETRY = 60.0  # seconds between attempts at one that has failed


def check(names: Sequence[str], records: Mapping[str, Any] | None = None) -> None:
    """Raise what can be found wrong without the network. `records` are those of a resumed run."""
    for name in names:
        require(name, name, f"report_to has {name}")
        try:
            TRACKERS[name]((records or {}).get(name, {})).check()
        except UserError:
            raise
        except Exception as error:  # such as a variable of theirs with a bad value
            raise UserError(f"report_to has {name}, which failed: {_cause(error)}") from error


@contextmanager
def reporting(
    names: Sequence[str], folder: RunFolder, earlier: Sequence[Mapping[str, Any]]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Start the trackers, and yield the function to call with each new line of metrics.

    A tracker first gets those of the `earlier` lines that it lacks, and no step twice.
    """
    senders: dict[str, _Sender] = {}
    step = earlier[-1]["step"] if earlier else 0

    def remember() -> None:
        known = folder.config.get("trackers", {})
        records = {name: sender.record for name, sender in senders.items() if sender.record}
        if known | records != known:
            folder.update_config({"trackers": known | records})

    def report(metrics: Mapping[str, Any]) -> None:
        for sender in senders.values():
            sender.put(metrics)
        remember()  # of one that was slow to start

    drawn = random.getstate()  # a reward may draw from it, and so do the trackers as they start
    for name in dict.fromkeys(names):
        try:
            tracker = TRACKERS[name](folder.config.get("trackers", {}).get(name, {}))
        except Exception as error:
            _log.warning("%s failed, and the run goes on without it: %s", name, _cause(error))
            continue
        start = partial(tracker.start, folder.path, _settings(folder.config), step)
        senders[name] = _Sender(name, tracker, start, earlier)
    deadline = time.monotonic() + _PATIENCE
    for sender in senders.values():
        sender.tried.wait(deadline - time.monotonic())
    random.setstate(drawn)
    remember()

    failed = True
    try:
        yield report
        failed = False
    finally:
        for sender in senders.values():
            sender.close(failed)
        # An unfinished `steps()` may be closed only as Python exits, when no thread runs any more.
        deadline = time.monotonic() + (0 if sys.is_finalizing() else _PATIENCE)
        for sender in senders.values():
            sender.join(deadline - time.monotonic())
        if not failed:
            remember()


class _Sender:
    """Feeds one tracker from a thread, since a client whose server is down blocks for minutes."""

    def __init__(
        self,
        name: str,
        tracker: Tracker,
        start: Callable[[], int],
        rows: Sequence[Mapping[str, Any]],
    ) -> None:
        self.record: dict[str, Any] = {}
        self.tried = threading.Event()
        self._name, self._tracker, self._start = name, tracker, start
        self._waiting = [_numbers(row) for row in rows]
        self._held: int | None = None  # the last step that the tracker has
        self._news, self._closed = threading.Event(), threading.Event()
        self._run_failed = self._warned = self._done = False
        self._thread = threading.Thread(target=self._work, name=f"rl-engine-{name}", daemon=True)
        self._thread.start()

    def put(self, metrics: Mapping[str, Any]) -> None:
        self._waiting.append(_numbers(metrics))
        self._news.set()

    def close(self, failed: bool) -> None:
        self._run_failed = failed
        self._closed.set()
        self._news.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)
        if not self._done:
            _log.warning(
                "%s may lack some of this run's metrics. They are all in metrics.jsonl, and "
                "resuming the run sends them",
                self._name,
            )

    def _work(self) -> None:
        while True:
            self._news.clear()
            last = self._closed.is_set()
            worked = self._attempt(last)
            self.tried.set()
            if last:
                self._done = worked
                return
            if worked:
                self._news.wait()
            else:
                self._closed.wait(_RETRY)

    def _attempt(self, last: bool) -> bool:
        try:
            if self._held is None:
                self._held = self._start()
                self.record = dict(self._tracker.record)
            count = len(self._waiting)  # more may arrive meanwhile
            if rows := [row for row in self._waiting[:count] if row["step"] > self._held]:
                self._tracker.send(rows)
            del self._waiting[:count]
            if last:
                self._tracker.finish(self._run_failed)
        except Exception as error:
            if not self._warned:
                _log.warning("%s failed, and the run goes on: %s", self._name, _cause(error))
            self._warned = True
            return False
        return True


def _settings(description: Mapping[str, Any]) -> dict[str, Any]:
    inputs = ("algorithm", "env_name", "model", "data", "eval_data", "reward_names")
    return {name: description[name] for name in inputs if name in description} | description[
        "config"
    ]


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the finite numbers among `metrics`."""
    return {k: v for k, v in metrics.items() if isinstance(v, numbers.Real) and math.isfinite(v)}


def _cause(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {' '.join(str(error).split()):.300}")
