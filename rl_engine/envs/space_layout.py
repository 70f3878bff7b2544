"""Maps the values of a Gymnasium space to nested arrays, and checks them. It imports no torch.

A leaf is a space with no parts: a Box, Discrete, MultiDiscrete or MultiBinary.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_engine.errors import UserError
from rl_engine.nested import Nested


class EnvError(UserError):
    """A value from an env that does not fit its space or its API.

    Its message is a noun phrase, which the code that catches it puts after "env X gave".
    """


def parts(space: Space[Any]) -> dict[str, Space[Any]] | None:
    """Return the named parts of a Dict or Tuple, or None for any other space."""
    if isinstance(space, Dict):
        return space.spaces
    return {str(i): x for i, x in enumerate(space.spaces)} if isinstance(space, Tuple) else None


def part_of(space: Space[Any], value: Any, key: str, name: str) -> Any:
    """Return one part of a Dict's or Tuple's value, which may be a mapping in either case."""
    try:
        if isinstance(space, Tuple) and not isinstance(value, Mapping):
            return value[int(key)]
        return value[key]
    except (LookupError, TypeError, ValueError):
        raise EnvError(f"{name} with no part {key!r}: {_brief(value)}") from None


def per_part(space: Space[Any], value: Any, name: str) -> Nested:
    """Convert a value from Gymnasium's dicts and tuples to nested dicts, in the space's order."""
    if (named := parts(space)) is None:
        return value
    return {
        key: per_part(part, part_of(space, value, key, name), f"{name}.{key}")
        for key, part in named.items()
    }


def leaf_spaces(space: Space[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a space after its dotted path, which begins with `name`."""
    if (named := parts(space)) is None:
        yield name, space
    else:
        for key, part in named.items():
            yield from leaf_spaces(part, f"{name}.{key}")


def per_leaf(fn: Callable[[Any], Any], space: Space[Any]) -> Nested:
    """Return `fn` of each leaf, in dicts nested as the space is."""
    named = parts(space)
    return fn(space) if named is None else {key: per_leaf(fn, x) for key, x in named.items()}


def with_leaves(fn: Callable[[Any], Space[Any]], space: Space[Any]) -> Space[Any]:
    """Return a space that is nested alike, with each leaf replaced by `fn` of it."""
    if isinstance(space, Dict):
        return Dict([(key, with_leaves(fn, part)) for key, part in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([with_leaves(fn, part) for part in space.spaces])
    return fn(space)


def dtype_name(leaf: Space[Any], *, action: bool = False) -> str:
    """Return the dtype of a leaf's tensors, by the name that NumPy and torch share."""
    if not isinstance(leaf, Box):
        return "int64"
    return "uint8" if leaf.dtype == np.uint8 and not action else "float32"


def as_given(space: Space[Any], values: Nested, leaf_fn: Callable[[Any, Any], Any]) -> Any:
    """Convert nested dicts to Gymnasium's dicts and tuples, with `leaf_fn(space, x)` of each."""
    if isinstance(space, Dict):
        return {key: as_given(x, values[key], leaf_fn) for key, x in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(as_given(x, values[str(i)], leaf_fn) for i, x in enumerate(space.spaces))
    return leaf_fn(space, values)


def in_own_dtype(leaf: Any, values: np.ndarray) -> np.ndarray:
    """Return a copy of `values` in the leaf's dtype."""
    if isinstance(leaf, Box) and leaf.dtype != values.dtype and values.dtype.kind == "f":
        # A bound such as 0.1 lies outside a float64 Box once it has been a float32.
        exact = values.astype(np.float64)
        values = np.clip(exact if leaf.dtype.kind == "f" else np.rint(exact), leaf.low, leaf.high)
    return values.astype(leaf.dtype)


def holding_dtype(leaf: Any) -> np.dtype[Any]:
    """Return the dtype that a leaf's values must fit in.

    That is a Box's own, unless it is wider than float32. Choices are int64, and their bounds are
    checked later.
    """
    if not isinstance(leaf, Box):
        return np.dtype(np.int64)
    return (
        np.dtype(np.float32) if leaf.dtype.kind == "f" and leaf.dtype.itemsize > 4 else leaf.dtype
    )


def number(value: Any, name: str = "a reward") -> float:
    """Convert `value` to one float, or raise `EnvError`."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise EnvError(f"{name} that is not one number: {value!r:.200}") from None


def numbers(value: Any, leaf: Any, name: str, dtype: Any = None) -> np.ndarray:
    """Convert `value` to an array, and check that casting it to `dtype` loses only precision.

    By default `dtype` is the leaf's `holding_dtype`.
    """
    try:
        array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise EnvError(f"{name} that is not an array of numbers: {_brief(value)}")
    dtype = holding_dtype(leaf) if dtype is None else dtype
    if array.size and (limits := limits_for(array.dtype, dtype)):
        if array.dtype.kind == "f" and dtype.kind != "f" and not (array == np.rint(array)).all():
            raise EnvError(f"{name} with NaN or fractions, where {_brief(leaf)} holds integers")
        for extreme in (array.min().item(), array.max().item()):
            if extreme < limits[0] or extreme > limits[1]:
                raise EnvError(
                    f"{name} with {extreme}, which {_brief(leaf)} cannot hold in {dtype}"
                )
    return array


@functools.cache
def limits_for(given: np.dtype[Any], holder: np.dtype[Any]) -> tuple[float, float] | None:
    """Return the range that values of the `given` dtype must be within to fit `holder`, if any.

    What overflows float32 becomes infinite, and is refused for that.
    """
    if holder in (np.float32, np.float64) or np.can_cast(given, holder):
        return None
    if holder.kind == "f":
        return float(np.finfo(holder).min), float(np.finfo(holder).max)
    return (0, 1) if holder.kind == "b" else (np.iinfo(holder).min, np.iinfo(holder).max)


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def all_finite(values: np.ndarray) -> bool:
    """Return whether no value is NaN or infinite."""
    # Searching the bytes takes a quarter of the time of .all() on a small array.
    return 0 not in np.isfinite(values).tobytes()


def check_supported(space: Any, what: str = "space") -> None:
    """Raise `UserError` unless `space` can be trained on. The message calls it `what`."""
    problem = _problem(space) if isinstance(space, Space) else "it is not a gymnasium.Space"
    if problem:
        raise UserError(
            f"{what} {_brief(space)} is not supported: {problem}. Supported are Box, Discrete, "
            "MultiDiscrete, MultiBinary, and Dict or Tuple of these"
        )


def _problem(space: Space[Any]) -> str | None:
    named = parts(space)
    if named is None:
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            return f"it is a {type(space).__name__} space"
        return "it has no elements" if 0 in (space.shape or ()) else None
    for key, part in named.items():
        if not isinstance(key, str):
            return f"its key {key!r} is not text"
        if problem := _problem(part):
            return f"in its part {key!r}, {problem}"
    paths = [path[1:] for path, _ in leaf_spaces(space, "")]
    if len(set(paths)) < len(paths):
        return f"two of its parts have the dotted name {max(paths, key=paths.count)!r}"
    return None if named else "it has no parts"


def _brief(value: Any) -> str:
    return f"{' '.join(repr(value).split()):.200}"


def bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest value of each element of a leaf."""
    if isinstance(leaf, Box):
        return leaf.low, leaf.high
    if isinstance(leaf, MultiBinary):
        return np.zeros(leaf.shape, np.int64), np.ones(leaf.shape, np.int64)
    start = np.asarray(leaf.start, np.int64)
    return start, np.asarray(start + (leaf.n if isinstance(leaf, Discrete) else leaf.nvec) - 1)
