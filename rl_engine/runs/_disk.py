"""Writes that survive a kill, a power cut or a full disk: aside, synced, then renamed.

Beside a `name`, `.name.rl-new` is being written, `.name.rl-old` is being replaced and
`.name.rl-trash` is being deleted. `recover` settles whichever of them a killed process left.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rl_engine.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal of a write into a UserError that names `path` and the cause."""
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
        _settle(path)
        try:
            new.mkdir(parents=True)
            yield new
            for entry in [*new.rglob("*"), new]:
                if entry.suffix == ".safetensors":  # made private, whatever the umask says
                    with suppress(OSError):
                        entry.chmod(new.stat().st_mode & 0o666)
                sync(entry)
            if path.exists():
                path.rename(old)
            new.rename(path)
            sync(path.parent)
        finally:
            _settle(path)


def remove_folder(path: Path) -> None:
    """Delete a folder so that no part of it is ever seen under its own name."""
    _settle(path)
    path.rename(_beside(path, "trash"))
    _settle(path)


def recover(folder: Path) -> None:
    for entry in list(folder.glob(".?*.rl-*")):
        _settle(folder / entry.stem[1:])


def _settle(path: Path) -> None:
    old = _beside(path, "old")
    if old.exists() and not path.exists():  # stopped between the two renames
        old.rename(path)
    for state in ("new", "old", "trash"):
        shutil.rmtree(_beside(path, state), ignore_errors=True)


def _beside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.rl-{state}")
