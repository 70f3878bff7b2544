"""The names and forms of what a run keeps in its store. Its small JSON values are called notes.

| Note | Holds |
|---|---|
| run | the run's `id`, its trainer's `claim` to the name, and how many may be `waiting` |
| beat | the trainer's heartbeat: a count that rises while it lives |
| progress | the trainer's counts |
| signal | pause, resume or stop |
| full | set by a sampler that the database has no room for, and cleared by the trainer |
| finished | set once the run has reached its end |
| validation, kept/N | the latest score, and that of the weights kept at N steps |
| aside/N | the key of a trajectory that was set aside, and why |

A kept or set-aside payload is published under the name of its note.
"""

import json
import math
import re
import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rl_engine.distributed.store.protocol import Store
from rl_engine.errors import UserError

DESCRIPTION, WEIGHTS, ACKNOWLEDGED = "description", "weights", "acknowledged"
BEAT_SECONDS, SILENCE_SECONDS = 0.5, 4


class RunClaim(NamedTuple):
    """The note "run": which run has the name, and how many trajectories may be waiting."""

    id: str
    claim: int
    """Of two trainers, the one with the higher claim has the name."""
    waiting: int


class ValidationScore(NamedTuple):
    """The score of some weights. Scores sort from worst to best, and later weights win a tie."""

    episode_return: float
    env_steps: int

    @property
    def name(self) -> str:
        return f"kept/{self.env_steps}"


def run_of(notes: Mapping[str, Any]) -> RunClaim | None:
    """Return the claim in the notes, or None if there is no valid one."""
    match notes.get("run"):
        case {"id": str(name), "claim": int(claim), "waiting": int(waiting)}:
            return RunClaim(name, claim, waiting)
    return None


def description(payload: bytes) -> dict[str, Any]:
    """Parse the run's description, which samplers are built from."""
    try:
        found = json.loads(payload)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise UserError("the run's description in the store is damaged; resume its trainer")
    return found


def score_of(note: Any) -> ValidationScore | None:
    """Parse a note that holds a score. Returns None if it is not valid."""
    match note:
        case {"episode_return": float(mean), "env_steps": int(steps)} if math.isfinite(mean):
            return ValidationScore(mean, steps)
    return None


def kept(notes: Mapping[str, Any]) -> list[ValidationScore]:
    """Return the scores of the kept weights, best first."""
    scores = (score_of(note) for name, note in notes.items() if name.startswith("kept/"))
    return sorted(filter(None, scores), reverse=True)


def progress(notes: Mapping[str, Any]) -> dict[str, int]:
    """Return the trainer's counts."""
    note = notes.get("progress")
    return {k: x for k, x in note.items() if type(x) is int} if isinstance(note, dict) else {}


def has_trainer(store: Store) -> bool:
    """Whether a trainer is alive. This may take a few seconds.

    It watches the heartbeat, so that no two machines' clocks need agree.
    """
    first, end = store.notes().get("beat"), time.monotonic() + SILENCE_SECONDS
    while first is not None and time.monotonic() < end:
        time.sleep(0.1)
        if (beat := store.notes().get("beat")) != first:
            return beat is not None
    return False


def key_of(sampler: str, sequence: int) -> str:
    """Return a trajectory's key in the store."""
    return f"{sampler}/{sequence}"


class SeenKeys:
    """A set of trajectories' keys, which stays small however many it holds.

    For each sampler it keeps the edges of the ranges of consecutive numbers: first, last + 1, and
    so on.
    """

    def __init__(self, edges: Mapping[str, Sequence[int]] | None = None) -> None:
        self.edges = {name: list(map(int, own)) for name, own in (edges or {}).items()}

    def __len__(self) -> int:
        return sum(sum(own[1::2]) - sum(own[::2]) for own in self.edges.values())

    def __contains__(self, key: str) -> bool:
        name, number = _parts(key)
        return bisect_right(self.edges.get(name, ()), number) % 2 == 1

    def add(self, key: str) -> None:
        if key not in self:
            name, number = _parts(key)
            # An edge that is there already is that of a neighbour, and the two ranges join.
            self.edges[name] = sorted({*self.edges.get(name, ())} ^ {number, number + 1})

    def encode(self) -> bytes:
        return json.dumps(self.edges, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "SeenKeys":
        """Decode a set. It is empty if it cannot be read, so at worst trajectories are resent."""
        try:
            return cls(json.loads(data))
        except (ValueError, TypeError, AttributeError):
            return cls()


def _parts(key: str) -> tuple[str, int]:
    """Split a key into a name and a number. No two keys give the same pair, whatever their form."""
    match = re.fullmatch(r"(.*/)(0|[1-9][0-9]{0,17})", key, re.DOTALL)
    return (match[1], int(match[2])) if match else (f"{key}#", 0)
