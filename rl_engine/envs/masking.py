"""Converts action masks from the forms that envs give to that of `Step`. It imports no torch."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_engine.envs.space_layout import EnvError, is_tensor, parts
from rl_engine.nested import Nested, apply, is_branch

KEYS = ("action_mask", "action_masks")


def choices(leaf: Space[Any]) -> list[int]:
    """Return the number of options of each choice of a leaf, in mask order. A Box has none."""
    if isinstance(leaf, Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.reshape(-1).tolist()
    return [2] * int(np.prod(leaf.shape)) if isinstance(leaf, MultiBinary) else []


def key_in(value: Any) -> str | None:
    """Return the key under which an info or a Dict observation holds a mask, if it does."""
    return next((key for key in KEYS if key in value), None) if isinstance(value, Mapping) else None


def flatten(space: Space[Any], given: Any, batch: tuple[int, ...], name: str) -> Nested | None:
    """Convert masks to bool arrays or tensors `[*batch, options]`, for the parts that have one."""
    if given is None:
        return None
    named = parts(space)
    if named is None:
        return _leaf(space, given, batch, name)
    if isinstance(space, Tuple) and isinstance(given, tuple | list) and len(given) == len(named):
        given = dict(zip(named, given, strict=True))
    if not isinstance(given, Mapping) or not set(given) <= set(named):
        got = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise EnvError(f"{name} that is not nested as the actions {list(named)} are: {got}")
    masks = {key: flatten(x, given.get(key), batch, f"{name}.{key}") for key, x in named.items()}
    return {key: mask for key, mask in masks.items() if mask is not None} or None


def _leaf(space: Space[Any], given: Any, batch: tuple[int, ...], name: str) -> Any:
    sizes = choices(space)
    if not sizes:
        raise EnvError(f"{name} for {space}, where there is nothing to choose between")
    try:
        mask = _joined(space, given, batch)
    except (TypeError, ValueError, RuntimeError):
        raise EnvError(f"{name} that is not an array: {given!r:.200}") from None
    if (
        _has_floats_on_host(mask) and not (mask >= 0).all()
    ):  # A mask of 0 and -inf would be inverted.
        raise EnvError(f"{name} with NaN or negative numbers; 1 allows a choice and 0 forbids it")
    if isinstance(space, MultiBinary) and tuple(mask.shape) == (*batch, *space.shape):
        # Gymnasium's form: 0 or 1 fixes the bit, and 2 leaves it free.
        mask = _library(mask).stack([mask != 1, mask != 0], -1).reshape(*batch, -1)
    elif len(set(sizes)) == 1 and tuple(mask.shape) == (*batch, *(space.shape or ()), sizes[0]):
        mask = mask.reshape(*batch, -1)
    if tuple(mask.shape) != (*batch, sum(sizes)):
        raise EnvError(
            f"{name} of shape {tuple(mask.shape)}, where {space} needs {(*batch, sum(sizes))}"
        )
    return mask != 0


def _has_floats_on_host(mask: Any) -> bool:
    return mask.is_cpu and mask.is_floating_point() if is_tensor(mask) else mask.dtype.kind == "f"


def _joined(space: Space[Any], given: Any, batch: tuple[int, ...]) -> Any:
    if is_tensor(given):
        return given
    # Gymnasium's form for MultiDiscrete is a tuple with one mask for each choice.
    per_choice = isinstance(given, tuple) or (isinstance(given, list) and not batch)
    if isinstance(space, MultiDiscrete) and per_choice and hasattr(given[0], "__len__"):
        pieces = [_joined(space, piece, batch) for piece in given]
        return _library(pieces[0]).concatenate(pieces, -1)
    mask = np.asarray(given)
    if mask.dtype.kind not in "biuf":
        raise TypeError
    return mask


def _library(values: Any) -> Any:
    if not is_tensor(values):
        return np
    import torch

    return torch


def has_options(leaf: Space[Any], mask: Any) -> Any:
    """Return [B, choices] bool: whether each choice has an option left in a [B, options] mask."""
    sizes = choices(leaf)
    if len(set(sizes)) == 1:
        return mask.reshape(len(mask), -1, sizes[0]).any(2)
    edges = list(itertools.accumulate(sizes, initial=0))
    return _library(mask).stack([mask[:, a:b].any(1) for a, b in itertools.pairwise(edges)], 1)


def dead_ends(leaf: Space[Any], mask: Any) -> Any:
    """Return [B] bool: the rows in which some choice has no option left."""
    return ~has_options(leaf, mask).all(1)


def allow_all_in(space: Space[Any], masks: Nested, rows: Any) -> Nested:
    """Return new masks that allow everything in the [B] bool `rows`, and in any dead end."""
    if (named := parts(space)) is not None:
        return {key: allow_all_in(named[key], mask, rows) for key, mask in masks.items()}
    return masks | (rows | dead_ends(space, masks))[:, None]


def select(masks: Nested, paths: list[str], name: str) -> Nested | None:
    """Keep only the masks with these dotted paths, nested as they were."""
    if not is_branch(masks):
        return masks if name in paths else None
    kept = {key: select(x, paths, f"{name}.{key}") for key, x in masks.items()}
    return {key: x for key, x in kept.items() if x is not None} or None


def from_rows(space: Space[Any], rows: Iterable[Any], name: str) -> Nested | None:
    """Stack each env's own masks into a batch. A row that is None allows everything."""
    flat = [flatten(space, row, (), name) for row in rows]
    first = next((row for row in flat if row is not None), None)
    if first is None:
        return None
    whole = (apply(np.ones_like, first) if row is None else row for row in flat)
    return apply(lambda *column: _library(column[0]).stack(column), *whole)


def from_info(space: Space[Any], given: Any, name: str) -> Any:
    """Read masks from a vector env's info, which adds "_key" flags and keeps tuples row by row."""
    named = parts(space)
    if named is not None and isinstance(given, Mapping):
        keys = [key for key in given if key in named or not str(key).startswith("_")]
        return {key: from_info(named.get(key, space), given[key], name) for key in keys}
    by_row = isinstance(given, np.ndarray) and given.dtype == object
    return from_rows(space, given, name) if by_row else given


def masked_leaves(space: Space[Any], masks: Nested, name: str) -> list[tuple[str, Any, Any]]:
    """Return the dotted path, the space and the mask of each masked leaf."""
    named = parts(space)
    if named is None:
        return [(name, space, masks)]
    return [x for key in masks for x in masked_leaves(named[key], masks[key], f"{name}.{key}")]


def result_of(action_masks: Any) -> Any:
    """Return the masks from an env's `action_masks`, which is a method or the masks themselves."""
    return action_masks() if callable(action_masks) else action_masks
