"""A trainer's lease on a run's name in a store."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_engine.distributed.store import schema
from rl_engine.distributed.store.config import StoreConfig
from rl_engine.distributed.store.protocol import Store, Unreachable
from rl_engine.errors import UserError


class Lease:
    """Claims a run's name, sends heartbeats while the trainer lives, and gives the name up."""

    def __init__(self, store: Store, config: StoreConfig, run_id: str) -> None:
        """Take the name over from an earlier trainer of this run, or from a run that is over."""
        self._store, self._where = store, f"the run {config.run_name!r} at {config.store}"
        earlier = schema.run_of(notes := store.notes())
        if earlier and earlier.id != run_id:
            self._replace(notes)
        claim = max(time.time_ns(), earlier.claim + 1 if earlier else 0)
        self.run = schema.RunClaim(run_id, claim, config._waiting_limit)
        self._revision = 0
        self._ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)

    def intact(self, notes: Mapping[str, Any]) -> bool:
        """Whether the database still has what was last posted. Raises if the name was taken."""
        run = schema.run_of(notes)
        if run and run.claim > self.run.claim:
            self.end()
            raise UserError(f"another trainer has taken over {self._where}")
        return run == self.run and schema.progress(notes).get("revision", 0) >= self._revision

    def post(self, counts: Mapping[str, int], **notes: Any) -> None:
        """Post the trainer's counts and other notes. The first call starts the heartbeat."""
        self._store.post({"progress": {**counts, "revision": self._revision + 1}, **notes})
        self._revision += 1
        if self._heartbeat.ident is None:
            self._heartbeat.start()

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def end(self) -> None:
        """Stop the heartbeat."""
        self._ended.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join(timeout=1)  # it may be stuck in a call

    def _send_heartbeats(self) -> None:
        """Run on a thread, since an evaluation or a checkpoint may take minutes."""
        count = 0
        while not self._ended.wait(schema.BEAT_SECONDS if count else 0):
            count += 1
            with suppress(Unreachable, UserError):  # the main thread meets those too
                self._store.post({"beat": [self.run.claim, count]})

    def _replace(self, notes: Mapping[str, Any]) -> None:
        """Clear an earlier run of this name, or raise if it is alive or has something to lose."""
        if schema.has_trainer(self._store):
            raise UserError(f"{self._where} has a trainer already. Choose another --run-name")
        if kept := schema.kept(notes):
            raise UserError(
                f"{self._where} holds {len(kept)} validated weights of an earlier run. Choose "
                "another --run-name, or fetch them with `rl-engine store best` and then run "
                "`rl-engine store delete`"
            )
        if "finished" not in notes and (held := sum(self._store.backlog())):
            raise UserError(
                f"{self._where} holds {held} trajectories of an unfinished run. Choose another "
                "--run-name, continue that run with `rl-engine resume`, or drop them with "
                "`rl-engine store delete`"
            )
        self._store.clear()
