"""The Triton kernel of the two steps.

It reads and writes each state once, and is bound by that. A program holds all rows of some columns
of one head's state in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.delta_step import reference
from rl_engine.ops.triton import ceil_div, launch
from rl_engine.ops.triton_rows import warp_lanes

TILE = 4096  # elements of a state in a program of 128 threads

_EPS = tl.constexpr(reference.EPS)


def step(
    tokens: reference.Tokens,
    states: Tensor,
    slots: Tensor,
    scale: float,
    normalize: bool,
    out: Tensor,
) -> None:
    (capacity, heads, dim, width), device = states.shape, out.device
    rows = triton.next_power_of_2(dim)
    columns = min(max(TILE // rows, 1), triton.next_power_of_2(width))
    launch(
        _delta_step,
        (out.shape[0] * heads * ceil_div(width, columns),),
        device,
        *[None if x is None else (x, *x.stride()[:2]) for x in tokens],
        states,
        slots,
        out,
        capacity,
        scale,
        HEADS=heads,
        GROUP=heads // tokens.q.shape[1],
        DIM=dim,
        WIDTH=width,
        NORMALIZE=normalize,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=128 // warp_lanes(device),
    )


@triton.jit
def _start(x, row, head):
    return x[0] + row * x[1] + head * x[2]


@triton.jit(do_not_specialize=["capacity"])
def _delta_step(
    q,
    k,
    v,
    g,
    beta,
    states,
    slots,
    out,
    capacity,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    slices: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    task = (tl.program_id(0) // slices).to(tl.int64)
    row, head = task // HEADS, task % HEADS
    down, across = tl.arange(0, ROWS), tl.program_id(0) % slices * COLUMNS + tl.arange(0, COLUMNS)
    result = tl.zeros([COLUMNS], tl.float32)
    slot = tl.load(slots + row)
    if (slot >= 0) & (slot < capacity):
        tile = states + (slot * HEADS + head) * (DIM * WIDTH) + down[:, None] * WIDTH + across
        inside = (down[:, None] < DIM) & (across < WIDTH)
        state = tl.load(tile, inside, 0.0)
        query = tl.load(_start(q, row, head // GROUP) + down, down < DIM, 0.0).to(tl.float32)
        key = tl.load(_start(k, row, head // GROUP) + down, down < DIM, 0.0).to(tl.float32)
        written = tl.load(_start(v, row, head) + across, across < WIDTH, 0.0).to(tl.float32)
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + _EPS)
            key *= tl.rsqrt(tl.sum(key * key) + _EPS)
        state *= tl.exp(tl.load(_start(g, row, head)).to(tl.float32))
        if beta is not None:
            rate = tl.load(_start(beta, row, head)).to(tl.float32)
            written = rate * (written - tl.sum(state * key[:, None], 0))
        state += key[:, None] * written
        result = tl.sum(state * query[:, None], 0) * scale
        tl.debug_barrier()  # In a small tile, several threads have read each element.
        tl.store(tile, state, inside)
    tl.store(out + task * WIDTH + across, result, across < WIDTH)
