"""Reads episodes from Minari's three file formats, and checks them against their spaces.

Minari's own reader makes the env that a dataset names if a space is missing, decodes every info,
and cannot say which field is at fault. So the files are read here, as plain arrays.
"""

import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary

from rl_engine.datasets.header import DatasetHeader, import_optional
from rl_engine.envs import masking, space_layout
from rl_engine.envs.space_layout import EnvError
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, is_branch
from rl_engine.user_code import describe

Field = Callable[[str], Any]
"""Reads a field such as "infos/action_mask", as an array, nested dicts of arrays, or None."""

_PER_STEP = ("actions", "rewards", "terminations", "truncations")
_SLACK = 1e-5  # the rounding allowed in an action, relative to its bound
_UNMASKED = "--no-action-masks ignores the masks"


@contextmanager
def open_episodes(header: DatasetHeader) -> Iterator[Callable[[int], Field]]:
    """Open a dataset's files, and yield a function from an episode's number to its fields."""
    if (kind := header.metadata["data_format"]) != "hdf5":
        yield partial(_table, header.folder, kind)
        return
    h5py, path = import_optional("h5py"), header.folder / "main_data.hdf5"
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
    arrow = import_optional("pyarrow")
    if not (files := sorted((folder / str(number)).glob(f"[!._]*.{kind}"))):
        raise EnvError("no data, so the dataset is cut short")
    if kind == "parquet":
        parts = [import_optional("pyarrow.parquet").ParquetFile(file).read() for file in files]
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
        return flat.reshape(len(column), flat.size // max(len(column), 1)).view(_Flattened)
    return column.to_numpy(zero_copy_only=False)


class _Flattened(np.ndarray[Any, Any]):
    """An array whose rows were stored flat, without their shape."""


def _is_jpeg(values: np.ndarray) -> bool:
    """Whether the values are JPEG frames, which is how Minari stores images by default."""
    packed = values.dtype == object or (values.dtype == np.uint8 and values.ndim == 2)
    if not packed or values.ndim == 0 or not len(values):
        return False
    return isinstance(values[0], bytes | np.ndarray) and bytes(values[0][:3]) == b"\xff\xd8\xff"


def _decode_jpegs(frames: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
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


def read_episode(
    field: Field, observed: Space[Any], chosen: Space[Any], *, masked: bool, clip: bool
) -> dict[str, Nested]:
    """Return an episode's checked arrays, or raise `EnvError`.

    They have T steps, except for "observations" and "action_masks", which have T + 1.
    """
    stored = _read(field, "rewards")
    if (steps := np.shape(stored)[0] if np.ndim(stored) else 0) == 0:
        raise EnvError("no steps: its rewards are empty")
    rewards = _as_float32(_array(stored, steps, (), "rewards"), "rewards")
    terminated, truncated = (_flags(field, x, steps) for x in ("terminations", "truncations"))
    truncated[-1] |= not terminated[-1]  # Recording stopped here, and the task could have gone on.
    observations = _values(observed, _read(field, "observations"), steps + 1, "observations", None)
    actions = _values(chosen, _read(field, "actions"), steps, "actions", clip)
    episode = {"observations": observations, "actions": actions, "rewards": rewards}
    episode |= {"terminated": terminated, "truncated": truncated}
    if masked and (masks := _action_masks(field, chosen, episode)) is not None:
        episode["action_masks"] = masks
    return episode


def _read(field: Field, name: str, *, required: bool = True) -> Any:
    try:
        values = field(name)
    except Exception as error:  # h5py and pyarrow raise many kinds for a damaged file
        raise EnvError(f"{name} that cannot be read: {describe(error)}") from error
    if values is None and required:
        raise EnvError(f"no {name}")
    return values


def _array(values: Any, rows: int, shape: tuple[int, ...], name: str) -> np.ndarray:
    flattened = isinstance(values, _Flattened)
    values = np.asarray(None if is_branch(values) else values)
    if len(shape) >= 2 and _is_jpeg(values):
        values = _decode_jpegs(values, shape, name)
    if values.dtype.kind not in "biuf" or values.ndim == 0:
        raise EnvError(f"{name} that are not an array of numbers")
    if len(values) != rows:
        final = ", the final one included" if name.startswith("observations") else ""
        steps = rows - bool(final)
        raise EnvError(f"{len(values)} {name}, where its {steps} rewards need {rows}{final}")
    found, wanted = ([n for n in x if n != 1] for x in (values.shape[1:], shape))
    if found != wanted and not (flattened and math.prod(found) == math.prod(wanted)):
        raise EnvError(f"{name} of shape {list(values.shape)}, not {[rows, *shape]}")
    return values.reshape(rows, *shape)


def _refuse(bad: np.ndarray, values: np.ndarray, name: str, rule: str = "") -> None:
    if bad.any():
        place = tuple(np.argwhere(bad)[0])
        value = "NaN" if values[place] != values[place] else values[place]
        raise EnvError(f"{value!s} in {name} at step {place[0]}{rule}")


def _as_float32(values: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    _refuse(~np.isfinite(narrow), values, name, "; numbers must be finite in float32")
    return narrow


def _flags(field: Field, name: str, steps: int) -> np.ndarray:
    values = _array(_read(field, name), steps, (), name)
    _refuse((values != 0) & (values != 1), values, name, "; it must be true or false")
    _refuse(values[:-1] != 0, values, name, f", before its last step ({steps - 1})")
    return values != 0


def _values(space: Space[Any], given: Any, rows: int, name: str, clip: bool | None) -> Nested:
    """Check and convert the values of a space. `clip` is None for observations.

    Their Box bounds are not checked, since envs often exceed them.
    """
    if (named := space_layout.parts(space)) is not None:
        if missing := [key for key in named if _part(given, key) is None]:
            raise EnvError(f"no {name}.{missing[0]}")
        return {
            key: _values(part, _part(given, key), rows, f"{name}.{key}", clip)
            for key, part in named.items()
        }
    leaf: Any = space
    values = _array(given, rows, leaf.shape, name)
    dtype = space_layout.dtype_name(leaf, action=clip is not None)
    if dtype != "float32":
        if not values.dtype == leaf.dtype == np.uint8 == np.dtype(dtype):
            low, high = _whole_range(leaf)
            outside = (values < low) | (values > high) | (values != np.rint(values))
            _refuse(outside, values, name, f", which is outside {leaf}")
        return values.astype(dtype, copy=False)
    narrow = _as_float32(values, name)
    if clip is None:
        return narrow
    low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    if not clip:
        below, above = (_SLACK * np.maximum(np.abs(x), 1) for x in (low, high))
        rule = f", which is outside {leaf}. If the env clipped it, --clip-actions does the same"
        _refuse((narrow < low - below) | (narrow > high + above), values, name, rule)
    return narrow.clip(low, high)


def _part(given: Any, key: str) -> Any:
    if not isinstance(given, Mapping):
        return None
    if key in given or "/" not in key:
        return given.get(key)
    first, _, rest = key.partition("/")  # HDF5 makes a group of it
    return _part(given.get(first), rest)


def _whole_range(leaf: Any) -> tuple[Any, Any]:
    if isinstance(leaf, Box | MultiBinary):
        return 0, 255 if isinstance(leaf, Box) else 1
    return leaf.start, leaf.start + (leaf.n if isinstance(leaf, Discrete) else leaf.nvec) - 1


def _action_masks(field: Field, space: Space[Any], episode: dict[str, Nested]) -> Nested | None:
    """Read the action masks from the infos or from a Dict observation, if there are any."""
    found = {f"infos.{key}": _read(field, f"infos/{key}", required=False) for key in masking.KEYS}
    if key := masking.key_in(episode["observations"]):
        found[f"observations.{key}"] = episode["observations"][key]
    name, given = next(((name, x) for name, x in found.items() if x is not None), ("", None))
    if given is None:
        return None
    steps = len(episode["rewards"])
    try:
        masks = masking.flatten(space, _per_choice(space, given), (steps + 1,), name)
    except EnvError as error:
        raise EnvError(f"{error}, one for each observation; {_UNMASKED}") from None
    if masks is None:
        return None
    _check_allowed(space, masks, episode["actions"], name, "actions")
    over = np.append(np.zeros(steps, bool), episode["terminated"][-1])
    return apply(np.asarray, masking.allow_all_in(space, masks, over))


def _per_choice(space: Space[Any], given: Any) -> Any:
    """Rebuild the tuple of masks of a MultiDiscrete, which is stored with numbered keys."""
    if not isinstance(given, Mapping):
        return given
    if (named := space_layout.parts(space)) is None:
        return tuple(given.get(str(i)) for i in range(len(given))) or None
    return {key: _per_choice(named.get(key, space), part) for key, part in given.items()}


def _check_allowed(space: Any, masks: Nested, actions: Nested, mask_name: str, name: str) -> None:
    if (named := space_layout.parts(space)) is not None:
        for key, mask in masks.items():
            _check_allowed(named[key], mask, actions[key], mask_name, f"{name}.{key}")
        return
    taken, sizes = actions.reshape(len(actions), -1), masking.choices(space)
    columns = taken - np.ravel(_whole_range(space)[0]) + np.cumsum([0, *sizes[:-1]])
    allowed = np.take_along_axis(masks[:-1], columns, 1)
    _refuse(~allowed, taken, name, f", which {mask_name} forbids; {_UNMASKED}")
