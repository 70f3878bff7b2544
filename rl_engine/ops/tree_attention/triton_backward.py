"""The Triton kernels for attention's gradients.

Each gradient has one owner, who sums it in a fixed order. That takes seven products where atomic
additions would take five, and gives the same bits on every run.
"""

import triton
import triton.language as tl

from rl_engine.ops.tree_attention.triton_tiles import (
    block_start,
    blocks_of,
    hide,
    load_rows,
    node_at,
    product,
    queries_of,
    scores_of,
    sinks_of,
    store_rows,
)
from rl_engine.ops.triton import LOG2E


@triton.jit(do_not_specialize=["back", "forth", "tokens", "q_heads", "group", "abreast"])
def query_gradients(
    q,
    k,
    v,
    out,
    d_out,
    d_q,
    sinks,
    d_sinks,
    log_sums,
    notes,
    nodes,
    tiles,
    scoring,
    back,
    forth,
    tokens,
    q_heads,
    group,
    abreast,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
):
    """Computes the queries' gradients, visiting blocks as the forward kernel does. Bound by the
    tensor cores: three products a block.

    It leaves `notes` `[q_heads, tokens, 2]` for `key_gradients`: each query's log-sum, and the
    mean of its weights' gradients, which is `out . d_out`. If `sinks` train, `d_sinks`
    `[tokens, q_heads]` gets each query's term of their gradient.
    """
    own, depth, low, high = queries_of(nodes, tiles, group, abreast, TILE)
    queries = load_rows(q, own.tokens, own.heads, own.valid, DIM)
    upstream = load_rows(d_out, own.tokens, own.heads, own.valid, V_DIM)
    result = load_rows(out, own.tokens, own.heads, own.valid, V_DIM)
    mean = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    at = own.tokens.to(tl.int64) * q_heads + own.heads
    log_sum = tl.load(log_sums + at, own.valid, 0.0) * LOG2E
    note = notes + (own.heads.to(tl.int64) * tokens + own.tokens) * 2
    tl.store(note, log_sum, own.valid)
    tl.store(note + 1, mean, own.valid)
    if sinks is not None:
        weight = tl.exp2(tl.minimum(sinks_of(sinks, own.heads) - log_sum, 0.0))
        tl.store(d_sinks + at, -weight * mean, own.valid)

    total = tl.zeros([TILE, DIM], tl.float32)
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
                scores, slope = scores_of(queries, keys, scoring)
                if masked:
                    places = own.positions - (node.position + first)
                    scores = hide(scores, places, blocks.end - first, back, forth)
                d_weights = product(upstream, tl.trans(values), None)
                d_scores = tl.exp2(scores - log_sum[:, None]) * (d_weights - mean[:, None]) * slope
                total = product(d_scores, keys, total)
        index = node.parent
    own = queries_of(nodes, tiles, group, abreast, TILE)[0]
    store_rows(d_q, own.tokens, own.heads, own.valid, total * scoring.scale)


@triton.jit
def _read_notes(notes, first, valid, BLOCK: tl.constexpr):
    """Loads both of a query's saved floats at once, as each thread needs those of many queries."""
    pairs = notes.to(tl.pointer_type(tl.int64)) + first + tl.arange(0, BLOCK)
    both = tl.load(pairs) if valid is None else tl.load(pairs, valid, 0)
    log_sum, mean = both.to(tl.int32), (both >> 32).to(tl.int32)
    return log_sum.to(tl.float32, bitcast=True), mean.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["back", "forth", "tokens", "shares", "splits", "members"])
def key_gradients(
    q,
    k,
    v,
    d_out,
    d_k,
    d_v,
    notes,
    nodes,
    tiles,
    scoring,
    back,
    forth,
    tokens,
    shares,
    splits,
    members,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
):
    """Reads a tile of keys and values once and streams their subtree's queries past it. Bound by
    the tensor cores: four products a block.

    The query heads come in `shares` of `members` each, `splits` shares to a key head. A program
    takes one share, and writes it as a head of `d_k` and `d_v`.
    """
    tile, share = tiles + tl.program_id(0) // shares * 2, tl.program_id(0) % shares
    index, step = tl.load(tile), tl.load(tile + 1)
    own = node_at(nodes, index)
    steps = step + tl.arange(0, TILE)
    low, high = own.position + step, own.position + tl.minimum(step + TILE, own.length) - 1
    keys = load_rows(k, own.start + steps, share // splits, steps < own.length, DIM)
    values = load_rows(v, own.start + steps, share // splits, steps < own.length, V_DIM)

    d_keys, d_values = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, V_DIM], tl.float32)
    # Descendants come first: all tiles of a segment then read the same queries at the same time.
    for visited in range(own.size):
        node = node_at(nodes, index + own.size - 1 - visited)
        blocks = blocks_of(node, low, high, forth, back, BLOCK)
        for masked in tl.static_range(2):
            for turn in range((blocks.masked if masked else blocks.clear) * members):
                first = block_start(blocks, turn // members, masked, BLOCK)
                rows = first + tl.arange(0, BLOCK)
                head = share * members + turn % members
                valid = rows < blocks.end if masked else None
                queries = load_rows(q, node.start + rows, head, valid, DIM)
                upstream = load_rows(d_out, node.start + rows, head, valid, V_DIM)
                at = head.to(tl.int64) * tokens + node.start + first
                log_sum, mean = _read_notes(notes, at, valid, BLOCK)

                scores, slope = scores_of(keys, queries, scoring)
                if masked:
                    places = own.position + steps - (node.position + first)
                    scores = hide(scores, places, blocks.end - first, forth, back)
                weights = tl.exp2(scores - log_sum[None, :])
                d_values = product(weights, upstream, d_values)
                d_weights = product(values, tl.trans(upstream), None)
                d_keys = product(weights * (d_weights - mean[None, :]) * slope, queries, d_keys)
    steps = tl.load(tile + 1, volatile=True) + tl.arange(0, TILE)  # Afresh, as in `queries_of`.
    store_rows(d_k, own.start + steps, share, steps < own.length, d_keys * scoring.scale)
    store_rows(d_v, own.start + steps, share, steps < own.length, d_values)


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_shares(
    k_parts,
    v_parts,
    d_k,
    d_v,
    rows,
    splits,
    dim,
    v_dim,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
):
    """Adds `k_parts` `[rows, splits, dim]` over the splits, in order, to give `d_k` `[rows, dim]`,
    and the same for the values. Reads them from the L2 cache, and is bound by its launch."""
    own = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns, v_columns = tl.arange(0, DIM)[None, :], tl.arange(0, V_DIM)[None, :]
    inside, v_inside = (own < rows) & (columns < dim), (own < rows) & (v_columns < v_dim)
    d_keys, d_values = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, V_DIM], tl.float32)
    for split in range(splits):
        d_keys += tl.load(k_parts + (own * splits + split) * dim + columns, inside, 0.0)
        d_values += tl.load(v_parts + (own * splits + split) * v_dim + v_columns, v_inside, 0.0)
    tl.store(d_k + own * dim + columns, d_keys, inside)
    tl.store(d_v + own * v_dim + v_columns, d_values, v_inside)
