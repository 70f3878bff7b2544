"""The Triton kernels for one decoding step.

Neighbouring rows with the same first span form a team, of as many rows as fill a tile with their
query heads. The keys that all of its rows see in their equal leading spans are the team's common
keys. The team's programs divide those among them, and each reads its share once for all the rows.
Then each reads a share of its own row's other keys, and `merge` weighs the partial results.

Every program works out its team from the spans, so the grid does not depend on their values. No
row's queries meet a key that the row does not see, so a NaN stays in the rows that see it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rl_engine.ops.tree_attention import triton_plan
from rl_engine.ops.tree_attention.triton_tiles import (
    absorb,
    empty_softmax,
    load_rows,
    scores_of,
    sinks_of,
    store_rows,
)
from rl_engine.ops.triton import INF, LOWEST

_MAX_TEAM = tl.constexpr(triton_plan.MAX_TEAM)
_NEARBY = tl.constexpr(64)  # rows that are compared at a time
_COLUMNS = tl.constexpr(8)  # spans of a row that are compared at a time
_PARTS = tl.constexpr(16)  # partial results that are merged at a time


class Paths(NamedTuple):
    """The keys that the rows see: the last `room` of their `count` spans, cut to `slots`."""

    spans: Any
    count: Any
    slots: Any
    room: Any


@triton.jit
def _span_at(paths, row, column):
    return paths.spans + (row.to(tl.int64) * paths.count + column) * 2


@triton.jit
def _cut(start, end, slots):
    """The end and the length of the part of a span that lies in the cache."""
    end = tl.minimum(tl.maximum(end, 0), slots)
    return end.to(tl.int32), (end - tl.minimum(tl.maximum(start, 0), end)).to(tl.int32)


@triton.jit
def _team_of(paths, row, rows, most):
    """The first row and the size of this row's team. A longer run of rows is cut every `most`."""
    own = _span_at(paths, row, 0)
    start, end = tl.load(own), tl.load(own + 1)
    begin, stop, low = row * 0 - 1, rows, row + _MAX_TEAM - _NEARBY
    while begin < 0:
        others = low + tl.arange(0, _NEARBY)
        exists, at = (others >= 0) & (others < rows), _span_at(paths, others, 0)
        apart = ~exists | (tl.load(at, exists, 0) != start) | (tl.load(at + 1, exists, 0) != end)
        begin = tl.max(tl.where(apart & (others < row), tl.maximum(others + 1, 0), -1), 0)
        stop = tl.minimum(stop, tl.min(tl.where(apart & (others > row), others, rows), 0))
        low -= _NEARBY
    first = row - (row - begin) % most
    return first, tl.minimum(stop - first, most)


@triton.jit
def _common_keys(paths, first, size):
    """How many leading spans a team has alike, and how many of their last keys every row sees."""
    mates = first + tl.minimum(tl.arange(0, _MAX_TEAM), size - 1)[:, None]
    leading = paths.count
    ahead, behind = tl.zeros([_MAX_TEAM], tl.int64), tl.zeros([_MAX_TEAM], tl.int64)
    for low in range(0, paths.count, _COLUMNS):
        columns = low + tl.arange(0, _COLUMNS)[None, :]
        exists = columns < paths.count
        at, model = _span_at(paths, mates, columns), _span_at(paths, first, columns)
        start, end = tl.load(at, exists, 0), tl.load(at + 1, exists, 0)
        differs = (start != tl.load(model, exists, 0)) | (end != tl.load(model + 1, exists, 0))
        leading = tl.minimum(leading, tl.min(tl.where(differs, columns, paths.count)))
        lengths = _cut(start, end, paths.slots)[1].to(tl.int64)
        ahead += tl.sum(tl.where(columns < leading, lengths, 0), 1)
        behind += tl.sum(tl.where(columns < leading, 0, lengths), 1)
    return leading, tl.maximum(tl.min(tl.minimum(ahead, paths.room - behind), 0), 0).to(tl.int32)


@triton.jit
def _attend(
    queries,
    k,
    v,
    key_head,
    scoring,
    paths,
    row,
    hole,
    turn,
    turns,
    BLOCK: tl.constexpr,
    V_DIM: tl.constexpr,
):
    """Attends to one of `turns` shares of a row's keys, newest first. Returns the output and the
    log of its denominator.

    `hole` is `(spans, leading, common)`: of the row's first `spans`, the last `common` keys of the
    first `leading` are left out.
    """
    spans, leading, common = hole
    peak, total, weighted = empty_softmax(queries.shape[0], V_DIM)
    room = paths.room
    for age in range(spans):
        at = _span_at(paths, row, spans - 1 - age)
        end, length = _cut(tl.load(at), tl.load(at + 1), paths.slots)
        length = tl.minimum(length, room)
        left_out = tl.where(spans - 1 - age < leading, tl.minimum(length, common), 0)
        room, common = room - length, common - left_out
        end, length = end - left_out, length - left_out
        share = tl.cdiv(length, turns * BLOCK) * BLOCK
        # The shares rotate, or the first turn would get all of every short span.
        begin = end - length + (turn + age) % turns * share
        stop = tl.minimum(begin + share, end)
        for first in range(begin, stop, BLOCK):
            rows = first + tl.arange(0, BLOCK)
            keys = load_rows(k, rows, key_head, rows < stop, queries.shape[1])
            values = load_rows(v, rows, key_head, rows < stop, V_DIM)
            scores = tl.where((rows < stop)[None, :], scores_of(queries, keys, scoring)[0], -INF)
            peak, total, weighted = absorb(peak, total, weighted, scores, values)
    return weighted * (1.0 / tl.where(total == 0, 1.0, total))[:, None], peak + tl.log2(total)


