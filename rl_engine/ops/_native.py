"""The way from Python into the extension's kernels."""

import torch
from torch import Tensor

kernels = torch.ops.rl_engine


def stream(x: Tensor) -> int:
    """The handle of the stream that a kernel on `x` must use; 0 on the CPU."""
    return torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
