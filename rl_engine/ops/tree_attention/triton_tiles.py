"""What the Triton attention kernels share: finding tiles, scoring them, and the running softmax.

A program owns a tile of rows and visits blocks of the other kind. ScoreScale are in units of log 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from rl_engine.ops.tree_attention.sink import MAX_SINK
from rl_engine.ops.tree_attention.triton_plan import Node
from rl_engine.ops.triton import INF, LOG2E, LOWEST, tanh

_MAX_SINK = tl.constexpr(MAX_SINK)
_NODE_FIELDS = tl.constexpr(len(Node._fields))


class Strided(NamedTuple):
    """A tensor `[tokens, heads, dim]` whose last axis is contiguous."""

    data: Tensor
    token_stride: int
    head_stride: int
    dim: int


class ScoreScale(NamedTuple):
    """How scores are scaled: `gain * q . k`, or `gain * tanh(squash * q . k)`."""

    gain: float
    squash: float | None
    scale: float


class Queries(NamedTuple):
    """A tile of queries. Each token has a row for every query head of the tile's key head."""

    node: Any
    key_head: Any
    tokens: Any
    heads: Any
    valid: Any
    positions: Any  # along the path


class Blocks(NamedTuple):
    """The blocks in which a tile visits rows `begin:end` of a segment. First come `front` that
    need a mask, then `clear` that every row of the tile sees whole, then the other `masked`."""

    begin: Any
    end: Any
    front: Any
    clear: Any
    masked: Any


@triton.jit
def node_at(nodes, index):
    row = nodes + index * _NODE_FIELDS
    start, length, position = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    return Node(start, length, position, tl.load(row + 3), tl.load(row + 4), tl.load(row + 5))


@triton.jit
def queries_of(nodes, tiles, group, abreast, TILE: tl.constexpr):
    """This program's tile, in a grid of (tiles * abreast, key heads / abreast).

    A kernel asks again when it stores its results. The load is volatile so that the compiler does
    not keep the first answer in registers instead, which the loops between need.
    """
    tile = tiles + tl.program_id(0) // abreast * 2
    key_head = tl.program_id(1) * abreast + tl.program_id(0) % abreast
    index, first = tl.load(tile), tl.load(tile + 1, volatile=True)
    node = node_at(nodes, index)
    rows = first + tl.arange(0, TILE)
    steps, heads = rows // group, key_head * group + rows % group
    low = node.position + first // group
    high = node.position + tl.minimum((first + TILE - 1) // group, node.length - 1)
    queries = Queries(
        index, key_head, node.start + steps, heads, steps < node.length, node.position + steps
    )
    return queries, node.depth, low, high


@triton.jit
def blocks_of(node, low, high, back, forth, BLOCK: tl.constexpr):
    """The blocks for a tile at positions `low` to `high`, whose rows see `back` and `forth`."""
    low, high = low - node.position, high - node.position
    begin, end = tl.maximum(low - back, 0), tl.minimum(high + forth + 1, node.length)
    count = tl.cdiv(tl.maximum(end - begin, 0), BLOCK)
    front = tl.cdiv(tl.maximum(high - back - begin, 0), BLOCK)
    clear = tl.maximum(tl.minimum(low + forth + 1, end) - begin - front * BLOCK, 0) // BLOCK
    return Blocks(begin, end, front, clear, count - clear)


@triton.jit
def block_start(blocks, index, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    """The first row, within its segment, of one of the masked blocks or one of the clear ones."""
    if MASKED:
        index += tl.where(index < blocks.front, 0, blocks.clear)
    else:
        index += blocks.front
    return blocks.begin + index * BLOCK


@triton.jit
def hide(scores, own, count, back, forth):
    """Keeps the scores that are within reach of each row, among the first `count` columns.

    `own` are the rows' positions, counted from that of column 0.
    """
    columns = tl.arange(0, scores.shape[1])[None, :]
    scores = tl.where(columns >= (own - back)[:, None], scores, -INF)
    return tl.where(columns < tl.minimum(own + forth + 1, count)[:, None], scores, -INF)


@triton.jit
def _offset(index, stride):
    """A 64-bit product, which takes one instruction if neither factor can be negative."""
    tl.assume(stride >= 0)
    return index.to(tl.uint32).to(tl.int64) * stride


@triton.jit
def _addresses(x, tokens, heads, valid, DIM: tl.constexpr):
    columns = tl.arange(0, DIM)[None, :]
    rows = x.data + _offset(heads, x.head_stride) + _offset(tokens, x.token_stride)
    inside = columns < x.dim
    if valid is not None:
        inside &= valid[:, None]
    return rows[:, None] + columns, inside


@triton.jit
def load_rows(x, tokens, heads, valid, DIM: tl.constexpr):
    """Loads `[tokens, DIM]`, padded with zeros. `valid` is None when every row is valid."""
    addresses, inside = _addresses(x, tokens, heads, valid, DIM)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def store_rows(x, tokens, heads, valid, values):
    addresses, inside = _addresses(x, tokens, heads, valid, values.shape[1])
    tl.store(addresses, values, inside)


@triton.jit
def product(a, b, total):
    """`total + a @ b` on tensor cores, in the dtype of `b`. fp32 keeps its accuracy."""
    if b.dtype != tl.float32 or is_hip():
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def scores_of(own, others, scoring):
    """The scores `[own, others]`, and the slope of the soft cap."""
    scores, slope = product(own, tl.trans(others), None), 1.0
    if scoring.squash is not None:
        scores = tanh(scores * scoring.squash)
        slope = 1.0 - scores * scores
    return scores * scoring.gain, slope


@triton.jit
def sinks_of(sinks, heads):
    """The sinks of these query heads, in the units of the scores."""
    logits = tl.load(sinks + heads).to(tl.float32)
    return tl.where(logits > _MAX_SINK, _MAX_SINK, logits) * LOG2E


@triton.jit
def empty_softmax(TILE: tl.constexpr, DIM: tl.constexpr):
    """The starting peak, total weight and weighted values of a running softmax.

    The peak is finite, so that a row that sees no key comes out as 0.
    """
    peak = tl.full([TILE], LOWEST, tl.float32)
    return peak, tl.zeros([TILE], tl.float32), tl.zeros([TILE, DIM], tl.float32)


@triton.jit
def absorb(peak, total, weighted, scores, values):
    """Updates the running softmax with one more block."""
    raised = tl.maximum(peak, tl.max(scores, 1))
    weights, factor = tl.exp2(scores - raised[:, None]), tl.exp2(peak - raised)
    total = total * factor + tl.sum(weights, 1)
    return raised, total, product(weights, values, weighted * factor[:, None])
