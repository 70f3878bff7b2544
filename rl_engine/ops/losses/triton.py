"""The Triton policy-loss kernel. Options are run-time values, so changing one compiles nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.losses.terms import (
    KL_ESTIMATORS,
    MAX_LOG_RATIO,
    OBJECTIVES,
    SUMS,
    LossBatch,
    LossOptions,
    whole_row_option,
)
from rl_engine.ops.triton import ceil_div, clamp, expm1, launch
from rl_engine.ops.upload import upload

CONFIG = {"LANES": 512, "num_warps": 8}
PIECE = 1024  # tokens to a program, when no option needs the rows

_BOUND = tl.constexpr(MAX_LOG_RATIO)
_SUMS = tl.constexpr(len(SUMS))


class Inputs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None
    old_logprobs: Tensor | None
    advantages: Tensor
    ref_logprobs: Tensor | None
    weights: Tensor | None
    sampler_logprobs: Tensor | None
    mask: Tensor | None


class Choices(NamedTuple):
    """The loss's options as flags. Triton would compile a new kernel for each small integer."""

    gspo: bool
    cispo: bool
    k1: bool
    k2: bool
    row_advantages: bool
    whole_rows: bool


def terms(
    logprobs: Tensor,
    entropy: Tensor | None,
    batch: LossBatch,
    objective: LossOptions,
    sums: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> None:
    count, device = logprobs.numel(), logprobs.device
    if count == 0:
        sums.zero_()
        return
    whole_rows = objective.sequence_mean or bool(
        whole_row_option(objective, batch.sampler_logprobs)
    )
    offsets, length = None, PIECE
    if whole_rows or batch.row_advantages:
        offsets = None if batch.offsets is None else upload(batch.offsets, device)
        length = batch.row_length
    rows = ceil_div(count, length) if offsets is None else len(offsets) - 1

    kind, kl = OBJECTIVES[objective.kind], KL_ESTIMATORS[objective.kl_kind]
    choices = Choices(
        kind == "gspo", kind == "cispo", kl == "k1", kl == "k2", batch.row_advantages, whole_rows
    )
    inputs = Inputs(logprobs, entropy, *batch[:6])
    row_sums = sums if rows == 1 else sums.new_empty(rows, len(SUMS))
    args = inputs, objective._replace(kind=0, kl_kind=0), choices, offsets, length, count
    launch(_terms, (rows,), device, *args, row_sums, d_logprobs, d_entropy, **CONFIG)
    if rows > 1:
        torch.sum(row_sums, 0, out=sums)


@triton.jit
def _shown(inputs, at, end):
    shown = at < end
    if inputs.mask is not None:
        shown &= tl.load(inputs.mask + at, shown)
    return shown


@triton.jit
def _log_ratio(difference):
    """Clamps a log-ratio, and also returns where its gradient passes."""
    return clamp(difference, -_BOUND, _BOUND), ~(tl.abs(difference) > _BOUND)


@triton.jit
def _policy(inputs, at, shown):
    """The log-probs; their change since the old ones; and the old ones' gap to the sampler's."""
    logprobs = tl.load(inputs.logprobs + at, shown, 0.0)
    if inputs.old_logprobs is None:  # The ratio is 1, but a NaN must still reach the loss.
        old, change = logprobs, tl.where(logprobs == logprobs, 0.0, logprobs)
    else:
        old = tl.load(inputs.old_logprobs + at, shown, 0.0)
        change = logprobs - old
    gap = tl.zeros_like(old)
    if inputs.sampler_logprobs is not None:
        gap = clamp(old - tl.load(inputs.sampler_logprobs + at, shown, 0.0), -_BOUND, _BOUND)
    return logprobs, change, gap


@triton.jit
def _summarise(inputs, begin, end, LANES: tl.constexpr):
    """A token's share of its row, the row's mean log-ratio, and its summed gap to the sampler."""
    counts = tl.zeros([LANES], tl.float32)
    log_ratios, gaps = counts, counts
    for first in range(begin, end, LANES):
        at = first + tl.arange(0, LANES).to(tl.int64)
        shown = _shown(inputs, at, end)
        _, change, gap = _policy(inputs, at, shown)
        counts += shown.to(tl.float32)
        log_ratios += clamp(change, -_BOUND, _BOUND)
        gaps += gap
    share = tl.div_rn(1.0, tl.maximum(tl.sum(counts, 0), 1.0))
    return share, tl.sum(log_ratios, 0) * share, clamp(tl.sum(gaps, 0), -_BOUND, _BOUND)


@triton.jit
def _correction(gap, objective):
    ratio, low, high = tl.exp(gap), objective.correction_low, objective.correction_high
    masked = tl.where((ratio < low) | (ratio > high), 0.0, ratio)
    return tl.where(objective.mask_correction, masked, clamp(ratio, low, high))


@triton.jit
def _surrogate(logprobs, ratio, advantage, pull, objective, choices):
    """A term, its slope in the log-prob itself and in log r, and whether a clip binds."""
    if choices.cispo:
        used = clamp(ratio, objective.ratio_low, objective.ratio_high)
        binds = used != ratio
        term, slope, by_ratio = used * pull * logprobs, used * pull, tl.zeros_like(pull)
    else:
        floored = clamp(ratio, objective.ratio_low, objective.dual_clip)
        used = tl.where(advantage < 0, floored, clamp(ratio, 0.0, objective.ratio_high))
        binds = ((used < ratio) | (used > ratio)) & (advantage != 0)
        term, slope, by_ratio = used * pull, tl.zeros_like(pull), tl.where(binds, 0.0, used * pull)
    return term, slope, by_ratio, binds


@triton.jit
def _kl(difference, choices):
    d, free = _log_ratio(difference)
    if choices.k1:
        kl, slope = d, tl.zeros_like(d) + 1.0
    elif choices.k2:
        kl, slope = 0.5 * d * d, d
    else:
        growth = expm1(-d)
        kl, slope = growth + d, -growth
    return kl, tl.where(free, slope, 0.0)


@triton.jit(do_not_specialize=["length", "count"])
def _terms(
    inputs,
    objective,
    choices,
    offsets,
    length,
    count,
    sums,
    d_logprobs,
    d_entropy,
    LANES: tl.constexpr,
):
    """Reads each input once and writes the derivatives, a row to a program; row-level options add
    passes from the cache. At a training batch's size it is bound by its launch."""
    row = tl.program_id(0).to(tl.int64)
    if offsets is None:
        begin, end = row * length, tl.minimum((row + 1) * length, count)
    else:
        begin, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    share, row_log_ratio, row_gap = 1.0, 0.0, 0.0
    if choices.whole_rows:
        share, row_log_ratio, row_gap = _summarise(inputs, begin, end, LANES)
    weight = tl.where(objective.sequence_mean, share, 1.0)

    zeros = tl.zeros([LANES], tl.float32)
    losses, tokens, clipped, approx_kls, kls, row_slopes = zeros, zeros, zeros, zeros, zeros, zeros
    for first in range(begin, end, LANES):
        at = first + tl.arange(0, LANES).to(tl.int64)
        shown = _shown(inputs, at, end)
        logprobs, change, gap = _policy(inputs, at, shown)
        log_ratio, free = _log_ratio(tl.where(choices.gspo & shown, row_log_ratio, change))
        ratio = tl.exp(log_ratio)

        advantage = tl.load(inputs.advantages + tl.where(choices.row_advantages, row, at), shown, 0)
        pull = -advantage
        if inputs.weights is not None:
            pull *= tl.load(inputs.weights + at, shown, 0.0)
        if inputs.sampler_logprobs is not None:
            pull *= _correction(tl.where(objective.sequence_correction, row_gap, gap), objective)
        term, slope, by_ratio, binds = _surrogate(
            logprobs, ratio, advantage, pull, objective, choices
        )

        if inputs.ref_logprobs is not None:
            kl, kl_slope = _kl(logprobs - tl.load(inputs.ref_logprobs + at, shown, 0.0), choices)
            if objective.kl_importance:
                kl, kl_slope = kl * ratio, kl_slope * ratio
            if objective.kl_coef != 0:
                term, slope = term + objective.kl_coef * kl, slope + objective.kl_coef * kl_slope
                by_ratio += tl.where(objective.kl_importance, objective.kl_coef * kl, 0.0)
            kls += kl
        if inputs.entropy is not None:
            term -= objective.entropy_coef * tl.load(inputs.entropy + at, shown, 0.0)
            d_bonus = tl.where(shown, -objective.entropy_coef * weight, 0.0)
            tl.store(d_entropy + at, d_bonus, at < end)
        if choices.gspo:
            row_slopes += tl.where(shown, by_ratio, 0.0)
        else:
            slope += tl.where(free, by_ratio, 0.0)
        tl.store(d_logprobs + at, tl.where(shown, slope * weight, 0.0), at < end)

        losses += tl.where(shown, term, 0.0)
        tokens += shown.to(tl.float32)
        clipped += (shown & binds).to(tl.float32)
        approx_kls += expm1(log_ratio) - log_ratio

    if choices.gspo:  # Each token moves the ratio that its whole row shares.
        _add_row_slope(
            inputs, begin, end, tl.sum(row_slopes, 0) * share * weight, d_logprobs, LANES
        )

    sums += row * _SUMS
    tl.store(sums, tl.sum(losses, 0) * weight)
    tl.store(sums + 1, tl.sum(tokens, 0))
    tl.store(sums + 2, (objective.sequence_mean & (tl.sum(tokens, 0) > 0)).to(tl.float32))
    tl.store(sums + 3, tl.sum(clipped, 0))
    tl.store(sums + 4, tl.sum(approx_kls, 0))
    tl.store(sums + 5, tl.sum(kls, 0))


@triton.jit
def _add_row_slope(inputs, begin, end, slope, d_logprobs, LANES: tl.constexpr):
    tl.debug_barrier()  # Another thread may have written what this one reads back.
    for first in range(begin, end, LANES):
        at = first + tl.arange(0, LANES).to(tl.int64)
        shown = _shown(inputs, at, end)
        moved = shown & _log_ratio(_policy(inputs, at, shown)[1])[1]
        tl.store(d_logprobs + at, tl.load(d_logprobs + at, moved) + slope, moved)
