"""The arrays of each episode, from Minari's three formats. Needs no torch.

Minari's own reader makes the env that a dataset names if a space is missing, decodes every info,
and cannot say which field is at fault. So the files are read here, as plain arrays.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rl_engine.datasets._header import Header, needed
from rl_engine.envs.space_layout import EnvError
from rl_engine.errors import UserError

Field = Callable[[str], Any]
"""Reads "rewards" or "infos/action_mask", say: an array, nested dicts of them, or None."""

_PER_STEP = ("actions", "rewards", "terminations", "truncations")


@contextmanager
def opened(header: Header) -> Iterator[Callable[[int], Field]]:
    """Gives a function from an episode's number to its fields."""
    if (kind := header.metadata["data_format"]) != "hdf5":
        yield partial(_table, header.folder, kind)
        return
    h5py, path = needed("h5py"), header.folder / "main_data.hdf5"
    try:
        file = h5py.File(path, "r", locking=False)  # A lock fails on many shared disks.
    except OSError as error:
        cause = error if path.exists() else "there is no such file"
        raise UserError(
            f"dataset {header.name}: cannot read {path.name}, which may be cut short: {cause}"
        ) from None
    with file:
        yield partial(_group, file)


def _group(file: Any, number: int) -> Field:
    if (episode := file.get(f"episode_{number}")) is None:
        raise EnvError("no data, so the dataset is cut short")
    return lambda name: _nodes(episode.get(name))


def _nodes(node: Any) -> Any:
    if node is None or not hasattr(node, "keys"):
        return None if node is None else node[()]
    return {re.sub(r"^_index_(?=\d+$)", "", key): _nodes(part) for key, part in node.items()}


def _table(folder: Path, kind: str, number: int) -> Field:
    arrow = needed("pyarrow")
    if not (files := sorted((folder / str(number)).glob(f"[!._]*.{kind}"))):
        raise EnvError("no data, so the dataset is cut short")
    if kind == "parquet":
        parts = [needed("pyarrow.parquet").ParquetFile(file).read() for file in files]
    else:
        parts = [arrow.ipc.open_file(file.read_bytes()).read_all() for file in files]
    table = arrow.concat_tables(parts)

    def field(name: str) -> Any:
        first, _, inner = name.partition("/")
        if first not in table.column_names:
            return None
        column = table[first].combine_chunks()
        if inner:
            if column.type.get_field_index(inner) < 0:
                return None
            column = column.field(inner)
        # A table has a row for each observation, so the last row of the others is padding.
        return _columns(arrow, column[:-1] if first in _PER_STEP else column)

    return field


def _columns(arrow: Any, column: Any) -> Any:
    kind = column.type
    if arrow.types.is_struct(kind):
        return {part.name: _columns(arrow, column.field(part.name)) for part in kind}
    if arrow.types.is_fixed_size_list(kind) or arrow.types.is_list(kind):
        flat = _columns(arrow, column.flatten())
        return flat.reshape(len(column), flat.size // max(len(column), 1)).view(Flattened)
    return column.to_numpy(zero_copy_only=False)


class Flattened(np.ndarray[Any, Any]):
    """Rows whose own shape was not stored."""


def is_jpeg(values: np.ndarray) -> bool:
    """Minari stores each frame of an image as a JPEG unless it is told not to."""
    packed = values.dtype == object or (values.dtype == np.uint8 and values.ndim == 2)
    if not packed or values.ndim == 0 or not len(values):
        return False
    return isinstance(values[0], bytes | np.ndarray) and bytes(values[0][:3]) == b"\xff\xd8\xff"


def decoded(frames: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    from PIL import Image

    images = np.empty((len(frames), *shape), np.uint8)
    for step, frame in enumerate(frames):
        try:
            with Image.open(io.BytesIO(frame), formats=["JPEG"]) as image:
                if (size := (image.height, image.width)) != shape[:2]:
                    raise ValueError(f"it is {size[0]} by {size[1]} pixels")
                images[step] = np.asarray(image).reshape(shape)
        except (OSError, ValueError, TypeError) as error:
            raise EnvError(f"{name} whose frame {step} is no JPEG of {shape}: {error}") from None
    return images
