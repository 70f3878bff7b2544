"""The Triton kernels of the grouped product.

A program owns a tile of one group's rows and of the outputs, and finds which from the offsets. The
grid has room for the worst division of the rows, and a spare program ends at once, so the host
needs no count. With few rows a group, the kernel is bound by reading each used weight once: a
group's further tiles of rows run at the same time, and find it in the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from rl_engine.ops import triton as shared
from rl_engine.ops.triton import ceil_div, launch


def forward(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, max_rows: int, out: Tensor
) -> None:
    (count, inputs), (groups, outputs, _) = x.shape, weight.shape
    mean, wide = count / groups, max(x.itemsize, weight.itemsize) == 4
    rows = 16 if mean <= 8 else 32 if mean <= 24 or wide else 64 if mean <= 96 else 128
    columns = _tile(outputs, 128 if rows >= 64 else 64)
    depth = _tile(inputs, (128 if rows < 64 else 64) // (1 + wide))
    row_tiles = count // rows + min(groups, count)
    launch(
        _grouped_forward,
        (row_tiles * ceil_div(outputs, columns),),
        x.device,
        (x, *x.stride()),
        (weight, *weight.stride()),
        None if bias is None else (bias, *bias.stride()),
        offsets,
        out,
        count,
        GROUPS=groups,
        INPUTS=inputs,
        OUTPUTS=outputs,
        SEARCHED=triton.next_power_of_2(groups),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=8 if rows == 128 else 4,
        num_stages=_stages(x),
    )


def weight_gradient(x: Tensor, d_out: Tensor, offsets: Tensor, out: Tensor) -> None:
    groups, outputs, inputs = out.shape
    side = 64 if x.itemsize == 4 else 128
    rows, columns = _tile(outputs, side), _tile(inputs, side)
    launch(
        _grouped_weight_gradient,
        (groups * ceil_div(outputs, rows) * ceil_div(inputs, columns),),
        x.device,
        (x, *x.stride()),
        (d_out, *d_out.stride()),
        offsets,
        out,
        len(x),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=32,
        num_warps=8 if rows * columns * x.itemsize >= 1 << 14 else 4,
        num_stages=_stages(x),
    )


def _tile(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), 16), most)


def _stages(x: Tensor) -> int:
    return 2 if shared.chip(x.device).family == "hip" else 3


@triton.jit
def _product(a, b, total):
    """`total + a @ b` on tensor cores. fp32 keeps its accuracy."""
    if a.dtype != tl.float32 or is_hip():
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def _rounded(x, dtype: tl.constexpr):
    if x.dtype != dtype:
        x = x.to(tl.float32).to(dtype)
    return x


@triton.jit
def _bounds(offsets, group, inside, count):
    """A group's rows, kept within the matrix whatever the offsets hold."""
    start = tl.minimum(tl.maximum(tl.load(offsets + group, inside, 0), 0), count)
    stop = tl.minimum(tl.maximum(tl.load(offsets + group + 1, inside, 0), start), count)
    return start.to(tl.int32), stop.to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def _grouped_forward(
    x,
    weight,
    bias,
    offsets,
    out,
    count,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SEARCHED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // across
    every = tl.arange(0, SEARCHED)
    starts, stops = _bounds(offsets, every, every < GROUPS, count)
    tiles = (stops - starts + (ROWS - 1)) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
    if group < GROUPS:
        start, stop = _bounds(offsets, group, True, count)
        first = start + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None]
        steps = tl.arange(0, DEPTH).to(tl.int64)
        dtype: tl.constexpr = out.dtype.element_ty
        own_x = x[0] + rows * x[1]
        own_weight = weight[0] + group * weight[1] + columns * weight[2]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in range(0, INPUTS, DEPTH):
            k = at + steps
            a = tl.load(own_x + k[None] * x[2], (rows < stop) & (k[None] < INPUTS), 0.0)
            inside = (k[:, None] < INPUTS) & (columns < OUTPUTS)
            b = tl.load(own_weight + k[:, None] * weight[3], inside, 0.0)
            total = _product(a, _rounded(b, dtype), total)
        if bias is not None:
            term = tl.load(bias[0] + group * bias[1] + columns * bias[2], columns < OUTPUTS, 0.0)
            total += _rounded(term, dtype).to(tl.float32)
        tl.store(out + rows * OUTPUTS + columns, total, (rows < stop) & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _grouped_weight_gradient(
    x,
    d_out,
    offsets,
    out,
    count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    across: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    down: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    program = tl.program_id(0)
    group = (program // (across * down)).to(tl.int64)
    rows = (program // across % down * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (program % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None]
    start, stop = _bounds(offsets, group, True, count)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(start, stop, DEPTH):
        k = (at + tl.arange(0, DEPTH)).to(tl.int64)
        inside = (k[None] < stop) & (rows < OUTPUTS)
        a = tl.load(d_out[0] + k[None] * d_out[1] + rows * d_out[2], inside, 0.0)
        inside = (k[:, None] < stop) & (columns < INPUTS)
        b = tl.load(x[0] + k[:, None] * x[1] + columns * x[2], inside, 0.0)
        total = _product(a, b, total)
    inside = (rows < OUTPUTS) & (columns < INPUTS)
    tl.store(out + (group * OUTPUTS + rows) * INPUTS + columns, total, inside)
