"""Find what a function uses from its bytecode, without calling it."""

import contextlib
import dis
import functools
import inspect
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

Named = tuple[str, Any]

_RANDOM = ("random", "_random", "numpy.random")
_MODELS = (
    "torch",
    "transformers",
    "sentence_transformers",
    "peft",
    "vllm",
    "rl_engine.llm.trainer",
)
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_ITEMS, _VALUES = 32, 5000  # the most that are read from one container, and in all


def uses_models_or_randomness(function: Any) -> bool:
    """Return whether a function, its helpers or the objects that they read use either of those.

    Other code that is installed is not read, but for the function's own package.
    """
    own = _origins(function)[0].partition(".")[0]
    seen: dict[int, Any] = {}
    left = deque([function])
    while left:
        value = left.popleft()
        if isinstance(value, (str, bytes, int, float, type(None))) or id(value) in seen:
            continue
        seen[id(value)] = value
        origins = _origins(value)
        if len(seen) > _VALUES or any(map(_is_listed, origins)):
            return True
        code = value.__func__ if isinstance(value, MethodType) else value
        if isinstance(code, FunctionType):
            is_own = (code.__module__ or "").partition(".")[0] == own
            if code.__code__.co_filename.startswith((*_INSTALLED, "<frozen")) and not is_own:
                left += [getattr(code, "__wrapped__", None), *_closure(code).values()]
                continue
            steps = _instructions(code.__code__)
            if any(step.opname == "IMPORT_NAME" and _is_listed(step.argval) for step in steps):
                return True
        left += [part for _, part in parts_of(value, set())] + _contents(value)
    return False


def _origins(value: Any) -> list[str]:
    """Return the module that defines a value, or those of its class and that one's bases."""
    while isinstance(value, (functools.partial, MethodType)):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, (FunctionType, BuiltinMethodType)):
        return [value.__module__ or ""]
    kind = value if isinstance(value, type) else type(value)
    return [str(base.__module__) for base in kind.__mro__]


def _is_listed(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in (*_RANDOM, *_MODELS))


def _contents(value: Any) -> list[Any]:
    """Return a container's first items, or the attributes and methods of a user's own object.

    Of an installed class's instance, only the attributes that are models or generators count.
    """
    if isinstance(value, (dict, list)):
        return list(islice(value.values() if isinstance(value, dict) else value, _ITEMS))
    if isinstance(value, MethodType):
        return [value.__self__]
    kind = value if isinstance(value, type) else type(value)
    holders = [base for base in kind.__mro__ if not _is_installed(base)]
    if holders and not isinstance(value, type):
        holders.append(value)
    elif not isinstance(value, (type, ModuleType)):
        attributes = _instance_dict(value).values()
        return [x for x in attributes if any(map(_is_listed, _origins(x)))]
    names = (name for holder in holders for name in _instance_dict(holder))
    return [_attribute(value, name) for name in names]


def _instance_dict(value: Any) -> Mapping[str, Any]:
    """Return `vars(value)`, if it has any, without running a `__getattr__`."""
    try:
        return type(value).__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _is_installed(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "__main__":
        return False
    file = vars(module).get("__file__")
    return file.startswith(_INSTALLED) if file else kind.__module__ in sys.builtin_module_names


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not yet set
            found[name] = cell.cell_contents
    return found


def parts_of(value: Any, assigned: set[str]) -> list[Named]:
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


def _used_by(function: FunctionType, owner: Any, assigned: set[str]) -> list[Named]:
    """Return the values that a function reads. Add the outer names it writes to `assigned`."""
    code = function.__code__
    defaults = list(function.__defaults__ or ()) + list((function.__kwdefaults__ or {}).values())
    used: list[Named] = [("", value) for value in defaults]
    used += _closure(function).items()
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
