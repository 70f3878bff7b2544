"""Launches the Triton attention kernels."""

import math

import torch
from torch import Tensor

from rl_engine.ops.tree_attention import triton_backward, triton_forward
from rl_engine.ops.tree_attention import triton_plan as plan
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree
from rl_engine.ops.tree_attention.triton_tiles import ScoreScale, Strided
from rl_engine.ops.triton import ceil_div, launch


def forward(
    heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring, out: Tensor, log_sum: Tensor
) -> None:
    (tokens, q_heads, _), kv_heads, device = out.shape, heads.k.shape[1], out.device
    if tokens == 0:
        return
    group, abreast = q_heads // kv_heads, plan.heads_abreast(tree, heads.k)
    options = plan.options("forward", out)
    nodes, tiles = plan.query_tiles(tree, options["TILE"], group, device)
    grid = len(tiles) * abreast, kv_heads // abreast
    args = *_strided(*heads, out), log_sum, nodes, tiles, _scores(scoring)
    sizes = *_reach(causal, scoring, tokens), q_heads, group, abreast
    launch(triton_forward.attend, grid, device, *args, *sizes, **options)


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
    (tokens, q_heads, dim), kv_heads, device = out.shape, heads.k.shape[1], out.device
    if tokens == 0:
        return
    group, abreast = q_heads // kv_heads, plan.heads_abreast(tree, heads.k)
    notes = log_sum.new_empty(q_heads, tokens, 2)
    rule = _scores(scoring), *_reach(causal, scoring, tokens), tokens

    options = plan.options("d_q", out)
    nodes, tiles = plan.query_tiles(tree, options["TILE"], group, device)
    grid = len(tiles) * abreast, kv_heads // abreast
    args = *_strided(*heads, out, d_out, gradients.q), log_sum, notes, nodes, tiles, *rule
    launch(triton_backward.query_gradients, grid, device, *args, q_heads, group, abreast, **options)

    options = plan.options("d_kv", out)
    nodes, tiles = plan.key_tiles(tree, options["TILE"], device)
    splits = plan.group_splits(tree, options["TILE"], group, heads.k)
    shares = kv_heads * splits
    parts = log_sum.new_empty(2, tokens, shares, dim) if splits > 1 else None
    args = *_strided(*heads, d_out, *(gradients[1:] if parts is None else parts)), notes
    sizes = nodes, tiles, *rule, shares, splits, group // splits
    launch(triton_backward.key_gradients, (len(tiles) * shares,), device, *args, *sizes, **options)
    if parts is not None:
        summed = parts.view(2, tokens, kv_heads, splits, dim).sum(3)
        gradients.k.copy_(summed[0])
        gradients.v.copy_(summed[1])


def decode(heads: Heads, spans: Tensor, scoring: Scoring, out: Tensor) -> None:
    (rows, q_heads, dim), (slots, kv_heads, _), device = out.shape, heads.k.shape, out.device
    if rows == 0:
        return
    options, group = plan.options("decode", out), q_heads // kv_heads
    head_tiles = kv_heads * ceil_div(group, options["TILE"])
    room = scoring.window or 2**31 - 1
    splits = plan.decode_splits(rows * head_tiles, min(slots, room), options["BLOCK"], device)
    parts, log_sums = out, None
    if splits > 1:
        parts = out.new_empty((rows * splits, q_heads, dim), dtype=torch.float32)
        log_sums = parts.new_empty(rows * splits, q_heads)
    args = *_strided(*heads, parts), log_sums, spans, _scores(scoring)
    sizes = spans.shape[1], slots, room, q_heads, group
    launch(triton_forward.decode, (rows, head_tiles, splits), device, *args, *sizes, **options)
    if splits > 1:
        source, target = _strided(parts, out)
        shape = {"SPLITS": plan.MAX_SPLITS, "DIM": options["DIM"]}
        launch(
            triton_forward.merge, (rows, q_heads), device, source, log_sums, target, splits, **shape
        )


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
