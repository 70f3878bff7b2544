"""The Triton kernels of RMSNorm, and the parts of them that the norm of each head shares.

Each element is read once and written once, so they are bound by memory. A program holds a row in
registers. A row too wide for that is cut into slices, and the program of each reads it all first.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.triton import ceil_div, launch
from rl_engine.ops.triton_rows import place, read, rows_of, warp_lanes

EACH = 16  # elements to a thread
WIDEST = 8192  # elements to a program
SUMMING_ELEMENTS = EACH << 17  # in all programs that sum over rows; they fill any GPU about twice
# A head's weight has few columns and many parts, and a row's the reverse.
SUM_TILES = {"narrow": {"ROWS": 512, "COLUMNS": 8}, "wide": {"ROWS": 128, "COLUMNS": 32}}


@functools.cache
def _options(width: int, lanes: int) -> dict[str, int]:
    block = min(triton.next_power_of_2(width), WIDEST)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(block // (EACH * lanes), 1)}


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
    out: Tensor,
    total: Tensor | None,
) -> None:
    width, device = x.shape[-1], x.device
    grid = (x.numel() // width * ceil_div(width, WIDEST),)
    args = rows_of(x), rows_of(residual), weight, eps, offset, out, total
    launch(_norm_forward, grid, device, *args, **_options(width, warp_lanes(device)))


def backward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    d_out: Tensor,
    d_total: Tensor | None,
    d_x: Tensor | None,
    d_copy: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    width, device = x.shape[-1], x.device
    options, slices = _options(width, warp_lanes(device)), ceil_div(width, WIDEST)
    step = rows = x.numel() // width
    if d_weight is not None:
        step = min(rows, ceil_div(SUMMING_ELEMENTS, max(options["BLOCK"], 512) * slices))
    parts = parts_for(d_weight, step)
    args: Any = rows_of(x), weight, eps, offset, rows_of(d_out), rows_of(d_total), d_x, d_copy
    launch(_norm_backward, (step * slices,), device, *args, parts, rows, step, **options)
    sum_parts((parts, d_weight))


def parts_for(d_weight: Tensor | None, count: int) -> Tensor | None:
    """Room for `count` partial sums of a weight's gradient, if that is wanted."""
    if d_weight is None:
        return None
    return d_weight.new_empty((count, d_weight.shape[0]), dtype=torch.float32)


def sum_parts(*weights: tuple[Tensor | None, Tensor | None]) -> None:
    """Adds up the `(parts, d_weight)` of one or two weights, in at most one launch."""
    wanted = [(parts, len(parts), total) for parts, total in weights if parts is not None]
    if wanted:
        width, device = wanted[0][0].shape[1], wanted[0][0].device
        tile = SUM_TILES["narrow" if width <= 256 else "wide"]
        grid = ceil_div(width, tile["COLUMNS"]), len(wanted)
        launch(_weight_gradients, grid, device, *wanted[0], *wanted[-1], WIDTH=width, **tile)


@triton.jit
def row_sums(x):
    """Sums over the last dimension, in fp64.

    Which thread holds an element depends on dtypes and alignment. In fp64 that order does not show.
    """
    return tl.sum(x.to(tl.float64), len(x.shape) - 1)


@triton.jit
def inverse_rms(squares, width, eps):
    return 1.0 / tl.sqrt_rn(squares.to(tl.float32) / width + eps)


@triton.jit
def _gains(weight, offset, columns, WIDTH: tl.constexpr):
    return tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + offset


@triton.jit
def _input(x, residual, total, row, columns, WIDTH: tl.constexpr):
    y = read(x, row, columns, WIDTH)
    if residual is not None:
        y = (y + read(residual, row, columns, WIDTH)).to(total.dtype.element_ty).to(tl.float32)
    return y


@triton.jit
def _norm_forward(
    x, residual, weight, eps, offset, out, total, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = place(WIDTH, BLOCK)
    squares = tl.zeros([], tl.float64)
    if WIDTH > BLOCK:
        for first in range(0, WIDTH, BLOCK):
            other = _input(x, residual, total, row, first + tl.arange(0, BLOCK), WIDTH)
            squares += row_sums(other * other)
    gain = _gains(weight, offset, columns, WIDTH)
    y = _input(x, residual, total, row, columns, WIDTH)
    if residual is not None:
        tl.store(total + row * WIDTH + columns, y, columns < WIDTH)
    if WIDTH <= BLOCK:
        squares = row_sums(y * y)
    normed = y * inverse_rms(squares, WIDTH, eps) * gain
    tl.store(out + row * WIDTH + columns, normed, columns < WIDTH)


@triton.jit(do_not_specialize=["rows", "step"])
def _norm_backward(
    x,
    weight,
    eps,
    offset,
    d_out,
    d_total,
    d_x,
    d_copy,
    parts,
    rows,
    step,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes rows `step` apart, and writes their share of the weight's gradient."""
    start, columns = place(WIDTH, BLOCK)
    gain, d_weight = _gains(weight, offset, columns, WIDTH), tl.zeros([BLOCK], tl.float32)
    for row in range(start, rows, step):
        row = tl.cast(row, tl.int64)
        squares, dot = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
        if WIDTH > BLOCK:
            for first in range(0, WIDTH, BLOCK):
                at = first + tl.arange(0, BLOCK)
                other = read(x, row, at, WIDTH)
                squares += row_sums(other * other)
                slope = read(d_out, row, at, WIDTH) * _gains(weight, offset, at, WIDTH)
                dot += row_sums(slope * other)
        y, d = read(x, row, columns, WIDTH), read(d_out, row, columns, WIDTH)
        passed = 0.0 if d_total is None else read(d_total, row, columns, WIDTH)
        if WIDTH <= BLOCK:
            squares, dot = row_sums(y * y), row_sums(d * gain * y)
        r = inverse_rms(squares, WIDTH, eps)
        d_weight += d * (y * r)
        if d_x is not None:
            d = tl.fma(tl.fma(y * r, -dot.to(tl.float32) / WIDTH * r, d * gain), r, passed)
            tl.store(d_x + row * WIDTH + columns, d, columns < WIDTH)
            if d_copy is not None:
                tl.store(d_copy + row * WIDTH + columns, d, columns < WIDTH)
    if parts is not None:
        tl.store(parts + start * WIDTH + columns, d_weight, columns < WIDTH)


@triton.jit
def _sum(parts, count, total, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        exists = (rows < count) & (columns[None, :] < WIDTH)
        sums += tl.load(parts + rows * WIDTH + columns[None, :], exists, 0.0)
    tl.store(total + columns, tl.sum(sums, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["count", "second_count"])
def _weight_gradients(
    parts,
    count,
    total,
    second_parts,
    second_count,
    second_total,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    if tl.program_id(1) == 0:
        _sum(parts, count, total, WIDTH, ROWS, COLUMNS)
    else:
        _sum(second_parts, second_count, second_total, WIDTH, ROWS, COLUMNS)
