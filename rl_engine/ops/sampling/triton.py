"""The Triton sampling kernel. Top-k and top-p are cut-offs on the logit, found with no sort."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.logprob.triton import (
    describe,
    log_probability,
    normalizers,
    read,
    row_start,
    size_class,
)
from rl_engine.ops.sampling.reference import Filters
from rl_engine.ops.triton import INF, LOG2E, LOWEST, launch

# A pass over the row narrows a cut-off PIVOTS times, and has STAGES steps of LANES in flight.
CONFIGS = {
    "small": {"LANES": 128, "PIVOTS": 8, "STAGES": 1, "num_warps": 1},
    "large": {"LANES": 2048, "PIVOTS": 8, "STAGES": 4, "num_warps": 16},
}

_UNDERFLOW = 104.0  # exp(-x) is 0 in fp32 from here on.
_PARTS = tl.constexpr(16)


def sample(
    logits: Tensor, uniforms: Tensor, filters: Filters, tokens: Tensor, logprobs: Tensor
) -> None:
    peaks, log_sums = torch.empty_like(logprobs), torch.empty_like(logprobs)
    normalizers(logits, filters.gain, peaks, log_sums)

    # How far under the peak each cut-off can lie. Tokens that weigh less than `light` times the
    # peak hold under 1 - top_p of the mass even all together.
    light = (1 - filters.top_p) / (2 * logits.shape[-1])
    k_depth = _UNDERFLOW / filters.gain
    p_depth = -math.log(light) / filters.gain if light else 0.0
    args = describe(logits), uniforms, peaks, log_sums, *filters, k_depth, p_depth, tokens, logprobs
    launch(_sample, (tokens.numel(),), logits.device, *args, **CONFIGS[size_class(logits)])


@triton.jit
def _weights(y, peak, gain):
    return tl.exp2((y - peak) * (gain * LOG2E))


@triton.jit
def _cutoff(
    logits,
    start,
    peak,
    gain,
    floor,
    depth,
    wanted,
    BY_MASS: tl.constexpr,
    LANES: tl.constexpr,
    PIVOTS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The highest logit such that the tokens at or above it reach `wanted`: a count, or a share of
    the mass at or above `floor`. The bounds snap to real logits, so ties end the search early."""
    slots, columns = tl.arange(0, PIVOTS), tl.arange(0, LANES)[None, :]
    low, high = tl.maximum(tl.maximum(peak - depth, LOWEST), floor), peak
    searching = low < high
    while searching:
        # Slot 0 measures the whole, in the same order of additions as the others.
        pivots = tl.minimum(low + (high - low) * (slots.to(tl.float32) * (1 / PIVOTS)), high)
        pivots = tl.where(slots == 0, floor, pivots)
        measures = tl.zeros([PIVOTS, LANES], tl.float32)
        above, below = tl.full([1, LANES], INF, tl.float32), tl.full([1, LANES], -INF, tl.float32)
        for first in tl.range(0, logits.vocab, LANES, num_stages=STAGES):
            y = read(logits, start, first + columns).to(tl.float32)
            each = _weights(y, peak, gain) if BY_MASS else 1.0
            measures = tl.where(y >= pivots[:, None], measures + each, measures)
            above = tl.where(y >= low, tl.minimum(above, y), above)
            below = tl.where(y <= high, tl.maximum(below, y), below)

        measured = tl.sum(measures, 1)
        whole = tl.max(measured, 0) if BY_MASS else 1.0
        enough = (measured >= wanted * whole) | (slots == 0)
        raised = tl.maximum(tl.max(tl.where(enough, pivots, low), 0), tl.min(above))
        lowered = tl.minimum(tl.min(tl.where(enough, high, pivots), 0), tl.max(below))
        searching = (raised < lowered) & ((raised > low) | (lowered < high))
        low, high = raised, lowered
    return low


@triton.jit
def _kept_weights(logits, start, columns, peak, gain, least, min_p):
    y = read(logits, start, columns).to(tl.float32)
    weights = _weights(y, peak, gain)
    return tl.where((y >= least) & (weights >= min_p), weights, 0.0).to(tl.float64)


@triton.jit
def _draw(
    logits, start, peak, gain, least, min_p, uniform, LANES: tl.constexpr, STAGES: tl.constexpr
):
    """Inverts the CDF: over the sums of the row's parts, then within one part.

    Each time it takes the last that has any weight and begins at or before the draw, so that no
    rounding can choose a token that was filtered out.
    """
    WIDTH: tl.constexpr = LANES // _PARTS
    length = (logits.vocab + LANES - 1) // LANES * WIDTH
    parts = tl.arange(0, _PARTS)
    columns = parts[:, None] * length + tl.arange(0, WIDTH)[None, :]
    sums = tl.zeros([_PARTS, WIDTH], tl.float64)
    for first in tl.range(0, length, WIDTH, num_stages=STAGES):
        sums += _kept_weights(logits, start, first + columns, peak, gain, least, min_p)
    masses = tl.sum(sums, 1)
    rests = uniform * tl.sum(masses, 0) - (tl.cumsum(masses, 0) - masses)
    part = tl.max(tl.where((masses > 0) & (rests >= 0), parts, 0), 0)
    rest = tl.sum(tl.where(parts == part, rests, 0.0), 0)

    token = 0
    for first in range(0, length, LANES // 2):
        within = first + tl.arange(0, LANES // 2)
        ids = part * length + within
        weights = _kept_weights(logits, start, ids, peak, gain, least, min_p)
        weights = tl.where(within < length, weights, 0.0)
        reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= rest)
        token = tl.maximum(token, tl.max(tl.where(reached, ids, 0), 0))
        rest -= tl.sum(weights, 0)
    return token


@triton.jit(do_not_specialize=["top_k"])
def _sample(
    logits,
    uniforms,
    peaks,
    log_sums,
    gain,
    greedy,
    top_k,
    top_p,
    min_p,
    k_depth,
    p_depth,
    tokens,
    logprobs,
    LANES: tl.constexpr,
    PIVOTS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Reads a row once to draw, and for each cut-off about four times (16 bits) or seven (fp32),
    mostly from the L2 cache. Bound by the comparisons of those passes."""
    row = tl.program_id(0)
    start = row_start(logits, row)
    peak, log_sum = tl.load(peaks + row), tl.load(log_sums + row)
    token, logprob = 0, float("nan")
    if log_sum > -INF:  # The row allows a token, and holds no NaN or +inf.
        least, uniform = tl.full([], LOWEST, tl.float32), tl.load(uniforms + row)
        if greedy:
            least, uniform = peak, tl.zeros_like(uniform)
        if top_k > 0:
            least = _cutoff(
                logits, start, peak, gain, least, k_depth, top_k, False, LANES, PIVOTS, STAGES
            )
        if p_depth > 0:
            least = _cutoff(
                logits, start, peak, gain, least, p_depth, top_p, True, LANES, PIVOTS, STAGES
            )
        token = _draw(logits, start, peak, gain, least, min_p, uniform, LANES, STAGES)
        logprob = log_probability(read(logits, start, token).to(tl.float32), peak, log_sum, gain)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, logprob)
