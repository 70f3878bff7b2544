"""The launch function and the arithmetic that all of the Triton kernels share."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INF = tl.constexpr(math.inf)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
LN2 = tl.constexpr(math.log(2))
LOG2E = tl.constexpr(1 / math.log(2))


class Chip(NamedTuple):
    family: str  # "hopper", "cuda" for NVIDIA's others, or "hip"
    processors: int


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # The interpreter takes the paths of an H100.
        return Chip("hopper", 132)
    properties = torch.cuda.get_device_properties(device)
    family = "hip" if torch.version.hip else "hopper" if properties.major == 9 else "cuda"
    return Chip(family, properties.multi_processor_count)


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Runs `kernel` on the current stream of `device`; Triton alone would ignore the device."""
    if 0 not in grid:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[grid](*args, **options, enable_fp_fusion=True)  # Triton 3.10 drops the default.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@triton.jit
def clamp(x, low, high):
    """Clamps `x`. Unlike `tl.clamp`, it keeps a NaN on every target."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def tanh(x):
    """tanh with full relative accuracy near 0, where a large soft cap magnifies errors."""
    u = x * x
    # A least-squares fit of tanh(x) / x - 1 over [0, 0.625], good to 1e-8.
    fit = (-0.00570354857 * u + 0.020637437) * u - 0.0537390321
    fit = (fit * u + 0.133314303) * u - 0.333332812
    far = 1.0 - 2.0 / (tl.exp2(tl.abs(x) * (2 * LOG2E)) + 1.0)
    return tl.where(tl.abs(x) < 0.625, x + x * u * fit, tl.where(x < 0, -far, far))


@triton.jit
def expm1(x):
    series = 1.0 + x * (1 / 7)
    for n in tl.static_range(6, 1, -1):
        series = 1.0 + x * (1 / n) * series
    return tl.where(tl.abs(x) < 0.35, x * series, tl.exp(x) - 1.0)
