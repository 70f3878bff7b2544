"""The clipped policy-gradient losses of PPO, GRPO and their relatives."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import guard, refuse_second_order, refuse_transforms
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.losses import reference
from rl_engine.ops.losses.terms import (
    SUMS,
    LossBatch,
    LossOptions,
    check_normalizer,
    loss_dtype,
    make_batch,
    make_objective,
)

BACKENDS = ("native", "triton", "torch")


class PolicyLoss(NamedTuple):
    loss: Tensor
    stats: dict[str, Tensor]


def policy_loss(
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
) -> PolicyLoss:
    """The policy loss of `logprobs`: `[B, T]`, or packed `[N]` with `offsets` marking B rows.

    With `r = exp(logprobs - old_logprobs)` (1 when those are None), `c` the clipped `r` and `A`
    the `advantages` (one a token, or `[B]`), a token's term is `-min(r A, c A)` for `"clip"`, the
    same with the row's geometric mean ratio for `"gspo"`, and `-stop_gradient(c) A logprobs` for
    `"cispo"`. It is multiplied by `weights` and by the `correction` for `sampler_logprobs`; then
    `kl_coef * KL - entropy_coef * entropy` is added. `normalizer` replaces the count that
    `reduction` divides by, so that micro-batches add up exactly.

    Only `logprobs` and `entropy` get gradients. `stats` holds `clip_fraction`, `approx_kl` and
    `kl`, each a mean over the unmasked tokens. docs/ops.md defines every option.
    """
    check.floating("logprobs", logprobs)
    if logprobs.ndim not in (1, 2):
        raise ValueError(f"logprobs must have shape [B, T] or [N]; got {list(logprobs.shape)}")
    settings = make_objective(
        objective,
        clip_low,
        clip_high,
        dual_clip,
        kl_coef,
        kl,
        kl_importance,
        entropy_coef,
        correction,
        correction_bounds,
        reduction,
    )
    if entropy is not None:
        check.floating("entropy", entropy, logprobs.shape, logprobs.device)
    elif entropy_coef:
        raise ValueError(f"entropy_coef needs entropy; got entropy_coef={entropy_coef} without")
    refuse_transforms("policy_loss", logprobs, entropy)
    constants = old_logprobs, advantages, ref_logprobs, weights, sampler_logprobs
    dtype = loss_dtype(logprobs, entropy, *constants)
    batch = make_batch(logprobs, dtype, settings, *constants, mask, offsets)
    check_normalizer(normalizer, logprobs, batch)
    backend = select("policy_loss", BACKENDS, logprobs.device, dtype)
    loss, stats = run(backend, logprobs.to(dtype), entropy, batch, settings, normalizer)
    return PolicyLoss(guard(loss, logprobs, entropy, first_order="policy_loss"), stats)


def run(
    backend: str,
    logprobs: Tensor,
    entropy: Tensor | None,
    batch: LossBatch,
    objective: LossOptions,
    normalizer: float | Tensor | None,
) -> PolicyLoss:
    """`policy_loss` on checked inputs."""
    entropy = entropy.to(logprobs.dtype) if entropy is not None and objective.entropy_coef else None
    total, sums = _Terms.apply(logprobs, entropy, backend, objective, *batch)
    return finish(total, sums, objective, normalizer)


def finish(
    total: Tensor, sums: Tensor, objective: LossOptions, normalizer: float | Tensor | None
) -> PolicyLoss:
    """Divides the summed loss and stats by their counts."""
    counts = sums[1:3].clamp(min=1)
    if normalizer is None:
        loss = total / counts[int(objective.sequence_mean)]
    elif isinstance(normalizer, Tensor):
        normalizer = normalizer.detach().reshape(()).to(total.dtype)
        loss = total / normalizer.masked_fill(normalizer == 0, 1.0)
    else:
        loss = total / (normalizer or 1.0)
    return PolicyLoss(loss, dict(zip(SUMS[3:], (sums[3:] / counts[0]).unbind(), strict=True)))


def kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _allocate(logprobs: Tensor, entropy: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    count = logprobs.numel()
    d_entropy = logprobs.new_empty(0 if entropy is None else count)
    return logprobs.new_empty(len(SUMS)), logprobs.new_empty(count), d_entropy


@opaque("policy_terms", _allocate)
def policy_terms(
    backend: str, logprobs: Tensor, entropy: Tensor | None, batch: LossBatch, objective: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums, and the flat derivatives of the summed loss by `logprobs` and by `entropy`."""
    out = _allocate(logprobs, entropy)
    entropy = None if entropy is None else entropy.contiguous().view(-1)
    kernels(backend).terms(logprobs.contiguous().view(-1), entropy, batch, objective, *out)
    return out


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logprobs: Tensor,
        entropy: Tensor | None,
        backend: str,
        objective: LossOptions,
        *batch: Any,
    ) -> tuple[Tensor, Tensor]:
        sums, *derivatives = policy_terms(backend, logprobs, entropy, LossBatch(*batch), objective)
        ctx.save_for_backward(*derivatives)
        ctx.shape, ctx.has_entropy = logprobs.shape, entropy is not None
        ctx.mark_non_differentiable(sums)
        return sums[0].clone(), sums

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("policy_loss", upstream)
        d_logprobs, d_entropy = ctx.saved_tensors
        d_entropy = d_entropy.view(ctx.shape) * upstream if ctx.has_entropy else None
        return (
            d_logprobs.view(ctx.shape) * upstream,
            d_entropy,
            *[None] * (2 + len(LossBatch._fields)),
        )
