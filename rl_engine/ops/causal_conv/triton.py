"""The Triton kernels of the convolution and of its step. All are bound by memory.

A program walks along one tile of `tiles.py` for a slice of the channels, with the filter and the
last inputs in registers. So forward reads `x` and writes the result, and backward reads `x` and the
result's gradient and writes that of `x`. Two small kernels then add up, in a fixed order, what the
tiles left for their edges and for the filter.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.causal_conv.arguments import Filter, Gradients, Sequences
from rl_engine.ops.causal_conv.tiles import edge_sums, tiles
from rl_engine.ops.triton import ceil_div, launch, logistic
from rl_engine.ops.triton_rows import place, read, rows_of, warp_lanes

BLOCK = 512  # channels in a program of 128 threads
SUM_TILE = {"ROWS": 64, "COLUMNS": 32}


def forward(inputs: Sequences, taps: Filter, out: Tensor, states: Tensor) -> None:
    table = tiles(inputs, taps.weight.shape[1] - 1)
    count = table.shape[0] - len(inputs.finals)
    arguments = *_sources(inputs), table, count, out, states
    _launch(_conv_forward, table.shape[0], taps, *taps[:2], *arguments, SILU=taps.silu)


def backward(
    inputs: Sequences, taps: Filter, d_out: Tensor, d_states: Tensor, gradients: Gradients
) -> None:
    channels, width = taps.weight.shape
    table = tiles(inputs, width - 1)
    count = table.shape[0] - len(inputs.finals)
    edges = partials = None
    if gradients.x is not None or gradients.initial is not None:
        edges = d_out.new_empty((count, 2 * (width - 1), channels), dtype=torch.float32)
    if gradients.weight is not None or gradients.bias is not None:
        partials = d_out.new_empty((count, width + 1, channels), dtype=torch.float32)
    arguments = *_sources(inputs), table, rows_of(d_out), gradients.x, edges, partials
    _launch(_conv_backward, count, taps, *taps[:2], *arguments, SILU=taps.silu)
    if edges is not None:
        sums, listed = edge_sums(inputs, width - 1)
        terms = sums, listed, edges, count, d_states, d_out.shape[0]
        _launch(_sum_edges, sums.shape[0], taps, *terms, gradients.x, gradients.initial)
    if partials is not None:
        grid = (ceil_div(channels, SUM_TILE["COLUMNS"]), width + 1)
        outputs, sizes = (gradients.weight, gradients.bias), {"CHANNELS": channels, "WIDTH": width}
        launch(_sum_filter, grid, d_out.device, partials, count, *outputs, **sizes, **SUM_TILE)


def step(x: Tensor, taps: Filter, states: Tensor, slots: Tensor, out: Tensor) -> None:
    arguments = rows_of(x), states, slots, states.shape[0], out
    _launch(_conv_step, x.shape[0], taps, *taps[:2], *arguments, SILU=taps.silu)


def _sources(inputs: Sequences) -> tuple[Any, ...]:
    x, initial = inputs.x, inputs.initial
    return rows_of(x), x.shape[0], None if initial is None else (initial, *initial.stride()[:2])


def _launch(kernel: Any, rows: int, taps: Filter, *arguments: Any, **options: Any) -> None:
    (channels, width), device = taps.weight.shape, taps.weight.device
    sizes = {"CHANNELS": channels, "REACH": width - 1, "BLOCK": BLOCK}
    grid, warps = (rows * ceil_div(channels, BLOCK),), 128 // warp_lanes(device)
    launch(kernel, grid, device, *arguments, **sizes, **options, num_warps=warps)


@triton.jit
def _filter(weight, bias, columns, CHANNELS: tl.constexpr, REACH: tl.constexpr):
    """A tuple of the weight's columns, and the bias."""
    taps = ()
    for j in tl.static_range(REACH + 1):
        tap = tl.load(weight + columns * (REACH + 1) + j, columns < CHANNELS, 0.0)
        taps = _with(taps, tap.to(tl.float32))
    offset = tl.zeros(columns.shape, tl.float32)
    if bias is not None:
        offset = tl.load(bias + columns, columns < CHANNELS, 0.0).to(tl.float32)
    return taps, offset


@triton.jit
def _with(items, item):
    return items + (item,)  # noqa: RUF005 (Triton cannot unpack into a tuple)


@triton.jit
def _window(x, tokens, initial, sources, columns, CHANNELS: tl.constexpr, REACH: tl.constexpr):
    """A tuple of the inputs before a tile, behind an unused place for one that is older still."""
    window = (tl.zeros(columns.shape, tl.float32),)
    for j in tl.static_range(REACH):
        row, older = tl.load(sources + j), window[0]
        if row < tokens:
            older = read(x, row, columns, CHANNELS)
        elif initial is not None:
            start = (row - tokens) // REACH * initial[1] + (row - tokens) % REACH * initial[2]
            older = tl.load(initial[0] + start + columns, columns < CHANNELS, 0.0)
        window = _with(window, older)
    return window


@triton.jit
def _pushed(window, newest, REACH: tl.constexpr):
    moved = ()
    for j in tl.static_range(REACH):
        moved = _with(moved, window[j + 1])
    return _with(moved, newest)


@triton.jit
def _filtered(window, taps, total, REACH: tl.constexpr):
    for j in tl.static_range(REACH + 1):
        total = tl.fma(taps[j], window[j], total)
    return total


@triton.jit
def _activated(x, SILU: tl.constexpr):
    if SILU:
        x *= logistic(x)[0]
    return x


