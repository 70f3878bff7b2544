"""Launches the Triton attention kernels. A tree's launches are prepared once for all layers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rl_engine.ops.tree_attention import triton_backward, triton_decode, triton_forward
from rl_engine.ops.tree_attention import triton_plan as plan
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree
from rl_engine.ops.tree_attention.triton_tiles import ScoreScale, Strided
from rl_engine.ops.triton import PreparedLaunch, ceil_div, launch

T = TypeVar("T")

_SUM_TILE = 16  # rows


class _Tiled(NamedTuple):
    """A launch over the tiles of a tree."""

    launch: PreparedLaunch
    tables: Callable[[], list[Tensor]]
    """The nodes and the tiles. Each stream, and each CUDA graph, has its own copy."""


class _Backward(NamedTuple):
    queries: _Tiled
    keys: _Tiled
    shares: int  # of the query heads, in `keys`
    total: PreparedLaunch | None  # adds the shares of a key head, if it has several


def forward(
    heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring, out: Tensor, log_sum: Tensor
) -> None:
    if out.shape[0]:
        attend = _planned(_plan_forward, heads, tree, causal, scoring)
        attend.launch(*_strided(*heads[:3], out), heads.sinks, log_sum, *attend.tables())


def backward(
    heads: Heads,
    tree: SegmentTree,
    causal: bool,
    scoring: Scoring,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    gradients: Heads,
) -> None:
    tokens, q_heads, _ = out.shape
    if tokens == 0:
        return
    queries, keys, shares, total = _planned(_plan_backward, heads, tree, causal, scoring)
    notes = log_sum.new_empty(q_heads, tokens, 2)
    *inputs, result, upstream, d_q = _strided(*heads[:3], out, d_out, gradients.q)
    sinks = None if gradients.sinks is None else heads.sinks, gradients.sinks
    queries.launch(*inputs, result, upstream, d_q, *sinks, log_sum, notes, *queries.tables())
    if total is None:
        keys.launch(*inputs, upstream, *_strided(*gradients[1:3]), notes, *keys.tables())
        return
    parts = [log_sum.new_empty(tokens, shares, x.shape[2]) for x in (heads.k, heads.v)]
    keys.launch(*inputs, upstream, *_strided(*parts), notes, *keys.tables())
    total(*parts, gradients.k, gradients.v)


def decode(heads: Heads, spans: Tensor, scoring: Scoring, out: Tensor) -> None:
    (rows, q_heads, _), (slots, kv_heads, _), device = out.shape, heads.k.shape, out.device
    if rows == 0:
        return
    options, group = plan.options("decode", heads), q_heads // kv_heads
    head_tiles = kv_heads * ceil_div(group, options["TILE"])
    team = min(options["TEAM_TILE"] // min(group, options["TILE"]), plan.MAX_TEAM)
    room = scoring.window or 2**31 - 1
    work = min(slots, room), options["BLOCK"], device
    splits = plan.decode_splits(rows * head_tiles, *work)
    shares = plan.decode_shares(rows * head_tiles, min(team, rows), splits, *work)

    parts = out.new_empty((splits + shares, rows * q_heads, options["V_DIM"]), dtype=torch.float32)
    results = parts, parts.new_empty(parts.shape[:2]), spans.new_empty(rows, dtype=torch.int32)
    *inputs, target = _strided(*heads[:3], out)
    args = *inputs, *results, spans, _scores(scoring)
    sizes = spans.shape[1], slots, room, q_heads, group, team, shares
    launch(triton_decode.decode, (rows, head_tiles, splits), device, *args, *sizes, **options)
    shape = {"TILE": options["TILE"], "DIM": options["V_DIM"], "num_warps": 2}
    launch(
        triton_decode.merge, (rows, q_heads), device, *results, heads.sinks, target, group, **shape
    )


def _planned(
    build: Callable[[Heads, SegmentTree, bool, Scoring], T],
    heads: Heads,
    tree: SegmentTree,
    causal: bool,
    scoring: Scoring,
) -> T:
    q, _, v, _ = heads
    key = build, q.shape, v.shape, q.dtype, q.device, causal, scoring
    return tree.planned(key, partial(build, heads, tree, causal, scoring))


def _plan_forward(heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring) -> _Tiled:
    rule = _scores(scoring), *_reach(causal, scoring, len(heads.q))
    return _over_queries(triton_forward.attend, plan.options("forward", heads), heads, tree, rule)


def _plan_backward(heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring) -> _Backward:
    (tokens, q_heads, dim), kv_heads, device = heads.q.shape, heads.k.shape[1], heads.q.device
    rule = _scores(scoring), *_reach(causal, scoring, tokens), tokens
    options = plan.options("d_q", heads)
    queries = _over_queries(triton_backward.query_gradients, options, heads, tree, rule)

    options, group = plan.options("d_kv", heads), q_heads // kv_heads
    tables = partial(plan.key_tiles, tree, options["TILE"], device)
    splits = plan.group_splits(tree, options["TILE"], group, heads.k)
    shares = kv_heads * splits
    grid, sizes = (len(tables()[1]) * shares,), (shares, splits, group // splits)
    keys = PreparedLaunch(triton_backward.key_gradients, grid, device, *rule, *sizes, **options)
    total = None
    if splits > 1:
        rows = tokens * kv_heads
        shape = {"TILE": _SUM_TILE, "DIM": options["DIM"], "V_DIM": options["V_DIM"]}
        grid, fixed = (ceil_div(rows, _SUM_TILE),), (rows, splits, dim, heads.v.shape[2])
        total = PreparedLaunch(triton_backward.sum_shares, grid, device, *fixed, **shape)
    return _Backward(queries, _Tiled(keys, tables), shares, total)


def _over_queries(
    kernel: Any, options: dict[str, int], heads: Heads, tree: SegmentTree, rule: tuple[Any, ...]
) -> _Tiled:
    q_heads, kv_heads, device = heads.q.shape[1], heads.k.shape[1], heads.q.device
    group, abreast = q_heads // kv_heads, plan.heads_abreast(tree, heads)
    tables = partial(plan.query_tiles, tree, options["TILE"], group, device)
    grid, sizes = (len(tables()[1]) * abreast, kv_heads // abreast), (q_heads, group, abreast)
    return _Tiled(PreparedLaunch(kernel, grid, device, *rule, *sizes, **options), tables)


def _strided(*tensors: Tensor) -> list[Strided]:
    return [Strided(x, x.stride(0), x.stride(1), x.shape[2]) for x in tensors]


def _scores(scoring: Scoring) -> ScoreScale:
    if scoring.softcap:
        return ScoreScale(
            scoring.softcap / math.log(2), scoring.scale / scoring.softcap, scoring.scale
        )
    return ScoreScale(scoring.scale / math.log(2), None, scoring.scale)


def _reach(causal: bool, scoring: Scoring, tokens: int) -> tuple[int, int]:
    """How many positions back, and how many forth, a query sees along its path."""
    return min(scoring.window or tokens, tokens) - 1, 0 if causal else tokens
