"""Argument checks for the parts of a replay buffer. Each returns its value in a plain type."""

import math
import numbers
from typing import Any

import numpy as np
import torch

from rl_engine.errors import UserError


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UserError(f"{name} must be a whole number of at least 1, got {value!r}")
    return int(value)


def seed(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UserError(f"seed must be an integer, got {value!r}")
    return int(value)


def number(name: str, value: Any, high: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and 0 <= value <= high):
        rule = "of at least 0" if high == math.inf else f"between 0 and {high:g}"
        raise UserError(f"{name} must be a number {rule}, got {value!r}")
    return float(value)


def tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError):
        raise UserError(f"{name} must be a tensor, got {type(value).__name__}") from None


def integers(name: str, values: Any) -> np.ndarray:
    """Return `values` as a contiguous int64 array on the host."""
    x = tensor(name, values)
    if x.numel() and (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool):
        raise UserError(f"{name} must be integers, got {x.dtype}")
    return x.to("cpu", torch.int64).contiguous().numpy()


def indices(name: str, values: Any, size: int) -> np.ndarray:
    """Return `values` as `integers` does, if all of them are from 0 to `size - 1`."""
    x = integers(name, values)
    if (outside := (x < 0) | (x >= size)).any():
        raise UserError(f"{name} must be from 0 to {size - 1}, got {x[outside][0]}")
    return x
