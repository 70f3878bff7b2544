"""The actor-critic loss in plain PyTorch."""

import math

import torch
from torch import Tensor

from rl_engine.ops.actions import reference as actions
from rl_engine.ops.actions.layout import ActionLayout
from rl_engine.ops.actor_critic.terms import Coefficients, Targets


def loss(
    outputs: Tensor,
    log_std: Tensor | None,
    values: Tensor | None,
    allowed: Tensor | None,
    layout: ActionLayout,
    targets: Targets,
    c: Coefficients,
) -> tuple[Tensor, Tensor]:
    """The loss, and the detached stats."""
    mask = targets.mask
    if mask is not None and allowed is not None:
        allowed = allowed | ~mask[:, None]
    outputs, draws = _shown(outputs, mask), _shown(targets.draws, mask)
    logprobs, entropy = actions.logprob_entropy(outputs, draws, layout, log_std, allowed)
    return loss_from_logprobs(logprobs, entropy, values, targets, c)


def loss_from_logprobs(
    logprobs: Tensor, entropy: Tensor, values: Tensor | None, targets: Targets, c: Coefficients
) -> tuple[Tensor, Tensor]:
    """The loss and the detached stats, given the `[N]` log-probs and entropies of the draws."""
    mask = targets.mask
    advantages = _shown(targets.advantages, mask)
    if c.normalize_advantages:
        advantages = standardized(advantages, mask)

    terms = -advantages * logprobs
    kl = clipped = value = logprobs.new_zeros(())
    if targets.old_logprobs is not None:
        raw = logprobs - _shown(targets.old_logprobs, mask)
        # A plain clamp would give a NaN the gradient 0, and the optimiser would not notice it.
        log_ratio = raw.detach().clamp(-20.0, 20.0).where(raw.abs() > 20, raw)
        terms, binds = _surrogate(log_ratio.exp(), advantages, c)
        kl, clipped = mean(log_ratio.expm1() - log_ratio, mask), mean(binds.to(terms.dtype), mask)
    if values is not None and targets.returns is not None:
        value = value_loss(values, targets.returns, targets.old_values, c.value_clip, mask)
    policy, entropy = mean(terms, mask), mean(entropy, mask)
    total = policy + c.value_coef * value + c.kl_coef * kl - c.entropy_coef * entropy
    return total, torch.stack([policy, value, entropy, kl, clipped]).detach()


def value_loss(
    values: Tensor, returns: Tensor, old_values: Tensor | None, clip: float, mask: Tensor | None
) -> Tensor:
    values, returns = _shown(values, mask), _shown(returns, mask)
    errors = (values - returns).square()
    if old_values is not None:
        old_values = _shown(old_values, mask)
        moved = values.detach() - old_values
        held = (old_values + moved.clamp(-clip, clip) - returns).square()
        errors = held.where((moved.abs() > clip) & (held > errors), errors)
    return mean(errors, mask)


def mean(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x.sum() / max(x.numel(), 1)
    return x.where(mask, 0.0).sum() / mask.sum().clamp(min=1)


def _surrogate(ratio: Tensor, advantages: Tensor, c: Coefficients) -> tuple[Tensor, Tensor]:
    """Each row's term, and whether a clip binds there."""
    free = -advantages * ratio
    held = -advantages * ratio.detach().clamp(1 - c.clip, 1 + c.clip)
    binds = held > free
    terms = held.where(binds, free)
    if c.dual_clip < math.inf:
        capped = (advantages < 0) & (terms > -advantages * c.dual_clip)
        terms, binds = (-advantages * c.dual_clip).where(capped, terms), binds | capped
    return terms, binds


def standardized(advantages: Tensor, mask: Tensor | None) -> Tensor:
    count = advantages.new_full((), advantages.shape[0]) if mask is None else mask.sum()
    # Summed in fp64 where there is one, so that equal advantages give exactly 0.
    wide = advantages if advantages.is_mps else advantages.double()
    centred = _shown(advantages - mean(wide, mask).to(advantages.dtype), mask)
    std = (centred.square().sum() / (count - 1).clamp(min=1)).sqrt()
    return (centred / (std + 1e-8)).where(count > 1, advantages)


def _shown(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    return x.where(mask if x.ndim == mask.ndim else mask[:, None], 0.0)
