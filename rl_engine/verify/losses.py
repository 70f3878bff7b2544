"""`policy_loss`: its oracle, inputs and cases."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.logprobs import MASK_DTYPES
from rl_engine.verify.table import DTYPES, Table

CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def oracle(
    logprobs: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    *,
    mask: Tensor | None = None,
    offsets: Tensor | None = None,
    objective: str = "clip",
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    ref_logprobs: Tensor | None = None,
    kl_coef: float = 0.0,
    kl: str = "k3",
    kl_importance: bool = False,
    entropy: Tensor | None = None,
    entropy_coef: float = 0.0,
    weights: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    correction: str = "token_truncate",
    correction_bounds: tuple[float, float] = (0.0, 2.0),
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> dict[str, Tensor]:
    """Computes the loss one row at a time, over the unmasked tokens alone."""
    old_logprobs = logprobs if old_logprobs is None else old_logprobs
    total = logprobs.flatten()[:0].sum()
    sums = {name: logprobs.new_zeros(()) for name in ("clip_fraction", "approx_kl", "kl")}
    tokens = rows = 0
    for row, at in enumerate(_rows(logprobs.shape, mask, offsets)):
        if len(at) == 0:
            continue
        logp, old = logprobs.take(at), old_logprobs.detach().take(at)
        per_token = advantages.shape == logprobs.shape
        a = (advantages.take(at) if per_token else advantages[row]).detach()
        log_ratio = (logp - old).clamp(-20, 20)
        if objective == "gspo":
            log_ratio = log_ratio.mean().expand(len(at))
        r = log_ratio.exp()
        c = r.detach().clamp(1 - clip_low, 1 + clip_high)
        if objective == "cispo":
            term, binds = -c * a * logp, c != r
        else:
            binds = c * a < r * a
            term = -torch.where(binds, c, r) * a
            if dual_clip is not None:
                dual = (a < 0) & (term > -dual_clip * a)
                term, binds = torch.where(dual, -dual_clip * a, term), binds | dual
        if weights is not None:
            term = term * weights.detach().take(at)
        if sampler_logprobs is not None:
            gap = old - sampler_logprobs.detach().take(at)
            term = term * _correction(gap, correction, *correction_bounds)
        if ref_logprobs is not None:
            d = (logp - ref_logprobs.detach().take(at)).clamp(-20, 20)
            divergence = {"k1": d, "k2": d * d / 2, "k3": (-d).exp() + d - 1}[kl]
            if kl_importance:
                divergence = divergence * log_ratio.exp()
            term = term + kl_coef * divergence
            sums["kl"] += divergence.detach().sum()
        if entropy is not None:
            term = term - entropy_coef * entropy.take(at)
        sums["clip_fraction"] += binds.sum()
        sums["approx_kl"] += (log_ratio.exp() - 1 - log_ratio).detach().sum()
        total = total + (term.mean() if reduction == "sequence_mean" else term.sum())
        tokens, rows = tokens + len(at), rows + 1
    if normalizer is None:
        normalizer = rows if reduction == "sequence_mean" else tokens
    stats = {f"stats.{name}": value / max(tokens, 1) for name, value in sums.items()}
    return {"loss": total / float(normalizer) if tokens else total, **stats}


def _rows(shape: torch.Size, mask: Tensor | None, offsets: Tensor | None) -> list[Tensor]:
    """For each row, the flat positions of its unmasked tokens."""
    positions = torch.arange(shape.numel()).view(shape)
    if offsets is None:
        rows = list(torch.atleast_2d(positions))
    else:
        rows = [positions[start:end] for start, end in itertools.pairwise(offsets.tolist())]
    return rows if mask is None else [row[mask.take(row) != 0] for row in rows]


def _correction(gap: Tensor, correction: str, low: float, high: float) -> Tensor:
    gap = gap.clamp(-20, 20)
    ratio = (gap.sum().clamp(-20, 20) if correction.startswith("sequence") else gap).exp()
    if correction.endswith("truncate"):
        return ratio.clamp(low, high)
    return ratio * ((low <= ratio) & (ratio <= high))


def build_around(
    make: Maker,
    logprobs: Tensor,
    keep: Tensor | None,
    *,
    input_dtype: torch.dtype | None = None,
    lengths: Sequence[int] | None = None,
    on_policy: bool = False,
    row_advantages: bool = False,
    reference: bool = False,
    weighted: bool = False,
    sampler: bool = False,
    stretch: float = 1.0,
    tensor_normalizer: float | None = None,
    **options: Any,
) -> Inputs:
    """Builds the loss's other arguments near `logprobs`. `stretch` scales every log-ratio."""
    shape = logprobs.shape
    rows = shape[0] if lengths is None else len(lengths)
    # Each side of every clip, but never so near to one that rounding decides it.
    levels = torch.tensor([-0.1, 0.45, -0.6, 0.08, 1.5, -0.02, -1.2])
    log_ratios = levels[make.integers(shape, len(levels))] + make.uniform(shape, -0.02, 0.02)
    if options.get("objective") == "gspo":
        level = levels[torch.arange(rows) % len(levels)]
        level = level.repeat_interleave(torch.tensor(lengths)) if lengths else level[:, None]
        log_ratios = level + 0.1 * log_ratios
    old = logprobs if on_policy else logprobs - stretch * log_ratios

    def floats(values: Tensor) -> Tensor:
        return make.floats(values, keep if values.shape == shape else None, input_dtype)

    inputs: Inputs = {
        "old_logprobs": None if on_policy else floats(old),
        "advantages": floats(make.normal([rows] if row_advantages else shape)),
    }
    if lengths is not None:
        inputs["offsets"] = torch.tensor([0, *itertools.accumulate(lengths)])
    if reference:
        inputs["ref_logprobs"] = floats(logprobs + make.normal(shape, 0.5 * stretch))
    if weighted:
        inputs["weights"] = floats(make.uniform(shape, 0.0, 2.0))
    if sampler:
        spread = 0.7 * stretch * (shape.numel() / max(rows, 1) + 1) ** -0.4
        inputs["sampler_logprobs"] = floats(old + make.normal(shape, spread))
    if tensor_normalizer is not None:
        inputs["normalizer"] = torch.tensor(tensor_normalizer, device=make.device)
    return inputs | options


