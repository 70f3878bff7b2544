"""The arguments and results of every back end's policy-loss kernel, and their checks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.upload import upload

# The kernels know each choice by its position here.
OBJECTIVES = ("clip", "gspo", "cispo")
KL_ESTIMATORS = ("k1", "k2", "k3")
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")

MAX_LOG_RATIO = 20.0

# The kernels' `sums`: the loss before its division, two counts, and the totals of three stats.
SUMS = ("loss", "tokens", "rows", "clip_fraction", "approx_kl", "kl")


class RowIndex:
    """Sums a flat batch's tokens by row, and spreads each row's value over its tokens.

    The rows of `like` `[N]` are those that `offsets` mark, or else equal ones of `length`.
    """

    def __init__(self, offsets: Tensor | None, length: int, like: Tensor) -> None:
        self.length, self.tokens = length, like.numel()
        self.lengths = None if offsets is None else upload(offsets.diff(), like.device)

    def sum(self, x: Tensor) -> Tensor:
        if self.lengths is None:
            return x.view(-1, self.length).sum(1)
        # Unlike a scatter, this adds in the same order on every run.
        return torch.segment_reduce(x, "sum", lengths=self.lengths, unsafe=True, initial=0.0)

    def spread(self, x: Tensor) -> Tensor:
        if self.lengths is None:
            return x[:, None].expand(-1, self.length).reshape(-1)
        return x.repeat_interleave(self.lengths, output_size=self.tokens)


class LossBatch(NamedTuple):
    """The constants of a loss. Tensors are flat and contiguous, one value a token."""

    old_logprobs: Tensor | None
    advantages: Tensor  # one a row with `row_advantages`
    ref_logprobs: Tensor | None
    weights: Tensor | None
    sampler_logprobs: Tensor | None
    mask: Tensor | None
    offsets: Tensor | None  # the rows, on the host; or else
    row_length: int  # equal rows of this length; or 0 for no rows
    row_advantages: bool


class LossOptions(NamedTuple):
    kind: int
    ratio_low: float
    ratio_high: float
    dual_clip: float  # inf for none
    kl_kind: int
    kl_coef: float
    kl_importance: bool
    entropy_coef: float
    sequence_correction: bool
    mask_correction: bool
    correction_low: float
    correction_high: float
    sequence_mean: bool


def make_objective(
    objective: str,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
    kl_coef: float,
    kl: str,
    kl_importance: bool,
    entropy_coef: float,
    correction: str,
    correction_bounds: tuple[float, float],
    reduction: str,
) -> LossOptions:
    check.one_of("objective", objective, OBJECTIVES)
    check.one_of("kl", kl, KL_ESTIMATORS)
    check.one_of("correction", correction, CORRECTIONS)
    check.one_of("reduction", reduction, ("token_mean", "sequence_mean"))
    if not isinstance(correction_bounds, (tuple, list)) or len(correction_bounds) != 2:
        raise ValueError(f"correction_bounds must be (low, high); got {correction_bounds!r}")
    low = check.number("correction_bounds[0]", correction_bounds[0], 0.0)
    return LossOptions(
        kind=OBJECTIVES.index(objective),
        ratio_low=1 - check.number("clip_low", clip_low, 0.0, finite=False),
        ratio_high=1 + check.number("clip_high", clip_high, 0.0, finite=False),
        dual_clip=math.inf
        if dual_clip is None
        else check.number("dual_clip", dual_clip, 1.0, above=True, finite=False),
        kl_kind=KL_ESTIMATORS.index(kl),
        kl_coef=check.number("kl_coef", kl_coef, 0.0),
        kl_importance=bool(kl_importance),
        entropy_coef=check.number("entropy_coef", entropy_coef),
        sequence_correction=correction.startswith("sequence"),
        mask_correction=correction.endswith("mask"),
        correction_low=low,
        correction_high=check.number(
            "correction_bounds[1]", correction_bounds[1], low, finite=False
        ),
        sequence_mean=reduction == "sequence_mean",
    )


def whole_row_option(objective: LossOptions, sampler_logprobs: Tensor | None) -> str | None:
    """The option, if any, that makes a token's gradient depend on its row's other log-probs."""
    if OBJECTIVES[objective.kind] == "gspo":
        return "objective 'gspo'"
    if objective.sequence_correction and sampler_logprobs is not None:
        return "a sequence correction"
    return None


def make_batch(
    like: Tensor,
    dtype: torch.dtype,
    objective: LossOptions,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    ref_logprobs: Tensor | None,
    weights: Tensor | None,
    sampler_logprobs: Tensor | None,
    mask: Tensor | None,
    offsets: Tensor | None,
) -> LossBatch:
    """Checks the inputs against `like`, which is `[B, T]` or `[N]`, and flattens them."""
    shape, device = like.shape, like.device

    def flat(name: str, x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        check.floating(name, x, shape, device)
        return x.detach().to(dtype).contiguous().view(-1)

    if objective.kl_coef and ref_logprobs is None:
        raise ValueError(f"kl_coef needs ref_logprobs; got kl_coef={objective.kl_coef} without")
    rows = shape[0] if like.ndim == 2 else None
    if offsets is not None:
        if like.ndim == 2:
            raise ValueError(f"offsets need packed inputs of shape [N]; got {list(shape)}")
        offsets = check.offsets(offsets, shape[0])
        rows = offsets.shape[0] - 1
    if rows is None:
        option = whole_row_option(objective, sampler_logprobs)
        if option or objective.sequence_mean:
            option = option or "reduction 'sequence_mean'"
            raise ValueError(f"{option} needs rows: give [B, T] inputs, or offsets with [N]")

    def by_row(name: str, x: Tensor) -> bool:
        check.floating(name, x, device=device)
        if x.shape != shape and (rows is None or x.shape not in ((rows,), (rows, 1))):
            other = " (or give offsets for one a row)" if rows is None else f" or [{rows}]"
            raise ValueError(f"{name} must have shape {list(shape)}{other}; got {list(x.shape)}")
        return x.shape != shape

    row_length = shape[1] if like.ndim == 2 else 0
    if weights is not None and by_row("weights", weights):
        weights = RowIndex(offsets, row_length, like).spread(weights.flatten()).view(shape)
    row_advantages = by_row("advantages", advantages)
    mask = check.flags("mask", mask, shape, device)
    return LossBatch(
        flat("old_logprobs", old_logprobs),
        advantages.detach().to(dtype).contiguous().view(-1),
        flat("ref_logprobs", ref_logprobs),
        flat("weights", weights),
        flat("sampler_logprobs", sampler_logprobs),
        None if mask is None else mask.contiguous().view(-1),
        offsets,
        row_length,
        row_advantages,
    )


def loss_dtype(*tensors: object) -> torch.dtype:
    """The result's dtype, from inputs that have not been checked yet."""
    return check.result_dtype(*[x for x in tensors if isinstance(x, Tensor)])


def check_normalizer(normalizer: float | Tensor | None, like: Tensor, batch: LossBatch) -> None:
    if normalizer is None:
        return
    if isinstance(normalizer, Tensor):
        if normalizer.numel() != 1:
            raise ValueError(f"normalizer must be one number; got shape {list(normalizer.shape)}")
        if not check.readable(normalizer):
            return
        normalizer = normalizer.item()
    # 0 is allowed, as the count of an empty batch.
    if check.number("normalizer", normalizer, 0.0) > 0 or like.numel() == 0:
        return
    if batch.mask is None or (check.readable(batch.mask) and batch.mask.any()):
        raise ValueError("normalizer must be positive when any token is unmasked; got 0")
