"""The Triton kernels of the rotary embedding.

Each head is read once and written once, and the tables come from the cache, so they are bound by
memory. A program takes a few heads of one token. It holds them as three tiles, so that every access
is contiguous: the two halves that turn with each other, and the rest.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.norm.triton import (
    EACH,
    SUMMING_ELEMENTS,
    inverse_rms,
    parts_for,
    row_sums,
    sum_parts,
)
from rl_engine.ops.rotary.arguments import Cache, Gradients, Rotation
from rl_engine.ops.triton import ceil_div, launch
from rl_engine.ops.triton_rows import rows_of, warp_lanes


class Heads(NamedTuple):
    data: Tensor
    token_stride: int
    head_stride: int
    heads: int


def _heads(x: Tensor | None) -> Heads | None:
    return None if x is None else Heads(x, x.stride(0), x.stride(1), x.shape[1])


@functools.cache
def _tiling(dim: int, width: int, lanes: int) -> dict[str, int]:
    """A program is one warp, unless a single head needs more."""
    size = triton.next_power_of_2(dim)
    heads, warps = max(EACH * lanes // size, 1), min(max(size // (EACH * lanes), 1), 16)
    return {"DIM": dim, "HALF": width // 2, "HEADS": heads, "num_warps": warps}


def _options(x: Tensor, rotation: Rotation) -> dict[str, int]:
    width = 0 if rotation.cos is None else rotation.cos.shape[1]
    return _tiling(x.shape[2], width, warp_lanes(x.device))


def _shared(rotation: Rotation) -> tuple[Any, ...]:
    return rows_of(rotation.cos), rows_of(rotation.sin), rotation.eps, rotation.offset


def forward(q: Tensor, k: Tensor, rotation: Rotation, q_out: Tensor, k_out: Tensor) -> None:
    _embed(q, k, rotation, q_out, k_out, None, None, None, 0)


def to_cache(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, cache: Cache, q_out: Tensor
) -> None:
    keys, values, slots = cache
    _embed(q, k, rotation, q_out, keys, _heads(v), _heads(values), slots, keys.shape[0])


def _embed(
    q: Tensor, k: Tensor, rotation: Rotation, q_out: Tensor, k_out: Tensor, *cache: Any
) -> None:
    options = _options(q, rotation)
    q_tiles, k_tiles = (ceil_div(x.shape[1], options["HEADS"]) for x in (q, k))
    args = *map(_heads, (q, k, q_out, k_out)), rotation.q_weight, rotation.k_weight
    grid, tiles = (q.shape[0] * (q_tiles + k_tiles),), (q_tiles, q_tiles + k_tiles)
    launch(_rotary_forward, grid, q.device, *args, *cache, *_shared(rotation), *tiles, **options)


def backward(rotation: Rotation, q: Gradients, k: Gradients) -> None:
    if (like := k.d_out if q.d_out is None else q.d_out) is None:
        return
    (tokens, _, dim), options = like.shape, _options(like, rotation)
    q_heads, k_heads = (0 if x.d_out is None else x.d_out.shape[1] for x in (q, k))
    q_tiles = ceil_div(q_heads, options["HEADS"])
    tiles, step = q_tiles + ceil_div(k_heads, options["HEADS"]), tokens
    if q.d_weight is not None or k.d_weight is not None:
        step = min(tokens, ceil_div(SUMMING_ELEMENTS, tiles * options["HEADS"] * dim))
    q_parts, k_parts = parts_for(q.d_weight, step * q_heads), parts_for(k.d_weight, step * k_heads)

    # These stay apart, since Triton 3.6 mistakes the constants in a tuple of tuples.
    args: list[Any] = []
    for own, weight, parts in ((q, rotation.q_weight, q_parts), (k, rotation.k_weight, k_parts)):
        by_token = None if parts is None else parts.view(step, -1, dim)
        args += weight, *map(_heads, (own.x, own.d_out, own.d_x, by_token))
    sizes = *_shared(rotation), q_tiles, tiles, tokens, step
    launch(_rotary_backward, (step * tiles,), like.device, *args, *sizes, **options)
    sum_parts((q_parts, q.d_weight), (k_parts, k.d_weight))


@triton.constexpr_function
def _padded(count):
    return 1 << max(count - 1, 0).bit_length()


@triton.jit
def _part(starts, exists, COUNT: tl.constexpr):
    """The first `COUNT` elements from each of `starts` on, as addresses and their mask."""
    columns = tl.arange(0, _padded(COUNT))[None, :]
    return starts + columns, exists & (columns < COUNT)


@triton.jit
def _load_part(starts, exists, COUNT: tl.constexpr):
    if COUNT == 0:
        x = tl.zeros([1, 1], tl.float32)
    else:
        addresses, mask = _part(starts, exists, COUNT)
        x = tl.load(addresses, mask, 0.0).to(tl.float32)
    return x


@triton.jit
def _store_part(starts, exists, x, COUNT: tl.constexpr):
    if COUNT > 0:
        addresses, mask = _part(starts, exists, COUNT)
        tl.store(addresses, x, mask)


@triton.jit
def _load_parts(starts, exists, DIM: tl.constexpr, HALF: tl.constexpr):
    low, high = _load_part(starts, exists, HALF), _load_part(starts + HALF, exists, HALF)
    return low, high, _load_part(starts + 2 * HALF, exists, DIM - 2 * HALF)


@triton.jit
def _load(x, token, heads, DIM: tl.constexpr, HALF: tl.constexpr):
    starts = x.data + token * x.token_stride + heads * x.head_stride
    return _load_parts(starts, heads < x.heads, DIM, HALF)


@triton.jit
def _store(out, token, heads, x, DIM: tl.constexpr, HALF: tl.constexpr):
    starts = out.data + token * out.token_stride + heads * out.head_stride
    _store_part(starts, heads < out.heads, x[0], HALF)
    _store_part(starts + HALF, heads < out.heads, x[1], HALF)
    _store_part(starts + 2 * HALF, heads < out.heads, x[2], DIM - 2 * HALF)


@triton.jit
def _gains(weight, offset, DIM: tl.constexpr, HALF: tl.constexpr):
    low, high, rest = _load_parts(weight, True, DIM, HALF)
    return low + offset, high + offset, rest + offset


@triton.jit
def _times(x, y):
    return x[0] * y[0], x[1] * y[1], x[2] * y[2]


@triton.jit
def _fma(x, y, z):
    return x[0] * y[0] + z[0], x[1] * y[1] + z[1], x[2] * y[2] + z[2]


@triton.jit
def _dot(x, y):
    low, high, rest = _times(x, y)
    return (row_sums(low) + row_sums(high) + row_sums(rest))[:, None]


@triton.jit
def _rotated(x, cos, sin, token, HALF: tl.constexpr, TRANSPOSED: tl.constexpr):
    low, high, rest = x
    if HALF > 0:
        cos_low, cos_high, _ = _load_parts(cos.data + token * cos.stride, True, 2 * HALF, HALF)
        sin_low, sin_high, _ = _load_parts(sin.data + token * sin.stride, True, 2 * HALF, HALF)
        if TRANSPOSED:
            to_low, to_high = high * sin_high, -low * sin_low
        else:
            to_low, to_high = -high * sin_low, low * sin_high
        # Were the compiler to choose which product to fuse, two kernels might round differently.
        low = tl.fma(low, tl.broadcast_to(cos_low, low.shape), to_low)
        high = tl.fma(high, tl.broadcast_to(cos_high, high.shape), to_high)
    return low, high, rest


@triton.jit
def _embedded(
    source, weight, token, heads, cos, sin, eps, offset, DIM: tl.constexpr, HALF: tl.constexpr
):
    x = _load(source, token, heads, DIM, HALF)
    if weight is not None:
        gains = _gains(weight, offset, DIM, HALF)
        r = inverse_rms(_dot(x, x), DIM, eps)
        x = _times(_times(x, (r, r, r)), gains)
    return _rotated(x, cos, sin, token, HALF, False)


@triton.jit
def _place(q_tiles, tiles, HEADS: tl.constexpr):
    """This program's first token, whether it takes queries, and its heads as a column."""
    token, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    heads = tl.where(tile < q_tiles, tile, tile - q_tiles) * HEADS + tl.arange(0, HEADS)
    return token.to(tl.int64), tile < q_tiles, heads.to(tl.int64)[:, None]


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots"])
def _rotary_forward(
    q,
    k,
    q_out,
    k_out,
    q_weight,
    k_weight,
    v,
    values,
    slots,
    capacity,
    cos,
    sin,
    eps,
    offset,
    q_tiles,
    tiles,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
):
    token, takes_queries, heads = _place(q_tiles, tiles, HEADS)
    if takes_queries:
        query = _embedded(q, q_weight, token, heads, cos, sin, eps, offset, DIM, HALF)
        _store(q_out, token, heads, query, DIM, HALF)
    elif slots is None:
        key = _embedded(k, k_weight, token, heads, cos, sin, eps, offset, DIM, HALF)
        _store(k_out, token, heads, key, DIM, HALF)
    else:
        slot, value = tl.load(slots + token), _load(v, token, heads, DIM, 0)
        key = _embedded(k, k_weight, token, heads, cos, sin, eps, offset, DIM, HALF)
        if (slot >= 0) & (slot < capacity):
            _store(k_out, slot, heads, key, DIM, HALF)
            _store(values, slot, heads, value, DIM, 0)


