"""What each back end can run on this machine, whatever the op."""

import torch

from rl_engine.backends import _extension


def refusal(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `backend` cannot take tensors of this kind, or None if it can."""
    if backend == "torch":
        return None
    if _extension.failure is not None:
        return _extension.failure
    if device.type != "cpu":
        return f"has no kernels for {device.type} tensors"
    if dtype == torch.float64:
        return "float64 runs on the PyTorch path only"
    return None