@triton.jit
def _first_pair(place, row, rows, head, members, q_heads):
    """Where a row's partial results begin, for the tile of `members` query heads from `head` on.

    The next rows' follow at once, so that a team's are one block whose addresses take no registers.
    """
    return (place * q_heads + head).to(tl.int64) * rows + row * members


@triton.jit
def _store_part(parts, log_sums, at, count, result):
    """Stores the first `count` rows of what `_attend` returned."""
    out, log_sum = result
    pairs, columns = tl.arange(0, out.shape[0]), tl.arange(0, out.shape[1])
    within = pairs[:, None] * out.shape[1] + columns[None, :]
    tl.store(parts + at * out.shape[1] + within, out, (pairs < count)[:, None])
    tl.store(log_sums + at + pairs, log_sum, pairs < count)


@triton.jit(
    do_not_specialize=["span_count", "slots", "room", "q_heads", "group", "team", "most_shares"]
)
def decode(
    q,
    k,
    v,
    parts,
    log_sums,
    counts,
    spans,
    scoring,
    span_count,
    slots,
    room,
    q_heads,
    group,
    team,
    most_shares,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    TEAM_TILE: tl.constexpr,
    TEAM_BLOCK: tl.constexpr,
):
    """Reads each key and value once for all the query heads of a row, or of a team of up to `team`
    rows. Bound by that read.

    The grid is (rows, tiles of heads, splits). `parts` `[places, rows * q_heads, V_DIM]` and
    `log_sums` have a place for each split of a row's own keys, and then for up to `most_shares` of
    the common keys. `counts` gets the number that each row fills.
    """
    row, rows = tl.program_id(0), tl.num_programs(0)
    split, splits = tl.program_id(2), tl.num_programs(2)
    head_tiles = tl.cdiv(group, TILE)
    key_head, member = tl.program_id(1) // head_tiles, tl.program_id(1) % head_tiles * TILE
    head, members = key_head * group + member, tl.minimum(group - member, TILE)
    paths = Paths(spans, span_count, slots, room)

    first, size = _team_of(paths, row, rows, team)
    leading, common = row * 0, row * 0
    if size > 1:
        leading, common = _common_keys(paths, first, size)
    # A share is worth its partial results from about two blocks on.
    shares = tl.minimum(tl.minimum(size * splits, most_shares), tl.cdiv(common, 2 * BLOCK))
    tl.store(counts + row, splits + shares, (split == 0) & (tl.program_id(1) == 0))

    share = split * size + row - first
    if share < shares:
        pairs = tl.arange(0, TEAM_TILE)
        mates, their_heads = first + pairs // members, head + pairs % members
        together = load_rows(q, mates, their_heads, pairs < size * members, DIM)
        alike, whole = Paths(spans, span_count, slots, common), (leading, leading, row * 0)
        theirs = _attend(
            together, k, v, key_head, scoring, alike, row, whole, share, shares, TEAM_BLOCK, V_DIM
        )
        block = _first_pair(splits + share, first, rows, head, members, q_heads)
        _store_part(parts, log_sums, block, size * members, theirs)

    queries = load_rows(q, row, head + tl.arange(0, TILE), tl.arange(0, TILE) < members, DIM)
    # The first splits have taken the common keys, so they come last here, where shares run out.
    hole, turn = (span_count, leading, common), splits - 1 - split
    own = _attend(queries, k, v, key_head, scoring, paths, row, hole, turn, splits, BLOCK, V_DIM)
    at = _first_pair(split, row, rows, head, members, q_heads)
    _store_part(parts, log_sums, at, members, own)


@triton.jit(do_not_specialize=["group"])
def merge(parts, log_sums, counts, sinks, out, group, TILE: tl.constexpr, DIM: tl.constexpr):
    """Reads the parts of one row and head from the cache, and weighs them. Bound by its launch."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    head, q_heads = tl.program_id(1), tl.num_programs(1)
    member = head % group % TILE
    members = tl.minimum(group - (head - member) % group, TILE)
    count = tl.load(counts + row)
    peak, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    if sinks is not None:
        sink = sinks_of(sinks, head)
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    weighted = tl.zeros([1, DIM], tl.float32)
    for low in range(0, count, _PARTS):
        places = low + tl.arange(0, _PARTS)
        at = _first_pair(places, row, rows, head - member, members, q_heads) + member
        log_sum = tl.load(log_sums + at, places < count, -INF)
        addresses = parts + at[:, None] * DIM + tl.arange(0, DIM)[None, :]
        found = tl.load(addresses, (places < count)[:, None], 0.0)
        raised = tl.maximum(peak, tl.max(log_sum, 0))
        weights, factor = tl.exp2(log_sum - raised), tl.exp2(peak - raised)
        peak, total = raised, total * factor + tl.sum(weights, 0)
        weighted = weighted * factor + tl.sum(weights[:, None] * found, 0, keep_dims=True)
    store_rows(out, row + tl.arange(0, 1), head, None, weighted / tl.where(total == 0, 1.0, total))
