"""Lets a setting that changes on resuming reach the numbers that `build` derived from it.

A checkpoint would otherwise put the old number back, such as the learning rate in an optimiser.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from rl_engine.settings import Settings

_log = logging.getLogger(__name__)

_DEPTH = 12
_LONGEST = 1000  # A longer list or dict holds data, not settings.


def numbers_in(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    """The numbers and strings in these attributes, and in their optimisers and layers, by path."""
    return {path: holder[key] for path, holder, key in _places_in(owner, names)}


def keep_changes(
    owner: Any, names: Iterable[str], old: Mapping[str, Any], new: Mapping[str, Any]
) -> None:
    """Give a restored `owner` the `new` numbers, where it still has the `old` ones.

    Both are `numbers_in` as built: with the checkpoint's settings, and with the present ones.
    """
    for path, holder, key in _places_in(owner, names):
        if path not in old or path not in new or repr(old[path]) == repr(new[path]):
            continue
        if holder[key] == old[path]:
            holder[key] = new[path]
        else:
            _log.warning(
                "%s goes on from %r, since training has changed it. The new settings would only "
                "have started it at %r",
                path,
                holder[key],
                new[path],
            )


def _places_in(owner: Any, names: Iterable[str]) -> Iterator[tuple[str, Any, Any]]:
    fields, seen = vars(owner), {id(owner)}
    for name in sorted(fields.keys() & names):
        if _is_number(fields[name]):
            yield f"self.{name}", fields, name
        else:
            yield from _places(fields[name], f"self.{name}", _DEPTH, seen)


def _places(value: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path of each number, the dict or list that holds it, and its key there."""
    if id(value) in seen or depth == 0:
        return
    seen.add(id(value))
    holder: Any = value
    if isinstance(value, dict | list) and len(value) <= _LONGEST:
        keys = value if isinstance(value, dict) else range(len(value))
        paths = {key: f"{path}[{key!r}]" for key in keys if isinstance(key, str | int)}
    elif _may_hold_numbers(value):
        holder = vars(value)
        paths = {name: f"{path}.{name}" for name in holder}
    else:
        return
    for key, inner in paths.items():
        if _is_number(holder[key]):
            yield inner, holder, key
        else:
            yield from _places(holder[key], inner, depth - 1, seen)


def _may_hold_numbers(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return True
    ours = type(value).__module__.startswith("rl_engine.")  # Ours read their config.
    stateless = isinstance(value, type | ModuleType | Settings | logging.Logger)
    return hasattr(value, "__dict__") and not (ours or stateless)


def _is_number(value: Any) -> bool:
    if type(value) is tuple:  # such as Adam's betas
        return all(map(_is_number, value))
    return value is None or type(value) in (bool, int, float, str)
