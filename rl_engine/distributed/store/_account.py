"""Which trajectories a trainer has used, and which of them are safe to acknowledge."""

from collections.abc import Mapping
from typing import Any

from rl_engine.distributed.store._ledger import Ledger
from rl_engine.distributed.store.config import StoreConfig


class Account:
    """A trajectory is safe once it is in `copies` checkpoints.

    With two, a resume that falls back from a damaged checkpoint to the one before still finds in
    the store all that came between them.
    """

    def __init__(self, config: StoreConfig, copies: int) -> None:
        self.safe = Ledger()
        self.owed: list[str] = []
        """Keys that are safe, and perhaps still in the store."""
        # The sizes by key of those in no checkpoint, then of those in one.
        self._ages: list[dict[str, int]] = [{} for _ in range(copies)]
        self._bytes = 0
        self.short_of_room = False
        """Whether the database itself has run out, before the backlog's own limits."""
        self._room = (config.backlog - config._waiting_limit) // copies
        self._byte_room = config.backlog_mb * 2**20 / copies

    def __len__(self) -> int:
        return len(self.safe) + sum(map(len, self._ages))

    def __contains__(self, key: str) -> bool:
        return any(key in age for age in self._ages) or key in self.safe

    @property
    def held(self) -> list[str]:
        """Used, and not yet safe."""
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
        """All so far are now in one more checkpoint."""
        for key in self._ages.pop():
            self.safe.add(key)
            self.owed.append(key)
        self._ages.insert(0, {})
        self._bytes, self.short_of_room = 0, False

    def settle(self) -> None:
        """Counts all as safe, when no further checkpoint will come."""
        for _ in range(len(self._ages)):
            self.saved()

    def state_dict(self) -> dict[str, Any]:
        return {"safe": self.safe.encode().decode(), "ages": [list(age) for age in self._ages]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As it stood just after that checkpoint was written."""
        copies, self.safe = len(self._ages), Ledger.decode(state["safe"].encode())
        self._ages = [dict.fromkeys(keys, 0) for keys in state["ages"]]
        self._ages += [{}] * (copies - len(self._ages))  # keep_checkpoints may have changed
        self.saved()
        if len(self._ages) > copies:
            self.saved()
            del self._ages[copies:]
