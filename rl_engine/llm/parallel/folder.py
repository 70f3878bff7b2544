"""One run folder, shared by all the ranks.

Rank 0 holds the lock and writes. The other ranks read the folder, and add their shards to a
checkpoint before rank 0 moves it into place.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rl_engine.errors import UserError
from rl_engine.llm.parallel import sharding
from rl_engine.llm.parallel.ranks import World
from rl_engine.runs import RunFolder, checkpoints, disk, serialization


def open_folder(
    world: World, path: Path, new: Mapping[str, Any] | None = None, *, sharded: bool = False
) -> RunFolder:
    """Open the run at `path`, or start it with the config `new`. Every rank must call this.

    With `sharded`, a rank reads only its own rows of a checkpoint's sharded tensors.
    """
    if world.size == 1:
        return RunFolder.open(path) if new is None else RunFolder.create(path, new)
    folder: Any = None
    try:
        with world.together():
            if world.leads:
                folder = (
                    _WritingFolder.open(path) if new is None else _WritingFolder.create(path, new)
                )
        folder = folder or _ReadingFolder(path)
        folder.world, folder.sharded = world, sharded
        folder.config = world.gather("config.json", folder.config)[0]
        return folder
    except BaseException:
        if folder:
            folder.close()
        raise


class _SharedFolder(RunFolder):
    """A run folder whose checkpoints all the ranks load and write together."""

    world: World
    sharded: bool

    def load_checkpoint(self) -> tuple[int, Any] | None:
        world, found = self.world, None
        with world.together():
            if world.leads:
                found = checkpoints.load(self.path, owner=True, read=lambda folder: folder.name)
            if (found := world.gather("the newest checkpoint", found)[0]) is None:
                return None
            folder = self._visible(found[1])
            empty = partial(sharding.empty, world.mesh) if self.sharded else torch.empty
            return found[0], serialization.read(folder, copy=not self.sharded, empty=empty)

    def _write_shards(self, state: Any, aside: Path | None = None) -> None:
        name = self.world.gather("a checkpoint", aside and aside.name)[0]
        with self.world.together(), disk.writing(self.path / "checkpoints"):
            if self.sharded:
                serialization.write_shards(self._visible(name), state, self.world.rank)

    def _visible(self, checkpoint: str) -> Path:
        """Return the path of a checkpoint, after checking that this rank can see it."""
        folder = self.path / "checkpoints" / checkpoint
        # List the parent, since a network mount may have cached that the name was absent.
        if folder not in self.path.glob("checkpoints/*"):
            raise UserError(
                f"rank {self.world.rank} cannot see {folder}. The run's folder must be on a file "
                "system that all the machines share"
            )
        return folder


class _WritingFolder(_SharedFolder):
    """The folder of rank 0."""

    def save_checkpoint(self, step: int, state: Any, keep: int | None = None) -> Path:
        with self.world.together():
            self._sync_logs()
            add = partial(self._write_shards, state)
            return checkpoints.save(self.path, step, state, keep, add_files=add)


class _ReadingFolder(_SharedFolder):
    """The folder of any other rank, which writes nothing but its shards."""

    def __init__(self, path: Path) -> None:
        self.path, self.config = path, {}

    def save_checkpoint(self, step: int, state: Any, keep: int | None = None) -> Path:
        with self.world.together():
            self._write_shards(state)
        return checkpoints.path_of(self.path, step)

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    update_config = _log_many = log_samples = rewind = close = _do_nothing
