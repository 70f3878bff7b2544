"""Hides compiled kernels from torch.compile, and costs nothing outside it."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., tuple[Tensor, ...]])

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    float: "float",
    int: "SymInt",
    str: "str",
    torch.dtype: "ScalarType",
}


@functools.cache
def load(package: str, backend: str) -> ModuleType:
    """An op's module for `backend`, imported on first use so that Triton is only paid for then."""
    return importlib.import_module(f"{package}.{backend}")


def opaque(
    name: str, allocate: Callable[..., tuple[Tensor, ...]], *, reads_values: bool = False
) -> Callable[[F], F]:
    """Makes `fn(backend, *args) -> new tensors` the custom op `rl_engine::<name>` when traced.

    `allocate(*args)` gives empty tensors like the results. Arguments may be named tuples; the op
    takes their fields. Eager calls go straight to `fn`. So does the "torch" back end in a trace,
    unless it `reads_values` of tensors to shape its work, which no trace can follow.
    """

    def decorate(fn: F) -> F:
        hints = {key: p.annotation for key, p in inspect.signature(fn).parameters.items()}
        schema = ", ".join(
            f"{_SCHEMA_TYPES[kind]} {label}"
            for key, hint in hints.items()
            for label, kind in _fields(key, hint).items()
        )

        def regroup(flat: tuple[Any, ...]) -> list[Any]:
            values = iter(flat)
            return [
                next(values)
                if hint in _SCHEMA_TYPES
                else hint(*(next(values) for _ in hint._fields))
                for hint in hints.values()
            ]

        op = torch.library.custom_op(
            f"rl_engine::{name}",
            lambda *flat: list(fn(*regroup(flat))),
            mutates_args=(),
            schema=f"({schema}) -> Tensor[]",
        )
        op.register_fake(lambda *flat: list(allocate(*regroup(flat)[1:])))

        def call(backend: str, *args: Any) -> tuple[Tensor, ...]:
            if (backend == "torch" and not reads_values) or not torch.compiler.is_compiling():
                return fn(backend, *args)
            flat = [x for arg in args for x in (arg if isinstance(arg, tuple) else (arg,))]
            return tuple(op(backend, *flat))

        return cast(F, call)

    return decorate


def _fields(key: str, hint: Any) -> dict[str, Any]:
    if hint in _SCHEMA_TYPES:
        return {key: hint}
    return {f"{key}_{field}": kind for field, kind in hint.__annotations__.items()}
