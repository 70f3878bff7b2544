"""A trainer's hold on a run's name: claiming it, showing that it lives, and giving it up."""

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
    def __init__(self, store: Store, config: StoreConfig, run_id: str) -> None:
        """Takes the name over from an earlier trainer of this run, or from a run that is over."""
        self._store, self._where = store, f"the run {config.run_name!r} at {config.store}"
        earlier = schema.run_of(notes := store.notes())
        if earlier and earlier.id != run_id:
            self._replace(notes)
        claim = max(time.time_ns(), earlier.claim + 1 if earlier else 0)
        self.run = schema.RunClaim(run_id, claim, config._waiting_limit)
        self._revision = 0
        self._over = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def intact(self, notes: Mapping[str, Any]) -> bool:
        """False if the database has lost what was last posted, as after a restart."""
        run = schema.run_of(notes)
        if run and run.claim > self.run.claim:
            self.end()
            raise UserError(f"another trainer has taken over {self._where}")
        return run == self.run and schema.progress(notes).get("revision", 0) >= self._revision

    def post(self, counts: Mapping[str, int], **notes: Any) -> None:
        self._store.post({"progress": {**counts, "revision": self._revision + 1}, **notes})
        self._revision += 1
        if self._heart.ident is None:
            self._heart.start()

    @property
    def ended(self) -> bool:
        return self._over.is_set()

    def end(self) -> None:
        self._over.set()
        if self._heart.is_alive():
            self._heart.join(timeout=1)  # it may be stuck in a call

    def _beat(self) -> None:
        """On a thread, since an evaluation or a checkpoint may take minutes."""
        count = 0
        while not self._over.wait(schema.BEAT_SECONDS if count else 0):
            count += 1
            with suppress(Unreachable, UserError):  # the main thread meets those too
                self._store.post({"beat": [self.run.claim, count]})

    def _replace(self, notes: Mapping[str, Any]) -> None:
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
