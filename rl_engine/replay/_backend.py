"""Whether a part of a replay buffer runs natively, which is settled when it is made."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from rl_engine.backends import extension as _extension
from rl_engine.backends import selection


def extension(op: str) -> ModuleType | None:
    """The extension, if the selector gives it `op`. Index work is always the CPU's."""
    backend = selection.select(op, ("native", "torch"), torch.device("cpu"), torch.float32)
    return _extension.module if backend == "native" else None


def raw(x: Tensor) -> np.ndarray:
    """The bytes of a contiguous tensor, for native code to hold. It can no longer be resized."""
    return x.view(-1).view(torch.uint8).numpy() if x.numel() else np.zeros(0, np.uint8)
