"""Atomic writes, which survive a kill, a power cut or a full disk, and the lock on a run folder.

New content is written beside its target, synced, and then renamed. For a target `name`,
`.name.rl-new` is being written, `.name.rl-old` is being replaced and `.name.rl-trash` is being
deleted. `recover` cleans up whichever of them a killed process left.
"""

import errno
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rl_engine.errors import UserError

_LOCKS: "weakref.WeakSet[FolderLock]" = weakref.WeakSet()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write in the block into a UserError that names `path` and the cause."""
    try:
        yield
    except Exception as error:
        code = _errno(error)
        if code is None:
            raise
        cause = os.strerror(code)
        if code in (errno.ENOSPC, errno.EDQUOT):
            cause = f"the disk is full ({cause}). Free some space; earlier checkpoints are whole"
        raise UserError(f"cannot write {path}: {cause}") from error


def _errno(error: Exception) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    # safetensors and tokenizers write from Rust, whose errors carry the code only as text.
    match = re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error))
    return int(match[1] or match[2]) if match and not isinstance(error, UserError) else None


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts have no fsync
            raise
    finally:
        os.close(descriptor)


def append(path: Path, data: bytes) -> None:
    """Add all of `data` to the end of a file, or none of it."""
    with writing(path), open(path, "ab", buffering=0) as file:
        start, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with suppress(OSError):
                file.truncate(start)
            raise


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file atomically."""
    new = _beside(path, "new")
    with writing(path):
        try:
            new.write_bytes(data)
            sync(new)
            new.replace(path)
        finally:
            new.unlink(missing_ok=True)
        sync(path.parent)


@contextmanager
def replace_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` if the block ends without an error."""
    new, old = _beside(path, "new"), _beside(path, "old")
    with writing(path):
        _clean_up(path)
        try:
            new.mkdir(parents=True)
            yield new
            for entry in [*new.rglob("*"), new]:
                if entry.suffix == ".safetensors":  # safetensors ignores the umask
                    with suppress(OSError):
                        entry.chmod(new.stat().st_mode & 0o666)
                sync(entry)
            if path.exists():
                path.rename(old)
            new.rename(path)
            sync(path.parent)
        finally:
            _clean_up(path)


def remove_folder(path: Path) -> None:
    """Delete a folder atomically, so that nobody sees a part of it under its name."""
    _clean_up(path)
    path.rename(_beside(path, "trash"))
    _clean_up(path)


def recover(folder: Path) -> None:
    """Finish or undo the writes that a killed process left in `folder`."""
    for entry in list(folder.glob(".?*.rl-*")):
        _clean_up(folder / entry.stem[1:])


def _clean_up(path: Path) -> None:
    old = _beside(path, "old")
    if old.exists() and not path.exists():  # stopped between the two renames
        old.rename(path)
    for state in ("new", "old", "trash"):
        shutil.rmtree(_beside(path, state), ignore_errors=True)


def _beside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.rl-{state}")


def check_target(path: Path, ending: str | None = None) -> None:
    """Raise now what `write_file` would raise after slow work. `ending` is a required suffix."""
    target = path.expanduser().absolute()
    if target.is_dir():
        raise UserError(f"cannot write {path}: it is a folder. Name a file")
    if ending and target.suffix.lower() != ending:
        kind = ending[1:].upper()
        raise UserError(f"the file will hold {kind}, so its name must end in {ending}; got {path}")
    nearest = next(place for place in target.parents if os.path.lexists(place))
    if not nearest.is_dir():
        raise UserError(f"cannot write {path}: {nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"cannot write {path}: no permission to write in {nearest}")


def write_file(path: Path, data: bytes) -> None:
    """Atomically write a file that the user named, such as a plot, and make its folder."""
    check_target(path)
    target = path.expanduser()
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, data)


class FolderLock:
    """An exclusive lock on a folder. The system holds it, so it ends with the process."""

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
        """Release the locks in a forked worker, which might outlive a killed trainer."""
        for lock in list(_LOCKS):
            lock.release()

    os.register_at_fork(after_in_child=_close_in_child)
