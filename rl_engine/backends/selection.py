"""Selects the back end for a call. Every op, `use` and `explain` go through this module."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rl_engine.backends import extension, self_check, support
from rl_engine.backends.support import constant_when_traced

NAMES = ("torch", "native", "triton", "flash_attn", "sdpa", "fla")
VARIABLE = "RL_ENGINE_BACKEND"

Refusals = tuple[tuple[str, str], ...]


class BackendError(RuntimeError):
    """A forced back end cannot run the call."""


@dataclass(frozen=True)
class Choice:
    """The back end that runs a call, and the reason for each of the op's others that cannot."""

    backend: str
    rejected: dict[str, str]


class _Explained(Exception):
    """Raised once an op has selected its back end, so that `explain` runs no kernel."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice


class _State(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.explaining = False
        self.checking = True
        self.records: list[dict[str, set[str]]] = []


_state = _State()


@contextmanager
def use(backend: str) -> Iterator[None]:
    """Forces `backend` in this thread, for every op that has it."""
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {backend!r}")
    previous, _state.forced = _state.forced, backend
    try:
        yield
    finally:
        _state.forced = previous


@contextmanager
def unchecked() -> Iterator[None]:
    """Turns the self-check off in this thread, for code that tests a kernel itself."""
    previous, _state.checking = _state.checking, False
    try:
        yield
    finally:
        _state.checking = previous


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """Says which back end `op(*args, **kwargs)` would use, without running it."""
    if not getattr(op, "__module__", "").startswith("rl_engine.ops"):
        raise TypeError(f"op must be a function of rl_engine.ops; got {op!r}")
    _state.explaining = True
    try:
        op(*args, **kwargs)
    except _Explained as explained:
        return explained.choice
    finally:
        _state.explaining = False
    raise TypeError(f"op must be a function of rl_engine.ops that has back ends; got {op!r}")


@contextmanager
def record() -> Iterator[dict[str, set[str]]]:
    """Collects, by op name, the back ends that this thread selects inside the block."""
    used: dict[str, set[str]] = {}
    _state.records.append(used)
    try:
        yield used
    finally:
        # By identity, since records may be equal and generators close them in any order.
        _state.records = [other for other in _state.records if other is not used]


def forced() -> str | None:
    return _state.forced or os.environ.get(VARIABLE) or None


def forced_obstacle() -> str | None:
    """Why the back end that the user asked for can run nothing at all here, if that is so."""
    wanted = forced()
    if wanted is not None and wanted not in NAMES:
        return f"{VARIABLE} must be one of {', '.join(NAMES)}; got {wanted!r}"
    if wanted == "native" and extension.failure is not None:
        return f"back end 'native' is forced, but {extension.failure}. {extension.remedy()}"
    try:
        support.rocm_attention()
    except ValueError as error:
        return str(error)
    return None


def select(
    op: str,
    order: tuple[str, ...],
    device: torch.device,
    dtype: torch.dtype,
    refusals: Refusals = (),
) -> str:
    """The first back end of `order` that can run this call.

    `refusals` are the (back end, reason) pairs that follow from the call's shapes and options.
    """
    return _choose(op, order, forced(), device, dtype, refusals, torch.compiler.is_compiling())


@constant_when_traced
def _choose(
    op: str,
    order: tuple[str, ...],
    wanted: str | None,
    device: torch.device,
    dtype: torch.dtype,
    refusals: Refusals,
    tracing: bool,
) -> str:
    def refusal(name: str, candidate: bool = True) -> str | None:
        reason = support.refusal(name, device, dtype, name == wanted)
        if reason is None and refusals:
            reason = dict(refusals).get(name)
        if reason is None and name != "torch" and device.type == "cuda" and _state.checking:
            kernel = op, name, device, dtype
            reason = self_check.fault(kernel, tracing) if candidate else self_check.known(kernel)
        return reason or None

    if wanted in order:
        backend = wanted
        if reason := refusal(backend):
            remedy = f". {extension.remedy()}" if reason == extension.failure else ""
            raise BackendError(f"back end {backend!r} cannot run {op}: {reason}{remedy}")
    else:
        if wanted is not None and wanted not in NAMES:
            raise ValueError(forced_obstacle())
        for backend in order:
            if refusal(backend) is None:
                break
        if extension.failure is not None and "native" in order[: order.index(backend)]:
            extension.warn_once()
    if _state.explaining:
        others = (name for name in order if name != backend)
        rejected = {name: why for name in others if (why := refusal(name, candidate=False))}
        raise _Explained(Choice(backend, rejected))
    for used in _state.records:
        used.setdefault(op, set()).add(backend)
    return backend
