"""One writer per folder. The system holds the lock, so it ends with the process."""

import os
import sys
import weakref
from pathlib import Path

from rl_engine.errors import UserError

_LOCKS: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, os.close, descriptor)
        _LOCKS.add(self)
        try:
            _acquire(descriptor)
        except (BlockingIOError, PermissionError):
            self.release()
            raise UserError(
                f"{folder} is in use: another process or trainer is writing this run"
            ) from None

    @property
    def held(self) -> bool:
        return self.release.alive


if sys.platform == "win32":
    import msvcrt

    def _acquire(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _acquire(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _close_in_child() -> None:
        """A forked worker that outlived a killed trainer would otherwise keep its lock."""
        for lock in list(_LOCKS):
            lock.release()

    os.register_at_fork(after_in_child=_close_in_child)
