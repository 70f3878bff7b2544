"""The launch function and the arithmetic that all of the Triton kernels share."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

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
) -> Any:
    """Runs `kernel` on the current stream of `device`; Triton alone would ignore the device.

    Returns the binary that ran, if Triton compiled one.
    """
    if 0 in grid:
        return None
    if not _is_current(device):
        with torch.cuda.device(device.index):
            return kernel[grid](*args, **options, enable_fp_fusion=True)
    return kernel[grid](*args, **options, enable_fp_fusion=True)  # Triton 3.10 drops the default.


def _is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch.cuda.current_device()


class PreparedLaunch:
    """A launch that is repeated with other tensors, such as once for each layer of a model.

    The kernel takes its tensors first, then `fixed`, then its constants. Triton finds the binary by
    classifying every argument, which takes longer than a small kernel runs. This asks it once for
    each layout of the tensors, and then calls that binary itself.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, *fixed: Any, **options: Any
    ) -> None:
        self._kernel, self._grid, self._device = kernel, (*grid, 1, 1)[:3], device
        self._fixed, self._options = fixed, options
        self._rest = *fixed, *(options[name] for name in kernel.arg_names if name in options)
        self._binaries: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor | tuple[Any, ...] | None) -> None:
        """Each of `tensors` may also be None, or a tuple of a tensor and integers, such as its
        strides."""
        layout = tuple(
            [
                (x[0].dtype, x[0].data_ptr() % 16, x[1:])
                if isinstance(x, tuple)
                else (x if x is None else (x.dtype, x.data_ptr() % 16))
                for x in tensors
            ]
        )
        run = self._binaries.get(layout)
        if run is not None and _is_current(self._device):
            run(*tensors, *self._rest)
            return
        arguments = *tensors, *self._fixed
        binary = launch(self._kernel, self._grid, self._device, *arguments, **self._options)
        # On ROCm the binary also depends on the size of each tensor's storage.
        if isinstance(binary, CompiledKernel) and binary.metadata.target.backend == "cuda":
            self._binaries[layout] = binary[self._grid]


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
def logistic(x):
    """The function and its slope. Both come from the smaller tail, so nothing overflows."""
    e = tl.exp2(-tl.abs(x) * LOG2E)
    large = 1.0 / (1.0 + e)
    return tl.where(x < 0, e * large, large), e * large * large


@triton.jit
def expm1(x):
    series = 1.0 + x * (1 / 7)
    for n in tl.static_range(6, 1, -1):
        series = 1.0 + x * (1 / n) * series
    return tl.where(tl.abs(x) < 0.35, x * series, tl.exp(x) - 1.0)
