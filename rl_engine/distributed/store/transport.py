"""The trainer's side of a store: it publishes weights, and reads each trajectory exactly once."""

import json
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_engine.distributed.messages import PayloadError, PolicyWeights, Trajectory
from rl_engine.distributed.store import schema
from rl_engine.distributed.store.checker import TrajectoryChecker
from rl_engine.distributed.store.config import StoreConfig
from rl_engine.distributed.store.connection import Backoff, OutageGuard, retry_for
from rl_engine.distributed.store.lease import Lease
from rl_engine.distributed.store.protocol import MAX_BYTES, Full, Store
from rl_engine.distributed.store.schema import SeenKeys
from rl_engine.errors import UserError
from rl_engine.runs import printable, stop

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25  # between looks at the signals
_PUBLISHING_SHARE = 0.1
_KEPT_ASIDE = 8
_IDLE_WARNING_SECONDS = 30


class Interrupted(Exception):
    """An exchange ended with no trajectory, since the trainer must save, pause or stop first."""


class StoreTransport:
    """A `Transport` through a store. `description` is what samplers are built from.

    A trajectory is acknowledged once it is in `copies` checkpoints. With 0, the run saves none.
    """

    def __init__(
        self,
        store: Store,
        config: StoreConfig,
        description: Mapping[str, Any],
        checker: TrajectoryChecker,
        copies: int,
    ) -> None:
        self.signal = "resume"
        self._store, self._config, self._checker = store, config, checker
        self._description, self._durable = description, copies > 0
        self._id, self._used = uuid.uuid4().hex[:12], UsedTrajectories(config, max(copies, 1))
        self._counts = {"trajectories": 0, "set_aside": 0, "repeats": 0}
        self._lease: Lease | None = None
        self._outages, self._recovered = OutageGuard(), 0
        self._has_checkpoint = self._store_is_full = False
        self._published, self._publish_at, self._poll_at = -1, 0.0, 0.0
        self._waited = 0.0
        self._score: schema.ValidationScore | None = None

    @property
    def must_save(self) -> bool:
        """Whether a checkpoint is due. The first is at once, as it holds the run's id."""
        return self._durable and (self._used.full or not self._has_checkpoint)

    def open(self, weights: PolicyWeights) -> None:
        """Claim the run's name. Call it after any checkpoint has been loaded."""
        retry_for(self._config.connect_seconds, lambda: self._open(weights))

    def exchange(self, weights: PolicyWeights) -> list[Trajectory]:
        began, idle, warned = time.monotonic(), Backoff(0.001, 0.05), False
        try:
            while True:
                if self._used.full and not self._durable:
                    self._used.saved()
                if stop.requested() or self._used.full:
                    raise Interrupted
                with self._outages:
                    self._poll(weights)
                    if self.signal in ("pause", "stop"):
                        raise Interrupted
                    if self._publishing_is_due(weights):
                        self._publish(weights)
                    if found := self._store.peek():
                        if trajectory := self._accept(*found):
                            return [trajectory]
                        continue
                    if self._store_is_full:  # and all is read, so a checkpoint frees the most
                        self._store.post({"full": None})
                        self._store_is_full = False
                        self._used.short_of_room = bool(self._used.held)
                        continue
                    if self._config.publish_every is None:  # there is time for it now
                        self._publish(weights)
                    if not warned and time.monotonic() - began > _IDLE_WARNING_SECONDS:
                        warned = True
                        _log.warning("no sampler has sent anything for %d s", _IDLE_WARNING_SECONDS)
                    idle.sleep()
        finally:
            self._waited += time.monotonic() - began

    def wait_while_paused(self, weights: PolicyWeights) -> None:
        idle = Backoff(_POLL_SECONDS, _POLL_SECONDS)
        while self.signal == "pause" and not stop.requested():
            with self._outages:
                self._poll(weights)
                self._publish(weights)
                idle.sleep()

    def saved(self) -> None:
        """Record that a checkpoint was saved."""
        self._has_checkpoint = True
        self._used.saved()

    def close(self, weights: PolicyWeights, *, finished: bool) -> None:
        """Leave the store. Samplers stop if the run is `finished`, and otherwise wait."""
        lease = self._lease
        if lease is None or lease.ended:
            return
        lease.end()
        if finished and not (self._durable and self._used.unsaved):
            self._used.mark_all_safe()

        def leave() -> None:
            self._poll_at = 0.0
            self._poll(weights)
            if all(x.isfinite().all() for x in weights.network.values()):
                self._publish(weights)
            ended = {"signal": "stop", "finished": True}
            self._store.post({"beat": None} | (ended if finished else {}))

        try:
            retry_for(self._config.connect_seconds, leave)
        except UserError as error:
            _log.warning("the samplers were not told that the trainer has left: %s", error)

    def metrics(self) -> dict[str, float]:
        waited, self._waited = self._waited, 0.0
        own = {"unacknowledged": len(self._used.held), "outages": self._outages.count}
        metrics = {f"store/{k}": x for k, x in (self._counts | own | {"seconds": waited}).items()}
        score = self._score._asdict() if self._score else {}
        return metrics | {f"validation/{k}": x for k, x in score.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id, "counts": dict(self._counts), "used": self._used.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id, self._counts, self._has_checkpoint = state["id"], dict(state["counts"]), True
        self._used.load_state_dict(state["used"])

    def _open(self, weights: PolicyWeights) -> None:
        lease = Lease(self._store, self._config, self._id)
        found = self._store.fetch(schema.ACKNOWLEDGED) if self._has_checkpoint else None
        if found and (lost := len(SeenKeys.decode(found[1])) - len(self._used)) > 0:
            _log.warning(
                "%d trajectories were acknowledged after this checkpoint, and cannot be read again",
                lost,
            )
        self._announce(lease, weights)
        self._lease = lease

    def _announce(self, lease: Lease, weights: PolicyWeights) -> None:
        """Write all that the store should hold. Samplers start when they see the last note."""
        self._store.publish(schema.DESCRIPTION, 0, json.dumps(self._description).encode())
        self._published = -1
        self._publish(weights)
        self._acknowledge()
        self._rewind()
        run = lease.run._asdict()
        lease.post(self._progress(weights), run=run, signal=self.signal, finished=None)

    def _poll(self, weights: PolicyWeights) -> None:
        """Read the signals, and restore whatever a restart of the database has lost."""
        lease, outages = self._lease, self._outages.count
        assert lease
        if time.monotonic() >= self._poll_at or outages > self._recovered:
            notes = self._store.notes()
            if not lease.intact(notes):
                _log.warning("the store has lost data; samplers send again what is not yet safe")
                self._announce(lease, weights)
            else:
                if outages > self._recovered:  # a take may have been done, and its answer lost
                    self._rewind()
                self.signal = str(notes.get("signal"))
                self._store_is_full = "full" in notes
                self._score = schema.score_of(notes.get("validation"))
                lease.post(self._progress(weights))
            self._recovered, self._poll_at = outages, time.monotonic() + _POLL_SECONDS
        if self._used.to_acknowledge:
            self._acknowledge()

    def _progress(self, weights: PolicyWeights) -> dict[str, int]:
        return {"env_steps": weights.env_steps, **self._counts}

    def _rewind(self) -> None:
        self._store.rewind()
        self._store.take(self._used.held)

    def _acknowledge(self) -> None:
        """Publish the safe keys, then delete their trajectories.

        The order matters, since a sampler resends whatever is neither safe nor in the store.
        """
        used = self._used
        self._store.publish(schema.ACKNOWLEDGED, len(used.safe), used.safe.encode())
        self._store.acknowledge(used.to_acknowledge)
        used.to_acknowledge = []

    def _publishing_is_due(self, weights: PolicyWeights) -> bool:
        if every := self._config.publish_every:
            return weights.version >= self._published + every
        return time.monotonic() >= self._publish_at

    def _publish(self, weights: PolicyWeights) -> None:
        if weights.version != self._published:
            began = time.monotonic()
            self._store.publish(schema.WEIGHTS, weights.version, weights.encode())
            self._published = weights.version
            self._publish_at = began + (time.monotonic() - began) / _PUBLISHING_SHARE

    def _accept(self, key: str, payload: bytes) -> Trajectory | None:
        """Take one trajectory. Nothing is counted until the last call to the store returns."""
        used, counts, trajectory = self._used, self._counts, None
        if key in used:
            (self._store.acknowledge if key in used.safe else self._store.take)([key])
            counts["repeats"] += 1
            return None
        try:
            trajectory = self._checker.read(key, payload, self._id)
        except PayloadError as error:
            self._set_aside(key[:200], payload, str(error))
        self._store.take([key])
        used.add(key, len(payload))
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


class UsedTrajectories:
    """Tracks which trajectories the trainer has used, and which are safe to acknowledge.

    A trajectory is safe once it is in `copies` checkpoints. With two, a resume that falls back from
    a damaged checkpoint to the one before still finds in the store all that came between them.
    """

    def __init__(self, config: StoreConfig, copies: int) -> None:
        self.safe = SeenKeys()
        self.to_acknowledge: list[str] = []
        """The keys that are safe, and perhaps still in the store."""
        # The sizes, by key, of the trajectories in no checkpoint, then of those in one.
        self._ages: list[dict[str, int]] = [{} for _ in range(copies)]
        self._bytes = 0
        self.short_of_room = False
        """Whether the database itself is full, before the backlog's own limits."""
        self._room = (config.backlog - config._waiting_limit) // copies
        self._byte_room = config.backlog_mb * 2**20 / copies

    def __len__(self) -> int:
        return len(self.safe) + sum(map(len, self._ages))

    def __contains__(self, key: str) -> bool:
        return any(key in age for age in self._ages) or key in self.safe

    @property
    def held(self) -> list[str]:
        """The keys that are used and not yet safe."""
        return [key for age in self._ages for key in age]

    @property
    def unsaved(self) -> int:
        return len(self._ages[0])

    @property
    def full(self) -> bool:
        """Whether the backlog has no room for one more, until there is a checkpoint."""
        return self.short_of_room or self.unsaved >= self._room or self._bytes >= self._byte_room

    def add(self, key: str, size: int) -> None:
        self._ages[0][key] = size
        self._bytes += size

    def saved(self) -> None:
        """Record that all trajectories so far are in one more checkpoint."""
        for key in self._ages.pop():
            self.safe.add(key)
            self.to_acknowledge.append(key)
        self._ages.insert(0, {})
        self._bytes, self.short_of_room = 0, False

    def mark_all_safe(self) -> None:
        """Count all as safe, when no further checkpoint will come."""
        for _ in range(len(self._ages)):
            self.saved()

    def state_dict(self) -> dict[str, Any]:
        return {"safe": self.safe.encode().decode(), "ages": [list(age) for age in self._ages]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state, and count the checkpoint that it came from as saved."""
        copies, self.safe = len(self._ages), SeenKeys.decode(state["safe"].encode())
        self._ages = [dict.fromkeys(keys, 0) for keys in state["ages"]]
        self._ages += [{}] * (copies - len(self._ages))  # keep_checkpoints may have changed
        self.saved()
        if len(self._ages) > copies:
            self.saved()
            del self._ages[copies:]
