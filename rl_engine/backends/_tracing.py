"""Lets torch.compile treat questions about the machine as constants."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def constant_when_traced(fn: F) -> F:
    """A trace runs `fn` once and guards on its arguments.

    This is `torch.compiler.assume_constant_result`, without its slow import of the compiler.
    """
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn
