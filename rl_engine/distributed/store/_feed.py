"""The trainer's side of a store: weights out, and each trajectory in exactly once."""

import json
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_engine.distributed._messages import Trajectory, Weights
from rl_engine.distributed._payload import PayloadError
from rl_engine.distributed.store import _notes
from rl_engine.distributed.store._account import Account
from rl_engine.distributed.store._inspection import Inspector
from rl_engine.distributed.store._ledger import Ledger
from rl_engine.distributed.store._tenure import Tenure
from rl_engine.distributed.store._waiting import Backoff, Outages, within
from rl_engine.distributed.store.config import StoreConfig
from rl_engine.distributed.store.protocol import MAX_BYTES, Full, Store
from rl_engine.errors import UserError
from rl_engine.runs import printable, stop

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25  # between looks at the signals
_PUBLISHING_SHARE = 0.1
_KEPT_ASIDE = 8
_LONELY_SECONDS = 30


class Interrupted(Exception):
    """An exchange gave nothing, since the trainer must save, pause or stop first."""


class StoreFeed:
    """A `Feed`. A trajectory is acknowledged once it is in `copies` checkpoints; with 0, the run
    saves none. `description` is what samplers are built from."""

    def __init__(
        self,
        store: Store,
        config: StoreConfig,
        description: Mapping[str, Any],
        inspector: Inspector,
        copies: int,
    ) -> None:
        self.signal = "resume"
        self._store, self._config, self._inspector = store, config, inspector
        self._description, self._durable = description, copies > 0
        self._id, self._account = uuid.uuid4().hex[:12], Account(config, max(copies, 1))
        self._counts = {"trajectories": 0, "set_aside": 0, "repeats": 0}
        self._tenure: Tenure | None = None
        self._outages, self._recovered = Outages(), 0
        self._has_checkpoint = self._room_is_wanted = False
        self._published, self._publish_at, self._poll_at = -1, 0.0, 0.0
        self._waited = 0.0
        self._score: _notes.Score | None = None

    @property
    def must_save(self) -> bool:
        """The first checkpoint comes at once, since it holds the id that samplers know."""
        return self._durable and (self._account.full or not self._has_checkpoint)

    def open(self, weights: Weights) -> None:
        """Claims the name, after any checkpoint has been loaded."""
        within(self._config.connect_seconds, lambda: self._open(weights))

    def exchange(self, weights: Weights) -> list[Trajectory]:
        began, idle, warned = time.monotonic(), Backoff(0.001, 0.05), False
        try:
            while True:
                if self._account.full and not self._durable:
                    self._account.saved()
                if stop.requested() or self._account.full:
                    raise Interrupted
                with self._outages:
                    self._attend(weights)
                    if self.signal in ("pause", "stop"):
                        raise Interrupted
                    if self._publishing_is_due(weights):
                        self._publish(weights)
                    if found := self._store.peek():
                        if trajectory := self._admit(*found):
                            return [trajectory]
                        continue
                    if self._room_is_wanted:  # and all is read, so a checkpoint frees the most
                        self._store.post({"full": None})
                        self._room_is_wanted = False
                        self._account.short_of_room = bool(self._account.held)
                        continue
                    if self._config.publish_every is None:  # there is time for it now
                        self._publish(weights)
                    if not warned and time.monotonic() - began > _LONELY_SECONDS:
                        warned = True
                        _log.warning("no sampler has sent anything for %d s", _LONELY_SECONDS)
                    idle.sleep()
        finally:
            self._waited += time.monotonic() - began

    def sit_out_pause(self, weights: Weights) -> None:
        idle = Backoff(_POLL_SECONDS, _POLL_SECONDS)
        while self.signal == "pause" and not stop.requested():
            with self._outages:
                self._attend(weights)
                self._publish(weights)
                idle.sleep()

    def saved(self) -> None:
        self._has_checkpoint = True
        self._account.saved()

    def close(self, weights: Weights, *, finished: bool) -> None:
        """After a run's end its samplers stop. Otherwise they wait for it to be resumed."""
        tenure = self._tenure
        if tenure is None or tenure.ended:
            return
        tenure.end()
        if finished and not (self._durable and self._account.unsaved):
            self._account.settle()

        def leave() -> None:
            self._poll_at = 0.0
            self._attend(weights)
            if all(x.isfinite().all() for x in weights.network.values()):
                self._publish(weights)
            ended = {"signal": "stop", "finished": True}
            self._store.post({"beat": None} | (ended if finished else {}))

        try:
            within(self._config.connect_seconds, leave)
        except UserError as error:
            _log.warning("the samplers were not told that the trainer has left: %s", error)

    def metrics(self) -> dict[str, float]:
        waited, self._waited = self._waited, 0.0
        own = {"unacknowledged": len(self._account.held), "outages": self._outages.count}
        metrics = {f"store/{k}": x for k, x in (self._counts | own | {"seconds": waited}).items()}
        score = self._score._asdict() if self._score else {}
        return metrics | {f"validation/{k}": x for k, x in score.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id, "counts": dict(self._counts), "used": self._account.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id, self._counts, self._has_checkpoint = state["id"], dict(state["counts"]), True
        self._account.load_state_dict(state["used"])

    def _open(self, weights: Weights) -> None:
        tenure = Tenure(self._store, self._config, self._id)
        found = self._store.fetch(_notes.ACKNOWLEDGED) if self._has_checkpoint else None
        if found and (lost := len(Ledger.decode(found[1])) - len(self._account)) > 0:
            _log.warning(
                "%d trajectories were acknowledged after this checkpoint, and cannot be read again",
                lost,
            )
        self._announce(tenure, weights)
        self._tenure = tenure

    def _announce(self, tenure: Tenure, weights: Weights) -> None:
        """Writes all that the store should hold. Samplers go on once they see the last note."""
        self._store.publish(_notes.DESCRIPTION, 0, json.dumps(self._description).encode())
        self._published = -1
        self._publish(weights)
        self._acknowledge()
        self._rewind()
        run = tenure.run._asdict()
        tenure.post(self._progress(weights), run=run, signal=self.signal, finished=None)

    def _attend(self, weights: Weights) -> None:
        """Reads the signals, and mends whatever a restart of the database has undone."""
        tenure, outages = self._tenure, self._outages.count
        assert tenure
        if time.monotonic() >= self._poll_at or outages > self._recovered:
            notes = self._store.notes()
            if not tenure.intact(notes):
                _log.warning("the store has lost data; samplers send again what is not yet safe")
                self._announce(tenure, weights)
            else:
                if outages > self._recovered:  # a take may have been done, and its answer lost
                    self._rewind()
                self.signal = str(notes.get("signal"))
                self._room_is_wanted = "full" in notes
                self._score = _notes.score_of(notes.get("validation"))
                tenure.post(self._progress(weights))
            self._recovered, self._poll_at = outages, time.monotonic() + _POLL_SECONDS
        if self._account.owed:
            self._acknowledge()

    def _progress(self, weights: Weights) -> dict[str, int]:
        return {"env_steps": weights.env_steps, **self._counts}

    def _rewind(self) -> None:
        self._store.rewind()
        self._store.take(self._account.held)

    def _acknowledge(self) -> None:
        """The ledger comes first: a sampler sends again what is neither in it nor in the store."""
        account = self._account
        self._store.publish(_notes.ACKNOWLEDGED, len(account.safe), account.safe.encode())
        self._store.acknowledge(account.owed)
        account.owed = []

    def _publishing_is_due(self, weights: Weights) -> bool:
        if every := self._config.publish_every:
            return weights.version >= self._published + every
        return time.monotonic() >= self._publish_at

    def _publish(self, weights: Weights) -> None:
        if weights.version != self._published:
            began = time.monotonic()
            self._store.publish(_notes.WEIGHTS, weights.version, weights.encode())
            self._published = weights.version
            self._publish_at = began + (time.monotonic() - began) / _PUBLISHING_SHARE

    def _admit(self, key: str, payload: bytes) -> Trajectory | None:
        """Nothing is counted until the last call to the store has returned."""
        account, counts, trajectory = self._account, self._counts, None
        if key in account:
            (self._store.acknowledge if key in account.safe else self._store.take)([key])
            counts["repeats"] += 1
            return None
        try:
            trajectory = self._inspector.read(key, payload, self._id)
        except PayloadError as error:
            self._set_aside(key[:200], payload, str(error))
        self._store.take([key])
        account.add(key, len(payload))
        counts["trajectories" if trajectory else "set_aside"] += 1
        return trajectory

    def _set_aside(self, key: str, payload: bytes, reason: str) -> None:
        count = self._counts["set_aside"] + 1
        name = f"aside/{(count - 1) % _KEPT_ASIDE}"
        with suppress(Full):  # Waiting for room would keep the trainer from making any.
            self._store.publish(name, count, payload[:MAX_BYTES])
        self._store.post({name: {"key": key, "reason": reason}})
        if count <= _KEPT_ASIDE or count.bit_count() == 1:
            _log.warning(printable(f"set aside trajectory {key} ({count} so far): {reason}"))