@triton.jit(do_not_specialize=["tokens", "count"])
def _conv_forward(
    weight,
    bias,
    x,
    tokens,
    initial,
    table,
    count,
    out,
    states,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
):
    tile, columns = place(CHANNELS, BLOCK)
    entry, inside = table + tile * (REACH + 2), columns < CHANNELS
    window = _window(x, tokens, initial, entry + 2, columns, CHANNELS, REACH)
    if tile >= count:
        for j in tl.static_range(REACH):
            state = states + ((tile - count) * REACH + j) * CHANNELS
            tl.store(state + columns, window[j + 1], inside)
    taps, offset = _filter(weight, bias, columns, CHANNELS, REACH)
    start = tl.load(entry)
    for i in range((tl.load(entry + 1) - start).to(tl.int32)):
        window = _pushed(window, read(x, start + i, columns, CHANNELS), REACH)
        result = _activated(_filtered(window, taps, offset, REACH), SILU)
        tl.store(out + (start + i) * CHANNELS + columns, result, inside)


@triton.jit(do_not_specialize=["tokens"])
def _conv_backward(
    weight,
    bias,
    x,
    tokens,
    initial,
    table,
    d_out,
    d_x,
    edges,
    partials,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
):
    tile, columns = place(CHANNELS, BLOCK)
    entry, inside = table + tile * (REACH + 2), columns < CHANNELS
    window = _window(x, tokens, initial, entry + 2, columns, CHANNELS, REACH)
    taps, offset = _filter(weight, bias, columns, CHANNELS, REACH)
    zeros = tl.zeros([BLOCK], tl.float32)
    pending, d_bias = (), zeros  # `pending` has the gradients so far of the inputs in `window`.
    for _ in tl.static_range(REACH + 1):
        pending = _with(pending, zeros)
    d_taps = pending
    start = tl.load(entry)
    for i in range((tl.load(entry + 1) - start).to(tl.int32)):
        window = _pushed(window, read(x, start + i, columns, CHANNELS), REACH)
        d = read(d_out, start + i, columns, CHANNELS)
        if SILU:
            total = _filtered(window, taps, offset, REACH)
            share, slope = logistic(total)
            d *= tl.fma(total, slope, share)
        d_taps, d_bias = _plus_products(d_taps, window, d, REACH), d_bias + d
        pending = _plus_products(_pushed(pending, zeros, REACH), taps, d, REACH)
        if i < REACH:
            if edges is not None:
                tl.store(edges + (2 * tile * REACH + i) * CHANNELS + columns, pending[0], inside)
        elif d_x is not None:
            tl.store(d_x + (start + i - REACH) * CHANNELS + columns, pending[0], inside)
    if edges is not None:
        for j in tl.static_range(REACH):
            last = edges + ((2 * tile + 1) * REACH + j) * CHANNELS
            tl.store(last + columns, pending[j + 1], inside)
    if partials is not None:
        sums = _with(d_taps, d_bias)
        for j in tl.static_range(REACH + 2):
            tl.store(partials + (tile * (REACH + 2) + j) * CHANNELS + columns, sums[j], inside)


@triton.jit
def _plus_products(sums, factors, d, REACH: tl.constexpr):
    results = ()
    for j in tl.static_range(REACH + 1):
        results = _with(results, tl.fma(factors[j], d, sums[j]))
    return results


@triton.jit(do_not_specialize=["count", "tokens"])
def _sum_edges(
    sums,
    listed,
    edges,
    count,
    d_states,
    tokens,
    d_x,
    d_initial,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    task, columns = place(CHANNELS, BLOCK)
    entry, inside = sums + 3 * task, columns < CHANNELS
    total, first = tl.zeros([BLOCK], tl.float32), tl.load(entry + 1)
    for i in range((tl.load(entry + 2) - first).to(tl.int32)):
        edge = tl.load(listed + first + i)
        final = edge - count.to(tl.int64) * (2 * REACH)
        if final < 0:
            total += tl.load(edges + edge * CHANNELS + columns, inside, 0.0)
        else:
            total += tl.load(d_states + final * CHANNELS + columns, inside, 0.0)
    row = tl.load(entry)
    if row < tokens:
        if d_x is not None:
            tl.store(d_x + row * CHANNELS + columns, total, inside)
    elif d_initial is not None:
        tl.store(d_initial + (row - tokens) * CHANNELS + columns, total, inside)


@triton.jit(do_not_specialize=["count"])
def _sum_filter(
    partials,
    count,
    d_weight,
    d_bias,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    columns, j = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    inside, totals = columns < CHANNELS, tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at = partials + (rows * (WIDTH + 1) + j) * CHANNELS + columns
        totals += tl.load(at, (rows < count) & inside, 0.0)
    total = tl.sum(totals, 0)
    if j < WIDTH:
        if d_weight is not None:
            tl.store(d_weight + columns * WIDTH + j, total, inside)
    elif d_bias is not None:
        tl.store(d_bias + columns, total, inside)


@triton.jit(do_not_specialize=["capacity"])
def _conv_step(
    weight,
    bias,
    x,
    states,
    slots,
    capacity,
    out,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
):
    row, columns = place(CHANNELS, BLOCK)
    inside, result = columns < CHANNELS, tl.zeros([BLOCK], tl.float32)
    slot = tl.load(slots + row)
    if (slot >= 0) & (slot < capacity):
        state, window = states + slot * (REACH * CHANNELS) + columns, ()
        for j in tl.static_range(REACH):
            window = _with(window, tl.load(state + j * CHANNELS, inside, 0.0))
        window = _with(window, read(x, row, columns, CHANNELS))
        taps, offset = _filter(weight, bias, columns, CHANNELS, REACH)
        result = _activated(_filtered(window, taps, offset, REACH), SILU)
        tl.debug_barrier()  # The thread that writes an element need not be the one that read it.
        for j in tl.static_range(REACH):
            tl.store(state + j * CHANNELS, window[j + 1], inside)
    tl.store(out + row * CHANNELS + columns, result, inside)
