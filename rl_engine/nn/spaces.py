"""Finds and changes the parts of a Gymnasium space, and of tensors that are nested like it.

A part is named by its path of keys. A Tuple has the keys "0", "1" and so on.
"""

from collections.abc import Collection, Iterable
from typing import Any

from gymnasium import Space, spaces

from rl_engine.errors import UserError
from rl_engine.nested import Nested

Path = tuple[str, ...]


def leaf_spaces(space: Space[Any], path: Path = ()) -> list[tuple[Path, Space[Any]]]:
    """Return the spaces that have no parts of their own, each with its path."""
    if isinstance(space, spaces.Dict):
        parts = list(space.spaces.items())
    elif isinstance(space, spaces.Tuple):
        parts = [(str(i), part) for i, part in enumerate(space.spaces)]
    else:
        return [(path, space)]
    return [leaf for key, part in parts for leaf in leaf_spaces(part, (*path, key))]


def part_at(space: Any, path: Path) -> Space[Any]:
    """Return the part of `space` at `path`."""
    for key in path:
        space = space[int(key) if isinstance(space, spaces.Tuple) else key]
    return space


def find(space: Space[Any], name: str, setting: str, whole: str, also: Iterable[Path] = ()) -> Path:
    """Return the path of the part with this dotted `name`.

    The name may begin with `whole`, the name of the space itself. `also` has further valid paths,
    and `setting` is for the error message.
    """
    ends = [*(path for path, _ in leaf_spaces(space)), *also]
    named = {".".join(end[:i]): end[:i] for end in ends for i in range(1, len(end) + 1)}
    if (path := named.get(name, named.get(name.removeprefix(f"{whole}.")))) is not None:
        return path
    if name == whole:
        return ()
    known = f"their parts are {', '.join(named):.300}" if named else f"call the whole {whole!r}"
    raise UserError(f"{setting}: the {whole} have no part {name!r}; {known}")


def replaced(space: Any, path: Path, part: Space[Any]) -> Space[Any]:
    """Return `space` with `part` at `path`."""
    if not path:
        return part
    inner = replaced(part_at(space, path[:1]), path[1:], part)
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([inner if str(i) == path[0] else x for i, x in enumerate(space)])
    return spaces.Dict(list({**space.spaces, path[0]: inner}.items()))


def without(space: Any, paths: Collection[Path]) -> Space[Any] | None:
    """Return `space` without the parts at `paths`, or None if nothing is left.

    A Tuple that loses a part becomes a Dict with the same keys.
    """
    if not paths or () in paths:
        return None if paths else space
    if isinstance(space, spaces.Tuple):
        space = spaces.Dict([(str(i), part) for i, part in enumerate(space)])
    if not isinstance(space, spaces.Dict):
        return space
    parts = (
        (key, without(part, [path[1:] for path in paths if path[0] == key]))
        for key, part in space.spaces.items()
    )
    left = [(key, part) for key, part in parts if part is not None]
    return spaces.Dict(left) if left else None


def at(x: Nested, path: Path) -> Any:
    """Return the part of a nested value at `path`."""
    for key in path:
        x = x[key]
    return x


def nest(leaves: Iterable[tuple[Path, Any]]) -> Nested:
    """Build a nested value from its leaves and their paths."""
    root: dict[str, Any] = {}
    for path, leaf in leaves:
        if not path:
            return leaf
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return root
