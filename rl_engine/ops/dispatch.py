"""How an op reaches a back end: selecting it, importing it and hiding it from torch.compile."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops.derivatives import transformed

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


def traced() -> bool:
    """Whether a compiler, an exporter or a `torch.func` transform is following this call."""
    return torch.compiler.is_compiling() or transformed() or torch._C._is_tracing()


def select_small(op: str, x: Tensor, dtype: torch.dtype, refusal: str | None = None) -> str:
    """Selects the back end of an op for small networks, whose kernel saves per-call overhead.

    A trace gets the PyTorch path, which a compiler can fuse and an exporter can read. So does a
    GPU, where CUDA graphs remove that overhead.
    """
    order = ("native", "torch") if x.is_cpu and not traced() else ("torch",)
    return select(op, order, x.device, dtype, (("native", refusal),) if refusal else ())


@functools.cache
def load(package: str, backend: str) -> ModuleType:
    """An op's module for `backend`, imported on first use so that Triton is only paid for then."""
    return importlib.import_module(f"{package}.{backend}")


def spread(wanted: Sequence[bool], found: Sequence[Tensor]) -> list[Tensor | None]:
    """`found` in the places that are `wanted`, and None elsewhere. A custom op returns no None."""
    rest = iter(found)
    return [next(rest) if want else None for want in wanted]


def opaque(
    name: str,
    allocate: Callable[..., tuple[Tensor, ...]],
    *,
    reads_values: bool = False,
    writes: str | None = None,
) -> Callable[[F], F]:
    """Makes `fn(backend, *args) -> new tensors` the custom op `rl_engine::<name>` when traced.

    `allocate(*args)` gives empty tensors like the results. Arguments may be named tuples; the op
    takes their fields. Eager calls go straight to `fn`. So does the "torch" back end in a trace,
    unless it `reads_values` of tensors to shape its work, which no trace can follow.

    On the meta device it only allocates, so a call takes the memory that a kernel's would.

    `writes` names an argument that `fn` changes in place. Such a function has one result, since
    torch cannot compile an op that both writes and returns a list.
    """

    def decorate(fn: F) -> F:
        hints = {key: p.annotation for key, p in inspect.signature(fn).parameters.items()}
        fields = [field for key, hint in hints.items() for field in _fields(key, hint).items()]
        schema = ", ".join(
            f"{'Tensor(a!)' if label == writes else _SCHEMA_TYPES[kind]} {label}"
            for label, kind in fields
        )
        floats = [i for i, (_, kind) in enumerate(fields) if kind is float]

        def regroup(flat: Sequence[Any]) -> list[Any]:
            values = iter(flat)
            return [
                next(values)
                if hint in _SCHEMA_TYPES
                else hint(*(next(values) for _ in hint._fields))
                for hint in hints.values()
            ]

        def packed(results: Sequence[Tensor]) -> Tensor | list[Tensor]:
            return results[0] if writes else list(results)

        def unpacked(results: Any) -> tuple[Tensor, ...]:
            return (results,) if writes else tuple(results)

        def run(varying: Tensor | None, *flat: Any) -> Tensor | list[Tensor]:
            actual = {} if varying is None else dict(zip(floats, varying.tolist(), strict=True))
            return packed(fn(*regroup([actual.get(i, x) for i, x in enumerate(flat)])))

        op = torch.library.custom_op(
            f"rl_engine::{name}",
            run,
            mutates_args=(writes,) if writes else (),
            schema=f"(Tensor? varying, {schema}) -> {'Tensor' if writes else 'Tensor[]'}",
        )
        op.register_fake(lambda _, *flat: packed(allocate(*regroup(flat)[1:])))

        def call(backend: str, *args: Any) -> tuple[Tensor, ...]:
            if backend == "torch" and _is_meta(args):
                return allocate(*args)
            if (backend == "torch" and not reads_values) or not torch.compiler.is_compiling():
                return fn(backend, *args)
            from torch.fx.experimental.symbolic_shapes import has_static_value

            flat: list[Any] = [backend]
            flat += [x for arg in args for x in (arg if isinstance(arg, tuple) else (arg,))]
            if all(has_static_value(flat[i]) for i in floats):
                return unpacked(op(None, *flat))
            # An annealed coefficient would cost a compilation per value as a float argument.
            one = torch.ones((), dtype=torch.float64, device="cpu")
            varying = torch.stack([one * flat[i] for i in floats])
            return unpacked(op(varying, *[0.0 if i in floats else x for i, x in enumerate(flat)]))

        return cast(F, call)

    return decorate


def _is_meta(args: Sequence[Any]) -> bool:
    first = args[0][0] if isinstance(args[0], tuple) else args[0]
    return isinstance(first, Tensor) and first.is_meta


def _fields(key: str, hint: Any) -> dict[str, Any]:
    if hint in _SCHEMA_TYPES:
        return {key: hint}
    return {f"{key}_{field}": kind for field, kind in hint.__annotations__.items()}
