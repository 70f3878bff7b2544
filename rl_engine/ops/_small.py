"""What the ops for small networks share. Their kernels exist to save per-call overhead on the CPU.

A trace gets the PyTorch path, which a compiler can fuse and an exporter can read, and so does a
GPU, where CUDA graphs remove that overhead.
"""

import torch
from torch import Tensor

from rl_engine.backends._selection import select
from rl_engine.ops._derivatives import transformed


def traced() -> bool:
    return torch.compiler.is_compiling() or transformed() or torch._C._is_tracing()


def choose(op: str, x: Tensor, dtype: torch.dtype, refusal: str | None = None) -> str:
    order = ("native", "torch") if x.is_cpu and not traced() else ("torch",)
    return select(op, order, x.device, dtype, (("native", refusal),) if refusal else ())
