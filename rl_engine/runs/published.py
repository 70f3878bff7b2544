"""The folders in which a run keeps language models.

`model/` and `best/` each have a manifest with the step and the checksums of the weights. Their
other files may be edited.
"""

import itertools
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.runs import checkpoints, disk

LATEST, BEST = "model", "best"
KEPT_BASE, INITIAL_ADAPTER = "base", "initial-adapter"
MANIFEST = "rl_engine.json"


def starting_point(run: Path) -> str | None:
    """Return the folder that an adapter's run loads in place of its first model, if any."""
    folders = (run.expanduser() / name for name in (INITIAL_ADAPTER, KEPT_BASE))
    return next((str(folder) for folder in folders if any(folder.glob("*config.json"))), None)


def write_manifest(folder: Path, facts: Mapping[str, Any]) -> None:
    """Write a manifest of `facts` and the checksums of the folder's weights."""
    files = {file.name: checkpoints.describe(file) for file in sorted(folder.glob("*.safetensors"))}
    (folder / MANIFEST).write_text(json.dumps({**facts, "files": files}, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Read a folder's manifest. It is empty if the folder or the manifest is missing."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return {**manifest, "step": int(manifest["step"]), "files": dict(manifest["files"])}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"cannot read {folder / MANIFEST}: {error!r}") from None


def verify(folder: Path) -> None:
    """Raise if the folder has a manifest, and weights that do not match it."""
    for name, expected in read_manifest(folder).get("files", {}).items():
        file = folder / Path(name).name
        if not file.is_file() or checkpoints.describe(file) != expected:
            raise UserError(
                f"{file} is damaged: it does not match its size and checksum. If you replaced it "
                f"yourself, delete {folder / MANIFEST}"
            )


def set_aside(folder: Path) -> Path:
    """Rename a model's folder after its step, so that another can take its name."""
    name = f"{folder.name}-step-{read_manifest(folder)['step']}"
    names = (name if n == 1 else f"{name}-{n}" for n in itertools.count(1))
    aside = next(x for x in map(folder.with_name, names) if not os.path.lexists(x))
    with disk.writing(aside):
        return folder.rename(aside)


def copy_model(source: Path, target: Path) -> None:
    """Copy the model in `source` into `target`, with hard links for its weights if possible."""
    for file in source.iterdir():
        if file.is_dir():
            shutil.copytree(file, target / file.name)
        elif file.suffix != ".safetensors" or not _link(file, target / file.name):
            shutil.copy(file, target)


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:
        return False
    return True