@triton.jit
def _gradients(
    weight,
    source,
    d_out,
    d_source,
    parts,
    heads,
    first,
    tokens,
    step,
    cos,
    sin,
    eps,
    offset,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
):
    half = tl.zeros([heads.shape[0], _padded(HALF)], tl.float32)
    d_weight = half, half, tl.zeros([heads.shape[0], _padded(DIM - 2 * HALF)], tl.float32)
    for token in range(first, tokens, step):
        token = tl.cast(token, tl.int64)
        d = _rotated(_load(d_out, token, heads, DIM, HALF), cos, sin, token, HALF, True)
        if weight is not None:
            x = _load(source, token, heads, DIM, HALF)
            g = _times(d, _gains(weight, offset, DIM, HALF))
            r = inverse_rms(_dot(x, x), DIM, eps)
            along = -_dot(g, x).to(tl.float32) / DIM * r
            u = _times(x, (r, r, r))
            d_weight = _fma(d, u, d_weight)
            d_x = _times(_fma(u, (along, along, along), g), (r, r, r))
        else:
            d_x = d
        if d_source is not None:
            _store(d_source, token, heads, d_x, DIM, HALF)
    if parts is not None:
        _store(parts, first, heads, d_weight, DIM, HALF)


@triton.jit(do_not_specialize=["tokens", "step"])
def _rotary_backward(
    q_weight,
    q,
    d_q_out,
    d_q,
    q_parts,
    k_weight,
    k,
    d_k_out,
    d_k,
    k_parts,
    cos,
    sin,
    eps,
    offset,
    q_tiles,
    tiles,
    tokens,
    step,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
):
    """A program takes tokens `step` apart, and writes their share of the weight's gradient."""
    first, takes_queries, heads = _place(q_tiles, tiles, HEADS)
    if takes_queries:
        if d_q_out is not None:
            _gradients(
                q_weight,
                q,
                d_q_out,
                d_q,
                q_parts,
                heads,
                first,
                tokens,
                step,
                cos,
                sin,
                eps,
                offset,
                DIM,
                HALF,
            )
    elif d_k_out is not None:
        _gradients(
            k_weight,
            k,
            d_k_out,
            d_k,
            k_parts,
            heads,
            first,
            tokens,
            step,
            cos,
            sin,
            eps,
            offset,
            DIM,
            HALF,
        )
