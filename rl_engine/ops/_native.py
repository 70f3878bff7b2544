"""The way from Python into the extension's kernels."""

import torch
from torch import Tensor

kernels = torch.ops.rl_engine


def stream(x: Tensor) -> int:
    """The handle of the stream that a kernel on `x` must use; 0 on the CPU."""
    # What Triton and Inductor use too: the public call builds a Stream object each time.
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0
