"""Calls the compiled extension's kernels from Python."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends import extension

kernels = torch.ops.rl_engine


def repeated(name: str) -> Callable[..., None]:
    """The CPU kernel `name`, for a caller that mostly gives it the very same objects as last time.

    Such a call skips torch's dispatcher, which costs more than a small network's arithmetic. The
    last arguments are kept alive, and a list among them must not be changed.
    """
    kernel = getattr(kernels, name).default._op
    last: tuple[Any, ...] = (object(),)
    again: Callable[[], None] | None = None

    def call(*arguments: Any) -> None:
        nonlocal last, again
        if not all(map(is_, arguments, last)):
            last, again = arguments, None
            kernel(*arguments)
            return
        if again is None:
            address = getattr(kernels, f"bind_{name}").default._op(*arguments)
            again = extension.module.Bound(address).call  # type: ignore[union-attr]
        again()

    return call


def stream(x: Tensor) -> int:
    """The handle of the stream that a kernel on `x` must use; 0 on the CPU."""
    # What Triton and Inductor use too: the public call builds a Stream object each time.
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0