def build(
    make: Maker,
    shape: Sequence[int] = (7, 19),
    *,
    kept: float | None = None,
    empty_row: bool = False,
    mask_dtype: torch.dtype = torch.bool,
    all_require_grad: bool = False,
    **options: Any,
) -> Inputs:
    """Builds `[B, T]` inputs, or packed ones if the options of `build_around` hold `lengths`."""
    if "lengths" in options:
        shape = (sum(options["lengths"]),)
    keep = None if kept is None else make.flags(shape, kept)
    if keep is not None and empty_row:
        keep[1] = False
    logprobs = make.floats(make.uniform(shape, -3.0, -0.1), keep).requires_grad_()
    inputs = build_around(make, logprobs.detach().cpu().float(), keep, **options)
    if all_require_grad:
        for value in inputs.values():
            if isinstance(value, Tensor) and value.is_floating_point():
                value.requires_grad_()
    if "entropy_coef" in options:
        inputs["entropy"] = make.floats(make.uniform(shape, 0.0, 3.0), keep).requires_grad_()
    return {"logprobs": logprobs, "mask": make.mask(keep, mask_dtype), **inputs}


LENGTHS = (5, 0, 17, 1, 9, 0, 8, 3, 0)
KL: Inputs = {"reference": True, "kl_coef": 0.3}
EVERY_OPTION: Inputs = KL | {
    "clip_low": 0.25,
    "clip_high": 0.3,
    "kl_importance": True,
    "entropy_coef": 0.07,
    "weighted": True,
    "sampler": True,
    "correction": "sequence_truncate",
    "correction_bounds": (0.6, 1.5),
    "reduction": "sequence_mean",
}

