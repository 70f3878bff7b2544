"""Saves, verifies and loads checkpoints.

A checkpoint is a folder `checkpoints/step-N/`, whose manifest lists the sizes and checksums of its
files.
"""

import json
import os
import re
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.runs import disk

FORMAT_VERSION = 1


class _DamagedError(Exception):
    pass


def read_checkpoint(
    path: str | os.PathLike[str], only: str | None = None, step: int | None = None
) -> tuple[int, Any] | None:
    """Read a run's newest intact checkpoint as `(step, state)`, or None if it has none yet.

    This is safe while the run is training, since it takes no lock and writes nothing. Tensors are
    mapped from the files, so those that are never used cost no memory. Tensors that were sharded
    over ranks are assembled in memory, so give `only`, a key of the state, if that is all you need.
    With `step`, it reads the checkpoint of that step, or returns None if the run does not keep it.
    """
    from rl_engine.runs import serialization

    read = partial(serialization.read, copy=False, only=only)
    return load(Path(path).expanduser(), owner=False, read=read, wanted=step)


def steps(run: Path) -> list[int]:
    """List the steps of the checkpoints that a run keeps, oldest first."""
    return [step for step, _ in _newest_first(run)][::-1]


def path_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def save(
    run: Path,
    step: int,
    state: Any,
    keep: int | None,
    add_files: Callable[[Path], None] | None = None,
) -> Path:
    """Write a checkpoint atomically, then delete all but the newest `keep`.

    `add_files` may write further files, such as the ranks' shards, into its folder.
    """
    from rl_engine.runs import serialization

    if keep is not None and keep < 1:
        raise ValueError(f"keep must be at least 1, or None for all; got {keep}")
    path = path_of(run, step)
    with disk.replace_folder(path) as folder:
        if add_files:
            add_files(folder)
        serialization.write(folder, state, with_shards=add_files is not None)
        files = {file.name: describe(file) for file in sorted(folder.iterdir())}
        manifest = {"format_version": FORMAT_VERSION, "step": step, "files": files}
        (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    with disk.writing(run):
        disk.sync(run)  # `checkpoints` itself may be new
        older = [folder for number, folder in _newest_first(run) if number < step]
        for folder in older[keep - 1 :] if keep else []:
            disk.remove_folder(folder)
    return path


def load(
    run: Path, *, owner: bool, read: Callable[[Path], Any] | None = None, wanted: int | None = None
) -> tuple[int, Any] | None:
    """Load the newest intact checkpoint, or that of the step `wanted`.

    The `owner`, who holds the run's lock, gets its own copy and moves damaged checkpoints aside.
    """
    from rl_engine.runs import serialization

    damaged: dict[Path, str] = {}
    for step, folder in _newest_first(run):
        if wanted not in (None, step):
            continue
        try:
            _verify(folder, step)
            state = read(folder) if read else serialization.read(folder, copy=owner)
        except Exception as error:
            if not folder.exists():  # a live run pruned it, so there is a newer one
                return load(run, owner=owner, read=read, wanted=wanted)
            if not isinstance(error, _DamagedError):
                raise
            damaged[folder] = f"checkpoint {folder} is damaged ({error})"
            continue
        for bad, report in damaged.items():
            warnings.warn(f"{report}; using step {step} instead", stacklevel=3)
            if owner:
                _set_aside(bad)
        return step, state
    if damaged:
        raise UserError(
            f"{'; '.join(damaged.values())}. There is no other to use. "
            f"{way_to_start_from(run) or f'Delete {run} to train from the beginning'}"
        )
    return None


def way_to_start_from(run: Path) -> str | None:
    """Say how a new run can start from any weights in `run` outside its checkpoints."""
    for name, flags in (
        ("policy.safetensors", f"--init-from {run}"),
        ("best.safetensors", f"--init-from {run} --init-best"),
        ("model", f"--model {run / 'model'}"),
        ("best", f"--model {run / 'best'}"),
    ):
        if (run / name).is_file() or any((run / name).glob("*.safetensors")):
            return f"To go on from its {name}, start a new run with {flags}"
    return None


def check_version(version: int, source: Path) -> None:
    """Raise if `source` was written in a newer format than this version reads."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format_version {version}, and this rl-engine reads up to "
            f"{FORMAT_VERSION}. Install a newer one"
        )


def _newest_first(run: Path) -> list[tuple[int, Path]]:
    found = [(re.fullmatch(r"step-(\d+)", path.name), path) for path in run.glob("checkpoints/*")]
    return sorted(((int(m[1]), path) for m, path in found if m and path.is_dir()), reverse=True)


def _verify(folder: Path, step: int) -> None:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        check_version(manifest["format_version"], folder)
        if manifest["step"] != step:
            raise _DamagedError(f"its manifest is for step {manifest['step']}")
        for name, expected in manifest["files"].items():
            if describe(folder / name) != expected:
                raise _DamagedError(f"{name} does not match its size and checksum")
    except UserError:
        raise
    except FileNotFoundError as error:
        raise _DamagedError(f"{Path(error.filename).name} is missing") from error
    except OSError as error:  # no permission, or a mount that is down: the data may be fine
        raise UserError(f"cannot read {folder}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _DamagedError("manifest.json is not valid") from error


def describe(path: Path) -> dict[str, int]:
    """Return a file's size and checksum, as a manifest lists them."""
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def _set_aside(folder: Path) -> None:
    """Rename a damaged checkpoint, so that it can be inspected but no longer counts."""
    aside = folder.with_name(f"damaged-{folder.name}")
    with disk.writing(aside):
        if aside.exists():
            disk.remove_folder(aside)
        folder.rename(aside)
