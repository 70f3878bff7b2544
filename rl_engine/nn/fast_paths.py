"""Decides when a fused or prepared path may replace the ordinary method calls.

Each class names the methods that such a path skips. The path is used only while none of them is
overridden and no module has a hook. `is_unmodified` applies that rule when a path is prepared, and
a `Snapshot` tells cheaply whether it must be applied again.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import is_
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as torch_module

Class = TypeVar("Class", bound=type)

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
# For each class, the attributes that fast paths skip, as they were when it was defined.
_ORIGINALS: dict[type, dict[str, Any]] = {nn.ModuleList: {}}


def fast_paths_skip(*names: str) -> Callable[[Class], Class]:
    """Declare the methods of a class that a fast path skips, in addition to those of its bases."""

    def register(cls: Class) -> Class:
        called = ("__call__",) if issubclass(cls, nn.Module) else ()
        _ORIGINALS[cls] = {name: getattr(cls, name) for name in (*_originals(cls), *called, *names)}
        return cls

    return register


def overrides(owner: object, name: str) -> bool:
    """Whether a subclass, the instance or a patch has replaced this skipped method."""
    return name in vars(owner) or getattr(type(owner), name) is not _originals(type(owner))[name]


def is_unmodified(*owners: object) -> bool:
    """Whether a fast path may replace each of these objects. Their children are not checked.

    A module must also be of the declared class itself, since a subclass may change its weights.
    """
    for owner in owners:
        if isinstance(owner, nn.Module) and (
            type(owner) not in _ORIGINALS or any(_hooks(owner) + _GLOBAL_HOOKS)
        ):
            return False
        if any(overrides(owner, name) for name in _originals(type(owner))):
            return False
    return True


class Snapshot:
    """Records some objects with their skipped methods, hooks, submodules and parameters.

    Any other value, such as a batch's shape, may be among the objects, and is compared by `==`.
    """

    def __init__(self, *objects: Any) -> None:
        self._objects = objects
        owners = [part for x in objects for part in _with_children(x)]
        modules = [x for x in owners if isinstance(x, nn.Module)]
        self._owners = [x for x in owners if isinstance(x, nn.Module) or _originals(type(x))]
        classes = dict.fromkeys(map(type, self._owners))
        self._classes = [cls for cls in classes for _ in _originals(cls)]
        self._names = [name for cls in classes for name in _originals(cls)]

        tables: list[dict[Any, Any]] = []
        tables += [table for x in modules for table in (x._modules, x._parameters)]
        tables += [*chain.from_iterable(map(_hooks, modules)), *_GLOBAL_HOOKS]
        self._empty = [table for table in tables if not table]
        filled = [table for table in tables if table]
        # A method that is set on an instance shows in the size of its attributes.
        self._sized = [*filled, *map(vars, self._owners)]
        self._views = [table.values() for table in filled]
        self._members = list(chain(*self._views))
        self._methods = list(map(getattr, self._classes, self._names))
        self._types, self._sizes = list(map(type, self._owners)), list(map(len, self._sized))

    def matches(self, *objects: Any) -> bool:
        """Whether these are the recorded objects, unchanged."""
        # This may run at every env step, so all of its loops are in C.
        return (
            objects == self._objects
            and not any(self._empty)
            and [*map(getattr, self._classes, self._names)] == self._methods
            and [*map(type, self._owners)] == self._types
            and [*map(len, self._sized)] == self._sizes
            and all(map(is_, chain(*self._views), self._members))
        )


def _originals(cls: type) -> dict[str, Any]:
    return next((_ORIGINALS[base] for base in cls.__mro__ if base in _ORIGINALS), {})


def _hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOKS]


def _with_children(owner: object) -> Iterator[object]:
    """Yield `owner` and its submodules, except those inside a module that no fast path enters."""
    yield owner
    if isinstance(owner, nn.Module) and isinstance(owner, tuple(_ORIGINALS)):
        for child in owner.children():
            yield from _with_children(child)