# Each option alone, then together. `linear_policy_loss` goes through the same list.
OPTIONS: dict[str, Inputs] = {
    "defaults": {},
    "lopsided_clip": {"clip_low": 0.05, "clip_high": 0.8},
    "dual_clip": {"dual_clip": 3.0},
    "gspo_dual_clip": {"objective": "gspo", "dual_clip": 3.0},
    "row_advantages": {"row_advantages": True},
    "kl_reported_only": {"reference": True},
    "entropy_bonus": {"entropy_coef": 0.07},
    "weights": {"weighted": True, **KL},
    "sampler": {"sampler": True, **KL},
    "on_policy_sampler": {"on_policy": True, "sampler": True},
    "sequence_mean": {"reduction": "sequence_mean"},
    "normalizer": {"normalizer": 37.5, **KL},
    "tensor_normalizer": {"tensor_normalizer": 11.0, "reduction": "sequence_mean"},
    "packed": {"lengths": LENGTHS, "row_advantages": True},
}
for objective in ("clip", "gspo", "cispo"):
    chosen = {"objective": objective}
    OPTIONS[objective] = chosen | {"clip_low": 0.25, "clip_high": 0.3}
    OPTIONS[f"{objective}_on_policy"] = chosen | KL | {"on_policy": True, "kl_importance": True}
    OPTIONS[f"{objective}_every_option"] = chosen | EVERY_OPTION
    OPTIONS[f"{objective}_packed"] = chosen | EVERY_OPTION | {"lengths": LENGTHS}
for estimator in ("k1", "k2", "k3"):
    OPTIONS[estimator] = KL | {"kl": estimator}
    OPTIONS[f"{estimator}_importance"] = KL | {"kl": estimator, "kl_importance": True}
for kind in CORRECTIONS:
    OPTIONS[kind] = {"sampler": True, "correction": kind, "correction_bounds": (0.7, 1.4)}

POLICY_LOSS = Table("policy_loss", build, Against(oracle))
add = POLICY_LOSS.add

for name, options in OPTIONS.items():
    add(name, kept=0.8, tag="quick" if name.endswith("every_option") else None, **options)
    add(f"{name}_unmasked", DTYPES[:1], **options)
add("fp32_beside_16_bits", DTYPES[1:3], input_dtype=torch.float32, kept=0.8, **EVERY_OPTION)
add("only_logprobs_and_entropy_train", all_require_grad=True, **EVERY_OPTION)
add("packed_without_rows", shape=(45,), kept=0.8, sampler=True, **KL)
add("square", shape=(5, 5), row_advantages=True)
for steps in (1, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 1023, 1025, 2049):
    add(f"steps_{steps}", DTYPES[:2], shape=(3, steps), kept=0.9, **EVERY_OPTION)
add("many_tokens", tag="heavy", shape=(67, 1031), kept=0.9, row_advantages=True, **KL)
add("one_long_row", DTYPES[:1], tag="heavy", shape=(1, 200_003), kept=0.9, **KL)
add("long_gspo_rows", shape=(7, 301), objective="gspo", dual_clip=5.0)

for objective in ("clip", "gspo", "cispo"):
    add(f"{objective}_past_the_clamp", DTYPES[:1], objective=objective, stretch=30.0)
for estimator in ("k1", "k2", "k3"):
    add(f"{estimator}_past_the_clamp", DTYPES[:1], on_policy=True, stretch=40.0, kl=estimator, **KL)
for kind in CORRECTIONS:
    far: Inputs = {"on_policy": True, "sampler": True, "stretch": 100.0, "correction": kind}
    add(f"{kind}_past_the_clamp", DTYPES[:1], correction_bounds=(0.0, 1e12), **far)

add("empty_row", kept=0.8, empty_row=True, objective="gspo", **EVERY_OPTION)
add("nothing_unmasked", kept=0.0, objective="gspo", **EVERY_OPTION)
add("nothing_unmasked_normalizer_0", kept=0.0, normalizer=0)
add("nothing_unmasked_tensor_normalizer_0", kept=0.0, tensor_normalizer=0.0)
add("no_rows", shape=(0, 5), **EVERY_OPTION)
add("no_steps", shape=(3, 0), **EVERY_OPTION)
add("only_empty_rows", lengths=(0, 0), row_advantages=True, **EVERY_OPTION)
for mask_dtype in MASK_DTYPES:
    add(f"mask_{str(mask_dtype)[6:]}", DTYPES[:1], kept=0.5, mask_dtype=mask_dtype)
for layout in (*LAYOUTS, "expanded", "mixed"):
    add(layout, layout=layout, kept=0.8, **EVERY_OPTION)
for layout in ("column_strided", "misaligned"):
    add(f"{layout}_packed", DTYPES[:1], layout=layout, kept=0.8, **OPTIONS["packed"])
