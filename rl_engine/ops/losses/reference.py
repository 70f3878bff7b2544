"""The PyTorch path, which defines the loss. Each term comes with its derivative."""

import torch
from torch import Tensor

from rl_engine.ops.losses.terms import (
    KL_ESTIMATORS,
    MAX_LOG_RATIO,
    OBJECTIVES,
    LossBatch,
    LossOptions,
    RowIndex,
)


def terms(
    logprobs: Tensor,
    entropy: Tensor | None,
    batch: LossBatch,
    objective: LossOptions,
    sums: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> None:
    if logprobs.numel() == 0:
        sums.zero_()
        return
    mask = torch.ones_like(logprobs, dtype=torch.bool) if batch.mask is None else batch.mask
    rows, kept = RowIndex(batch.offsets, batch.row_length, logprobs), mask.to(logprobs.dtype)
    kind = OBJECTIVES[objective.kind]
    if objective.sequence_mean or kind == "gspo":
        counts = rows.sum(kept)
        share = rows.spread(1 / counts.clamp(min=1))

    advantages = rows.spread(batch.advantages) if batch.row_advantages else batch.advantages
    if batch.old_logprobs is None:  # The ratio is 1, but a NaN must still reach the loss.
        log_ratio, free = _clamped(logprobs.where(logprobs.isnan(), 0.0), mask)
    else:
        log_ratio, free = _clamped(logprobs - batch.old_logprobs, mask)
    if kind == "gspo":
        log_ratio = rows.spread(rows.sum(log_ratio)) * share
    ratio = log_ratio.exp()

    # A term has two slopes: `by_ratio` in log r, and `slope` in the log-prob itself.
    pull = -advantages
    for factor in (batch.weights, _correction(logprobs, batch, objective, mask, rows)):
        if factor is not None:
            pull = pull * factor
    zero = torch.zeros_like(logprobs)
    if kind == "cispo":
        clipped = ratio.clamp(objective.ratio_low, objective.ratio_high)
        binds = clipped != ratio
        term, slope, by_ratio = clipped * pull * logprobs, clipped * pull, zero
    else:
        floored = ratio.clamp(min=objective.ratio_low).clamp(max=objective.dual_clip)
        used = torch.where(advantages < 0, floored, ratio.clamp(max=objective.ratio_high))
        binds = ((used < ratio) | (used > ratio)) & (advantages != 0)
        term = used * pull
        slope, by_ratio = zero, term.masked_fill(binds, 0.0)

    kl = zero
    if batch.ref_logprobs is not None:
        kl, kl_slope = _kl(logprobs - batch.ref_logprobs, mask, objective)
        if objective.kl_importance:
            kl, kl_slope = kl * ratio, kl_slope * ratio
        if objective.kl_coef:
            term, slope = term + objective.kl_coef * kl, slope + objective.kl_coef * kl_slope
            if objective.kl_importance:
                by_ratio = by_ratio + objective.kl_coef * kl
    if kind == "gspo":  # Each token moves the ratio that its whole row shares.
        by_ratio = rows.spread(rows.sum(by_ratio.where(mask, 0.0))) * share
    slope = slope + by_ratio.where(free, 0.0)
    weight = share if objective.sequence_mean else kept
    if entropy is not None:
        term = term - objective.entropy_coef * entropy
        d_entropy.copy_((-objective.entropy_coef * weight).where(mask, 0.0))
    d_logprobs.copy_((slope * weight).where(mask, 0.0))

    filled = (counts > 0).sum().to(kept.dtype) if objective.sequence_mean else kept.new_zeros(())
    approx_kl = log_ratio.expm1() - log_ratio
    totals = [x.where(mask, 0.0).sum() for x in (term * weight, binds.to(kl.dtype), approx_kl, kl)]
    sums.copy_(torch.stack([totals[0], kept.sum(), filled, *totals[1:]]))


def _clamped(log_ratio: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Clamps a log-ratio (to 0 where masked), and also returns where its gradient passes."""
    log_ratio = log_ratio.where(mask, 0.0)
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO), ~(log_ratio.abs() > MAX_LOG_RATIO)


def _kl(difference: Tensor, mask: Tensor, objective: LossOptions) -> tuple[Tensor, Tensor]:
    d, free = _clamped(difference, mask)
    estimator = KL_ESTIMATORS[objective.kl_kind]
    if estimator == "k1":
        return d, free.to(d.dtype)
    if estimator == "k2":
        return d * d / 2, d * free
    growth = (-d).expm1()
    return growth + d, -growth * free


def _correction(
    logprobs: Tensor, batch: LossBatch, objective: LossOptions, mask: Tensor, rows: RowIndex
) -> Tensor | None:
    if batch.sampler_logprobs is None:
        return None
    old = logprobs if batch.old_logprobs is None else batch.old_logprobs
    gap, _ = _clamped(old - batch.sampler_logprobs, mask)
    if objective.sequence_correction:
        gap = rows.spread(rows.sum(gap).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO))
    ratio, low, high = gap.exp(), objective.correction_low, objective.correction_high
    if objective.mask_correction:
        return ratio.masked_fill((ratio < low) | (ratio > high), 0.0)
    return ratio.clamp(low, high)
