"""The Triton kernels that give attention's output: over a tree, and for one decoding step."""

import triton
import triton.language as tl

from rl_engine.ops.tree_attention.triton_tiles import (
    absorb,
    block_start,
    blocks_of,
    empty_softmax,
    hide,
    load_rows,
    node_at,
    queries_of,
    scores_of,
    store_rows,
)
from rl_engine.ops.triton import INF, LN2, LOWEST


@triton.jit(do_not_specialize=["back", "forth", "q_heads", "group", "abreast"])
def attend(
    q,
    k,
    v,
    out,
    log_sums,
    nodes,
    tiles,
    scoring,
    back,
    forth,
    q_heads,
    group,
    abreast,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
):
    """Reads a tile of queries once and streams their path's keys and values past it, mostly from
    the L2 cache. Bound by the tensor cores: two products a block."""
    own, depth, low, high = queries_of(nodes, tiles, group, abreast, TILE)
    queries = load_rows(q, own.tokens, own.heads, own.valid, DIM)
    peak, total, weighted = empty_softmax(TILE, DIM)
    index = own.node
    for _ in range(depth):
        node = node_at(nodes, index)
        blocks = blocks_of(node, low, high, back, forth, BLOCK)
        for masked in tl.static_range(2):
            for block in range(blocks.masked if masked else blocks.clear):
                first = block_start(blocks, block, masked, BLOCK)
                rows = first + tl.arange(0, BLOCK)
                valid = rows < blocks.end if masked else None
                keys = load_rows(k, node.start + rows, own.key_head, valid, DIM)
                values = load_rows(v, node.start + rows, own.key_head, valid, DIM)
                scores = scores_of(queries, keys, scoring)[0]
                if masked:
                    places = own.positions - (node.position + first)
                    scores = hide(scores, places, blocks.end - first, back, forth)
                peak, total, weighted = absorb(peak, total, weighted, scores, values)
        index = node.parent
    own = queries_of(nodes, tiles, group, abreast, TILE)[0]
    store_rows(out, own.tokens, own.heads, own.valid, weighted * (1.0 / total)[:, None])
    at = own.tokens.to(tl.int64) * q_heads + own.heads
    tl.store(log_sums + at, (peak + tl.log2(total)) * LN2, own.valid)


@triton.jit(do_not_specialize=["span_count", "slots", "room", "q_heads", "group"])
def decode(
    q,
    k,
    v,
    out,
    log_sums,
    spans,
    scoring,
    span_count,
    slots,
    room,
    q_heads,
    group,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
):
    """Reads a row's keys and values once for all the query heads that share them. Bound by memory,
    or by the L2 cache for a prompt that neighbouring rows share.

    The grid is (rows, tiles of heads, splits). With `log_sums`, each split takes its share of
    every span and writes row `row * splits + split` of both outputs, for `merge`.
    """
    row, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    head_tiles = tl.cdiv(group, TILE)
    key_head = tl.program_id(1) // head_tiles
    members = tl.program_id(1) % head_tiles * TILE + tl.arange(0, TILE)
    heads, asking = key_head * group + members, members < group
    queries = load_rows(q, row, heads, asking, DIM)

    peak, total, weighted = empty_softmax(TILE, DIM)
    room = room.to(tl.int64)
    for age in range(span_count):
        span = spans + ((row.to(tl.int64) + 1) * span_count - 1 - age) * 2
        end = tl.minimum(tl.maximum(tl.load(span + 1), 0), slots)
        length = tl.minimum(end - tl.minimum(tl.maximum(tl.load(span), 0), end), room)
        room -= length
        share = tl.cdiv(length.to(tl.int32), splits * BLOCK) * BLOCK
        # The shares rotate, or the first split would get all of every short span.
        begin = (end - length).to(tl.int32) + (split + age) % splits * share
        stop = tl.minimum(begin + share, end.to(tl.int32))
        for first in range(begin, stop, BLOCK):
            rows = first + tl.arange(0, BLOCK)
            keys = load_rows(k, rows, key_head, rows < stop, DIM)
            values = load_rows(v, rows, key_head, rows < stop, DIM)
            scores = tl.where((rows < stop)[None, :], scores_of(queries, keys, scoring)[0], -INF)
            peak, total, weighted = absorb(peak, total, weighted, scores, values)

    at = row * splits + split
    store_rows(out, at, heads, asking, weighted / tl.where(total == 0, 1.0, total)[:, None])
    if log_sums is not None:
        tl.store(log_sums + at * q_heads + heads, peak + tl.log2(total), asking)


@triton.jit(do_not_specialize=["splits"])
def merge(parts, log_sums, out, splits, SPLITS: tl.constexpr, DIM: tl.constexpr):
    """Reads the splits of one row and head from the cache, and weighs them. Bound by its launch."""
    row, head = tl.program_id(0), tl.program_id(1)
    valid = tl.arange(0, SPLITS) < splits
    at = row * splits + tl.arange(0, SPLITS)
    log_sum = tl.load(log_sums + at * tl.num_programs(1) + head, valid, -INF)
    weights = tl.exp2(log_sum - tl.maximum(tl.max(log_sum, 0), LOWEST))
    total = tl.sum(weights, 0)
    weighted = tl.sum(weights[:, None] * load_rows(parts, at, head, valid, DIM), 0, keep_dims=True)
    store_rows(out, row + tl.arange(0, 1), head, None, weighted / tl.where(total == 0, 1.0, total))
