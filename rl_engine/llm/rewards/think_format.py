"""Detect a reward function that was written to check the format of a `<think>` block.

TRL leaves that block in a message's content, so a format reward written for it looks there, and
would always score 0 if the block were under a key of its own.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections import deque
from collections.abc import Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_TAGS = (re.compile(r"<think\\?>"), re.compile(r"<\\?/think\\?>"))
_DEPTH = 5
_Named = tuple[str, Any]


def spells_think_block(function: Any) -> bool:
    """Return whether both tags appear in the constants of a function's code, defaults and helpers.

    A docstring does not count. Nor does anything that may hold sampled text: a list, a dict, or a
    variable or attribute that the code assigns to.
    """
    texts: list[_Named] = []
    assigned: set[str] = set()
    seen: dict[int, Any] = {}
    left = deque([("", function, 0)])
    while left:
        name, value, depth = left.popleft()
        if isinstance(value, (str, re.Pattern)):
            texts.append((name, str(getattr(value, "pattern", value))))
        elif id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value
            left += [(own or name, part, depth + 1) for own, part in _parts(value, assigned)]
    constants = [text for name, text in texts if name not in assigned]
    return all(any(map(tag.search, constants)) for tag in _TAGS)


def _parts(value: Any, assigned: set[str]) -> list[_Named]:
    """Return the parts of a callable or a tuple, each with its name if it is a variable."""
    if isinstance(value, FunctionType):
        return _used_by(value, None, assigned)
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        return _used_by(value.__func__, value.__self__, assigned)
    parts: list[Any] = []
    if isinstance(value, (tuple, frozenset)):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, BuiltinMethodType):  # such as a pattern's `match`
        parts = [value.__self__]
    elif callable(value) and not isinstance(value, type):
        parts = [_attribute(value, name) for name in ("__call__", "forward", "__wrapped__")]
    return [("", part) for part in parts]


def _used_by(function: FunctionType, owner: Any, assigned: set[str]) -> list[_Named]:
    """Return the values that a function reads. Add the outer names it writes to `assigned`."""
    code = function.__code__
    defaults = list(function.__defaults__ or ()) + list((function.__kwdefaults__ or {}).values())
    used: list[_Named] = [("", value) for value in defaults]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not yet set
            used.append((name, cell.cell_contents))
    attributes = set()
    for step in _instructions(code):
        if step.opcode in dis.hasconst:
            used.append(("", step.argval))
        elif step.opname == "LOAD_GLOBAL":
            used.append((step.argval, function.__globals__.get(step.argval)))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            assigned.add(step.argval)
    holders = {id(value): value for _, value in used if isinstance(value, (ModuleType, type))}
    names = sorted(name for name in attributes if not name.startswith("__"))
    return used + [(n, _attribute(one, n)) for one in (owner, *holders.values()) for n in names]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode of a function and of those inside it. None of it loads a docstring."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _attribute(holder: Any, name: str) -> Any:
    """Return an attribute or None, without running a property or a lazy import."""
    value = inspect.getattr_static(holder, name, None)
    if isinstance(value, (staticmethod, classmethod)):
        value = value.__func__
    is_method = isinstance(value, FunctionType) and not isinstance(holder, ModuleType | None)
    return MethodType(value, holder) if is_method else value
