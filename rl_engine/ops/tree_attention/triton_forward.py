"""The Triton kernel that gives attention's output over a tree."""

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
    sinks_of,
    store_rows,
)
from rl_engine.ops.triton import LN2


@triton.jit(do_not_specialize=["back", "forth", "q_heads", "group", "abreast"])
def attend(
    q,
    k,
    v,
    out,
    sinks,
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
    V_DIM: tl.constexpr,
):
    """Reads a tile of queries once and streams their path's keys and values past it, mostly from
    the L2 cache. Bound by the tensor cores: two products a block."""
    own, depth, low, high = queries_of(nodes, tiles, group, abreast, TILE)
    queries = load_rows(q, own.tokens, own.heads, own.valid, DIM)
    peak, total, weighted = empty_softmax(TILE, V_DIM)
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
                values = load_rows(v, node.start + rows, own.key_head, valid, V_DIM)
                scores = scores_of(queries, keys, scoring)[0]
                if masked:
                    places = own.positions - (node.position + first)
                    scores = hide(scores, places, blocks.end - first, back, forth)
                peak, total, weighted = absorb(peak, total, weighted, scores, values)
        index = node.parent
    own = queries_of(nodes, tiles, group, abreast, TILE)[0]
    factor = 1.0
    if sinks is not None:  # Last, or a large one would make the weights underflow in fp16.
        sink = sinks_of(sinks, own.heads)
        raised = tl.maximum(peak, sink)
        factor = tl.exp2(peak - raised)
        peak, total = raised, total * factor + tl.exp2(sink - raised)
    store_rows(out, own.tokens, own.heads, own.valid, weighted * (factor / total)[:, None])
    at = own.tokens.to(tl.int64) * q_heads + own.heads
    tl.store(log_sums + at, (peak + tl.log2(total)) * LN2, own.valid)
