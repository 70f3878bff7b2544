"""Moves small host tables, such as offsets, to a device without waiting for it."""

import torch
from torch import Tensor

# A CUDA graph copies from the same host memory at every replay, and says nothing when it is freed.
_captured: list[Tensor] = []


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(x: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return x.to(device)
    pinned = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
    if capturing(device):
        _captured.append(pinned)
    return pinned.to(device, non_blocking=True)
