"""Finds a Minari dataset and reads its `metadata.json`.

Nothing that the file names is imported or called. Its env is only text here.
"""

import importlib
import json
import os
import shlex
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces import Dict, Text, Tuple

from rl_engine.envs.space_layout import check_supported, leaf_spaces
from rl_engine.errors import UserError, install_command
from rl_engine.user_code import describe

FORMATS = ("hdf5", "arrow", "parquet")
OWN_KEY = "rl_engine"
"""The metadata key under which `record` stores what Minari has no field for."""


class DatasetHeader(NamedTuple):
    """A dataset's location, metadata and spaces."""

    name: str
    """The folder or id, as the user gave it."""
    folder: Path
    """The folder that holds `metadata.json`."""
    metadata: dict[str, Any]
    observation_space: Space[Any] | None
    """None in an old dataset, which leaves the spaces to its env."""
    action_space: Space[Any] | None
    texts: tuple[str, ...]
    """The parts of the observations that were left out of their space, such as a "mission"."""

    @property
    def episodes(self) -> int:
        return self.metadata["total_episodes"]

    @property
    def steps(self) -> int:
        return self.metadata["total_steps"]

    @property
    def env_spec(self) -> dict[str, Any] | None:
        """The spec of the env that the dataset is to be evaluated in, as plain JSON."""
        text = self.metadata.get("eval_env_spec") or self.metadata.get("env_spec")
        try:
            spec = None if text is None else json.loads(text)
        except (TypeError, ValueError, RecursionError):
            spec = {}
        if spec is not None and not (isinstance(spec, dict) and isinstance(spec.get("id"), str)):
            raise UserError(f"dataset {self.name}: its env_spec cannot be read. Give --env")
        return spec

    @property
    def notes(self) -> dict[str, Any]:
        """What `record` stored under `OWN_KEY`."""
        notes = self.metadata.get(OWN_KEY)
        return notes if isinstance(notes, dict) else {}


def import_optional(module: str) -> ModuleType:
    """Import a module of the `offline` extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"datasets need {module.partition('.')[0]} ({error}). Run: {install_command('offline')}"
        ) from None


def local_root() -> Path:
    """Return the folder in which Minari keeps datasets by their ids."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def read_header(source: str | os.PathLike[str]) -> DatasetHeader:
    """Find a dataset by its folder or local id, and read and check its metadata."""
    name = os.fspath(source)
    folder = _locate(name)
    file = folder / "metadata.json"
    try:
        metadata = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {error}") from None
    if not isinstance(metadata, dict):
        raise UserError(f"{file} must hold a JSON object")
    for key in ("total_episodes", "total_steps"):
        if type(count := metadata.get(key)) is not int or count < 0:
            raise UserError(f"{file}: {key} must be a whole number, got {count!r:.100}")
        if not count:
            raise UserError(f"dataset {name} is empty: its {key} is 0")
    if metadata.setdefault("data_format", "hdf5") not in FORMATS:
        known, found = ", ".join(FORMATS), metadata["data_format"]
        raise UserError(f"{file}: data_format must be one of {known}, got {found!r:.100}")
    observed, actions = (_space(metadata, f"{x}_space", name) for x in ("observation", "action"))
    texts: tuple[str, ...] = ()
    if observed is not None:
        leaves = leaf_spaces(observed, "observations")
        texts = tuple(path for path, leaf in leaves if isinstance(leaf, Text))
        observed = observed if (kept := _without_text(observed)) is None else kept
    for kind, space in (("observation", observed), ("action", actions)):
        if space is not None:
            check_supported(space, f"dataset {name}: its {kind}_space")
    return DatasetHeader(name, folder, metadata, observed, actions, texts)


def _locate(name: str) -> Path:
    if not name:
        raise UserError("the name of a dataset is empty")
    path, root = Path(os.path.expanduser(name)), local_root()
    if os.path.isfile(path) and path.name in ("metadata.json", "main_data.hdf5"):
        path = path.parent
    for folder in (path / "data", path, root / name / "data"):
        if os.path.isfile(folder / "metadata.json"):
            return folder
    if os.path.isfile(path / "config.json"):
        raise UserError(
            f"{name} is a run, not a dataset. `rl-engine record {shlex.quote(name)}` makes one of "
            "its policy's episodes"
        )
    if os.path.exists(path):
        raise UserError(
            f"{name} is not a Minari dataset, which is a folder that holds data/metadata.json"
        )
    if path.is_absolute() or not name.rpartition("-v")[2].isdigit():
        raise UserError(f"no dataset at {name}: there is no such folder, here or in {root}")
    raise UserError(
        f"no dataset {name}, here or in {root}. If it is published, fetch it with: "
        f'pip install "minari[hf]" && minari download {shlex.quote(name)}'
    )


def _space(metadata: dict[str, Any], key: str, name: str) -> Space[Any] | None:
    if metadata.get(key) is None:
        return None
    deserialize = import_optional("minari.serialization").deserialize_space
    try:
        stored = json.loads(text) if isinstance(text := metadata[key], str) else text
        return _as_ordered(deserialize(stored), stored)
    except Exception as error:
        raise UserError(f"dataset {name}: its {key} cannot be read: {describe(error)}") from None


def _as_ordered(space: Space[Any], stored: Any) -> Space[Any]:
    """Restore the stored order of a Dict's parts, which Minari sorts. Networks depend on it."""
    if isinstance(space, Dict):
        return Dict([(key, _as_ordered(space[key], x)) for key, x in stored["subspaces"].items()])
    if isinstance(space, Tuple):
        return Tuple(map(_as_ordered, space.spaces, stored["subspaces"]))
    return space


def _without_text(space: Space[Any]) -> Space[Any] | None:
    """Remove the Text parts of a space, and return None if nothing is left.

    A Tuple stays whole, since its parts are known by their positions.
    """
    if not isinstance(space, Dict):
        return None if isinstance(space, Text) else space
    kept = [(key, x) for key, part in space.items() if (x := _without_text(part)) is not None]
    return Dict(kept) if kept else None
