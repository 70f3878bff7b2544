"""The PyTorch path, which defines the op. It holds the scores of one tile of queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.tree_attention import sink
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree

_CPU_SCORES, _GPU_SCORES = 1 << 21, 1 << 26  # elements a tile


class _Tile(NamedTuple):
    queries: slice
    keys: list[slice]  # the runs of rows along their path, oldest first
    hidden: Tensor | None  # [queries, keys]


def _tiles(q: Tensor, tree: SegmentTree, causal: bool, window: int) -> Iterator[_Tile]:
    budget = (_CPU_SCORES if q.is_cpu else _GPU_SCORES) // q.shape[1]
    for segment in tree.segments:
        length = segment.end - segment.start
        step = min(max(budget // max(segment.position + length, 1), 8), 128 if q.is_cpu else 1024)
        for first in range(0, length, step):
            # Positions along the path: the queries are [low, high), their keys [oldest, newest).
            low, high = segment.position + first, segment.position + min(first + step, length)
            oldest = max(low - window + 1, 0) if window else 0
            newest = high if causal else segment.position + length
            keys = []
            for part in tree.path(segment):
                shift = part.start - part.position
                keys.append(slice(max(part.start, oldest + shift), min(part.end, newest + shift)))
                if part.position <= oldest:
                    break
            hidden = None
            if causal or window:
                asking = torch.arange(low, high, device=q.device)
                age = asking[:, None] - torch.arange(oldest, newest, device=q.device)
                hidden = (age < 0) & causal | (age >= (window or newest))
            start = segment.start + first
            yield _Tile(slice(start, start + high - low), keys[::-1], hidden)


def _by_key_head(x: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """`[n, Hq, D]` as `[Hkv, n * group, D]`."""
    return x.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2).to(dtype)


def _by_token(x: Tensor, tokens: int) -> Tensor:
    return x.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def _operands(heads: Heads, tile: _Tile) -> tuple[Tensor, Tensor, Tensor]:
    dtype = check.result_dtype(heads.q)
    k, v = (torch.cat([x[run] for run in tile.keys]).transpose(0, 1).to(dtype) for x in heads[1:3])
    return _by_key_head(heads.q[tile.queries], len(k), dtype), k, v


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    scores = (q @ k.mT).mul_(scoring.scale)
    return scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _hide(scores: Tensor, hidden: Tensor | None) -> Tensor:
    if hidden is not None:
        scores.unflatten(1, (len(hidden), -1)).masked_fill_(hidden[:, None], -torch.inf)
    return scores


def _with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """`scores` `[..., Hkv, n * group, keys]`, with any sinks as one more column."""
    if sinks is None:
        return scores
    by_key_head = sink.logits(sinks, scores.dtype).view(scores.shape[-3], -1)
    column = by_key_head.repeat(1, scores.shape[-2] // by_key_head.shape[1])[..., None]
    return torch.cat([scores, column.expand(*scores.shape[:-1], 1)], -1)


def forward(
    heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring, out: Tensor, log_sum: Tensor
) -> None:
    with torch.autocast(out.device.type, enabled=False):
        for tile in _tiles(heads.q, tree, causal, scoring.window):
            q, k, v = _operands(heads, tile)
            scores = _with_sinks(_hide(_scores(q, k, scoring), tile.hidden), heads.sinks)
            peak = scores.amax(2, keepdim=True)
            total = scores.sub_(peak).exp_().sum(2, keepdim=True)
            tokens = tile.queries.stop - tile.queries.start
            out[tile.queries] = _by_token(scores[..., : v.shape[1]] @ v / total, tokens)
            log_sum[tile.queries] = _by_token(peak + total.log(), tokens)[..., 0]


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
    d_k, d_v = (torch.zeros_like(x, dtype=log_sum.dtype) for x in gradients[1:3])
    with torch.autocast(out.device.type, enabled=False):
        for tile in _tiles(heads.q, tree, causal, scoring.window):
            q, k, v = _operands(heads, tile)
            upstream = _by_key_head(d_out[tile.queries], len(k), q.dtype)
            scores = _scores(q, k, scoring)
            slope = 1 - (scores / scoring.softcap).square_() if scoring.softcap else None
            softmax = _with_sinks(_hide(scores, tile.hidden), heads.sinks).softmax(2)
            weights = softmax[..., : v.shape[1]]
            d_scores = (upstream @ v.mT).mul_(weights)
            mean = d_scores.sum(2, keepdim=True)
            d_scores.addcmul_(weights, mean, value=-1).mul_(scoring.scale)
            if slope is not None:
                d_scores.mul_(slope)
            tokens = tile.queries.stop - tile.queries.start
            gradients.q[tile.queries] = _by_token(d_scores @ k, tokens)
            if gradients.sinks is not None:
                gradients.sinks[tile.queries] = _by_token(-softmax[..., -1] * mean[..., 0], tokens)
            sizes = [run.stop - run.start for run in tile.keys]
            for total, part in ((d_k, d_scores.mT @ q), (d_v, weights.mT @ upstream)):
                for run, rows in zip(tile.keys, part.transpose(0, 1).split(sizes), strict=True):
                    total[run] += rows
    gradients.k.copy_(d_k)
    gradients.v.copy_(d_v)


def decode(heads: Heads, spans: Tensor, scoring: Scoring, out: Tensor) -> None:
    """Gathers each row's keys, a few rows at a time. On a GPU, sizing that waits for the device."""
    ends = spans[..., 1].clamp(0, len(heads.k))
    lengths = ends - spans[..., 0].clamp(min=0).minimum(ends)
    reach = lengths.cumsum(1)  # how many keys a row has up to the end of each run
    counts = reach[:, -1:].clamp(max=scoring.window or None, min=0)
    width = int(counts.max()) if len(counts) else 0
    if width == 0:
        out.zero_()
        return
    place = reach[:, -1:] - 1 - torch.arange(width, device=out.device)  # newest first
    hidden = place < reach[:, -1:] - counts
    place = place.where(~hidden, reach[:, -1:] - 1)
    run = torch.searchsorted(reach, place, right=True).clamp(max=reach.shape[1] - 1)
    slots = (place + (ends - reach).gather(1, run)).clamp(0, len(heads.k) - 1)

    dtype, budget = check.result_dtype(out), _CPU_SCORES if out.is_cpu else _GPU_SCORES
    step = max(1, budget // (width * max(heads.k[0].numel(), heads.v[0].numel())))
    with torch.autocast(out.device.type, enabled=False):
        for rows in (slice(start, start + step) for start in range(0, len(out), step)):
            k, v = (x[slots[rows]].transpose(1, 2).to(dtype) for x in heads[1:3])
            scores = _scores(heads.q[rows].unflatten(1, (k.shape[1], -1)).to(dtype), k, scoring)
            scores.masked_fill_(hidden[rows, None, None], -torch.inf)
            weights = _with_sinks(scores, heads.sinks).softmax(3)[..., :width]
            out[rows] = (weights @ v).flatten(1, 2)
    out.masked_fill_(counts[..., None] == 0, 0.0)
