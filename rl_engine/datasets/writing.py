"""Writes a Minari dataset atomically."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from rl_engine.datasets.header import import_optional, local_root
from rl_engine.envs import space_layout
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.runs import disk
from rl_engine.runs.disk import check_target

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


class RecordedEpisode(NamedTuple):
    """An episode as nested arrays of T steps. `observations` and `masks` have one more."""

    seed: int
    observations: Nested
    actions: Nested
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    masks: Nested | None


def local_folder(dataset_id: str) -> Path:
    """Return the folder in which `minari.load_dataset` looks for this id."""
    if not _ID.fullmatch(dataset_id):
        raise UserError(
            f"a Minari id is name-v0 or namespace/name-v0, with any version; got {dataset_id!r}"
        )
    return local_root() / dataset_id


def check_free(out: Path) -> None:
    """Raise now what `write` would raise after the slow work."""
    path = out.expanduser()
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{out} already exists, and is never overwritten. Name another folder")
    check_target(path / "data")
    _id_of(path.resolve())
    import_optional("minari")
    import_optional("h5py")


def write(
    out: Path,
    episodes: Iterable[RecordedEpisode],
    spaces: tuple[Space[Any], Space[Any]],
    spec: EnvSpec | None,
    metadata: Mapping[str, Any],
) -> None:
    """Write the episodes to `out`, each one as it comes. Images are stored without loss."""
    check_free(out)
    minari, path = import_optional("minari"), out.expanduser().resolve()
    buffer_type = import_optional("minari.data_collector").EpisodeBuffer
    storage_type = import_optional("minari.dataset.minari_storage").MinariStorage
    summaries = []

    def buffer(episode: RecordedEpisode) -> Any:
        rewards = episode.rewards.astype(np.float64)
        summaries.append(
            {
                f"rewards_{x}": float(getattr(rewards, x)())
                for x in ("sum", "mean", "std", "max", "min")
            }
        )
        observations, actions = (
            space_layout.as_given(space, values, lambda leaf, x: x.astype(leaf.dtype, copy=False))
            for space, values in zip(spaces, (episode.observations, episode.actions), strict=True)
        )
        return buffer_type(
            seed=episode.seed,
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminations=episode.terminated,
            truncations=episode.truncated,
            infos={} if episode.masks is None else {"action_mask": episode.masks},
        )

    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with disk.writing(out):
        try:
            aside.mkdir(parents=True)
            storage = storage_type.new(aside / "data", *spaces, spec, jpeg_encoding=False)
            storage.update_episodes(map(buffer, episodes))
            storage.update_episode_metadata(summaries)
            own = {"dataset_id": _id_of(path), "minari_version": minari.__version__}
            storage.update_metadata({**metadata, **own})
            for entry in [*aside.rglob("*"), aside]:
                disk.sync(entry)
            aside.rename(path)  # which fails if another process has filled it meanwhile
            disk.sync(path.parent)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def _id_of(path: Path) -> str:
    root = local_root().resolve()
    if path.is_relative_to(root):  # There, a folder that is not an id breaks `minari list local`.
        name = path.relative_to(root).as_posix()
        local_folder(name)
        return name
    name = re.sub(r"[^-\w]", "-", path.name)
    return name if _ID.fullmatch(name) else f"{name}-v0"
