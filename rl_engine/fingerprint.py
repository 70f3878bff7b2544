"""Hashes an object in memory, such as a network or an env's factory, to tell runs apart.

The hash covers the user's own code and the values that the code refers to. Whatever comes from an
installed package counts only by its name. Addresses, file names, line numbers and trainable weights
are left out, so the same definition has the same hash in another process and under another seed.
"""

import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_DEEPEST = 40
_MOST_PARTS = 200_000  # so that a reference to a large data set does not hold up a run
_MOST_ELEMENTS = 2**20  # of a tensor, for the same reason
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, PurePath)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any) -> str:
    """Return the hash of `value`."""
    digest = hashlib.sha256()
    for _, part in zip(range(_MOST_PARTS), _parts(value, {}, 0), strict=False):
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()


def fingerprints(**inputs: Any) -> dict[str, str]:
    """Return a run's `fingerprints`: the hash of each input that holds an object in memory."""

    def in_memory(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(in_memory, value))
        return not isinstance(value, str | None)

    return {role: fingerprint(value) for role, value in inputs.items() if in_memory(value)}


def _parts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield value
    elif id(value) in seen:
        yield f"as number {seen[id(value)][0]}"
    elif depth > _DEEPEST:
        yield "..."
    else:
        if not isinstance(value, tuple | frozenset):  # Python shares equal constants at will.
            seen[id(value)] = len(seen), value  # Keep a reference, so that its id is not reused.
        yield type(value).__qualname__
        with suppress(Exception):  # What cannot be read, such as a lazy weight, has only its type.
            for item in _contents(value):
                yield from _parts(item, seen, depth + 1)
        yield ")"


def _contents(value: Any) -> Iterator[Any]:
    """Yield the values that define `value`."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if isinstance(value, ModuleType | BuiltinFunctionType):
        yield value.__name__
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType):
        yield from _of_function(value)
    elif isinstance(value, type):
        yield value.__qualname__
        if _is_own(value.__module__):
            yield value.__bases__
            yield {k: x for k, x in vars(value).items() if callable(x) or not k.startswith("__")}
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif torch and isinstance(value, torch.Tensor):
        yield from (tuple(value.shape), str(value.dtype))
        if not value.requires_grad:
            first = value.reshape(-1)[:_MOST_ELEMENTS].cpu().contiguous()
            yield first.view(torch.uint8).numpy().tobytes()
    elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
        yield from (value.shape, str(value.dtype))
        yield value.tolist() if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, dict | type(vars(type))):
        yield from (x for pair in list(value.items()) for x in pair)
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(x) for x in value if isinstance(x, _PLAIN))
    elif isinstance(value, list | tuple):
        yield from value
    elif not type(value).__module__.startswith(("logging", "threading")):
        yield type(value)
        state = getattr(value, "__dict__", None)
        if isinstance(state, Mapping):  # A space makes its generator when it is first sampled.
            yield {name: x for name, x in state.items() if name != "_np_random"}


def _of_function(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents
    if not _is_own(function.__module__):
        yield from (function.__module__, function.__qualname__)
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = sorted(_names(function.__code__) & function.__globals__.keys())
    yield {name: function.__globals__[name] for name in names if not name.startswith("__")}


def _names(code: CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _is_own(module: str | None) -> bool:
    """Whether a module is the user's, rather than Python's or an installed package's."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package == "rl_engine":
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not (file.startswith(_INSTALLED) or "site-packages" in file)
