"""The `Store` protocol: what samplers and a trainer need of a database."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from rl_engine import secrets
from rl_engine.errors import UserError

MAX_BYTES = 128 << 20
"""The largest size of one payload."""
SIGNALS = ("pause", "resume", "stop")
CONNECT_SECONDS, REPLY_SECONDS = 2, 30  # unless the URL says otherwise


class Unreachable(ConnectionError):
    """The database did not answer. The call may have taken effect, and is safe to repeat."""


class Full(Unreachable):
    """The database has no room for a write, until some is freed."""


class Backlog(NamedTuple):
    """How many of a run's trajectories the store holds."""

    waiting: int
    taken: int
    """Those that the trainer has read, and not yet acknowledged."""


class Store(Protocol):
    """One named run in a database: a queue of trajectories, versioned payloads and JSON notes.

    A trajectory is waiting, then taken, and leaves when it is acknowledged. Repeating a call
    changes nothing further. Any call may raise `Unreachable`, or `UserError` if it is refused.
    """

    def put(self, key: str, payload: bytes, limit: int) -> bool:
        """Add a trajectory, unless `limit` are waiting. True if the store now holds this key.

        It is also turned down if the database needs the room of this run's earlier trajectories.
        The note "full" is then set, which asks the trainer to acknowledge them.
        """
        ...

    def peek(self) -> tuple[str, bytes] | None:
        """Return the key and the payload of the trajectory that has waited longest."""
        ...

    def take(self, keys: Sequence[str]) -> None:
        """Mark these trajectories as taken. They stop waiting, but are kept."""
        ...

    def rewind(self) -> None:
        """Make all taken trajectories wait again, in the order that they arrived in."""
        ...

    def acknowledge(self, keys: Sequence[str]) -> None:
        """Delete these trajectories."""
        ...

    def missing(self, keys: Sequence[str]) -> list[str]:
        """Return the keys that are neither waiting nor taken."""
        ...

    def backlog(self) -> Backlog:
        """Count the waiting and the taken trajectories."""
        ...

    def publish(self, name: str, version: int, payload: bytes | None) -> None:
        """Replace the payload of this name, such as "weights", in one step. None deletes it."""
        ...

    def fetch(self, name: str, known: int | None = None) -> tuple[int, bytes] | None:
        """Return a payload's version and bytes, unless it is missing or its version is `known`."""
        ...

    def post(self, notes: Mapping[str, Any]) -> None:
        """Set notes, which are small JSON values, all in one step. None deletes one."""
        ...

    def notes(self) -> dict[str, Any]:
        """Return all of the run's notes."""
        ...

    def signal(self, signal: str) -> None:
        """Tell the run to pause, resume or stop. The latest is the note "signal"."""
        if signal not in SIGNALS:
            raise UserError(f"signal must be one of {', '.join(SIGNALS)}, got {signal!r}")
        self.post({"signal": signal})

    def clear(self) -> None:
        """Delete everything that the run has in the database."""
        ...

    def close(self) -> None:
        """Close the connection."""
        ...


def check_size(name: str, payload: bytes) -> None:
    """Raise if a payload is larger than `MAX_BYTES`."""
    if len(payload) > MAX_BYTES:
        raise UserError(
            f"{name} takes {len(payload) / 2**20:,.1f} MiB, and a store's limit is "
            f"{MAX_BYTES >> 20} MiB"
        )


@contextmanager
def translate_errors(
    url: str, is_transient: Callable[[Exception], bool], is_full: Callable[[Exception], bool]
) -> Iterator[None]:
    """Turn a client's errors into `Full`, `Unreachable` if transient, or else `UserError`."""
    try:
        yield
        return
    except (UserError, Full):
        raise
    except Exception as error:  # for a bad option in a URL, the clients raise all sorts
        cause = secrets.scrub_client_error(error, url)
        full = is_full(error)
        retry = is_transient(error) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
    # Raised outside the except block, the new error does not carry one that may quote the URL.
    shown = secrets.conceal_url(url)
    if full:
        raise Full(f"store {shown} is full: {cause}") from None
    if retry:
        raise Unreachable(f"cannot reach {shown}: {cause}") from None
    raise UserError(f"cannot use store {shown}: {cause}") from None
