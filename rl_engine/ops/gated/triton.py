"""The Triton kernels of the gated activation.

Forward reads two tensors and writes one; backward reads three and writes two. Both are bound by
memory. A program takes a slice of a row, so that even a few rows make many programs.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.triton import LOG2E, ceil_div, launch, logistic
from rl_engine.ops.triton_rows import place, read, rows_of, warp_lanes

BLOCK = 1024

_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


def forward(gate: Tensor, up: Tensor, activation: str, out: Tensor) -> None:
    _launch(_gated_forward, gate, up, activation, out)


def backward(
    gate: Tensor,
    up: Tensor,
    activation: str,
    d_out: Tensor,
    d_gate: Tensor | None,
    d_up: Tensor | None,
) -> None:
    _launch(_gated_backward, gate, up, activation, rows_of(d_out), d_gate, d_up)


def _launch(kernel: Any, gate: Tensor, up: Tensor, activation: str, *others: Any) -> None:
    width, device = gate.shape[-1], gate.device
    grid = (gate.numel() // width * ceil_div(width, BLOCK),)
    warps = BLOCK // (8 * warp_lanes(device))
    options = {"ACTIVATION": activation, "WIDTH": width, "BLOCK": BLOCK, "num_warps": warps}
    launch(kernel, grid, device, rows_of(gate), rows_of(up), *others, **options)


@triton.jit
def _distribution(x, ACTIVATION: tl.constexpr):
    """Each activation is x * cdf(x), so its slope is cdf + x * density. Returns those two."""
    if ACTIVATION == "silu":
        cdf, density = logistic(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the logistic function of 2 u.
        square = tl.minimum(x * x, 400.0)
        cdf, density = logistic(x * (square * _CUBIC + _LINEAR))
        density *= square * (3 * _CUBIC) + _LINEAR
    else:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2E))
    return cdf, density


@triton.jit
def _gated_forward(
    gate, up, out, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = place(WIDTH, BLOCK)
    x, y = read(gate, row, columns, WIDTH), read(up, row, columns, WIDTH)
    cdf, _ = _distribution(x, ACTIVATION)
    tl.store(out + row * WIDTH + columns, x * cdf * y, columns < WIDTH)


@triton.jit
def _gated_backward(
    gate,
    up,
    d_out,
    d_gate,
    d_up,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = place(WIDTH, BLOCK)
    x, d = read(gate, row, columns, WIDTH), read(d_out, row, columns, WIDTH)
    cdf, density = _distribution(x, ACTIVATION)
    if d_gate is not None:
        slope = tl.fma(x, density, cdf) * read(up, row, columns, WIDTH)
        tl.store(d_gate + row * WIDTH + columns, slope * d, columns < WIDTH)
    if d_up is not None:
        tl.store(d_up + row * WIDTH + columns, x * cdf * d, columns < WIDTH)
