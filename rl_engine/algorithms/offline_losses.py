"""The losses of imitation and of offline RL, as pure functions of tensors."""

import math

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.ops import checks as check
from rl_engine.ops.actions import reference
from rl_engine.ops.actions.layout import check_policy
from rl_engine.ops.actor_critic.reference import mean


def cloning_loss(
    outputs: Tensor,
    draws: Tensor,
    layout: ops.ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    entropy_coef: float = 0.0,
) -> Tensor:
    """The mean over the unmasked rows of `-weights * log pi(draws) - entropy_coef * entropy`.

    The arguments are those of `ops.actor_critic_loss`, whose kernel computes it. The `[N]` weights
    carry no gradient.
    """
    check.floating("outputs", outputs)
    weights = outputs.new_ones(outputs.shape[:1]) if weights is None else weights
    check.floating("weights", weights, outputs.shape[:1], outputs.device)
    return ops.actor_critic_loss(
        outputs,
        draws,
        weights,
        layout,
        log_std=log_std,
        allowed=allowed,
        mask=mask,
        entropy_coef=entropy_coef,
    ).loss


def distillation_loss(
    outputs: Tensor,
    teacher_outputs: Tensor,
    layout: ops.ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The mean over the unmasked rows of KL(teacher || student), summed over an action's parts.

    The student's arguments are as in `ops.sample_actions`. `teacher_outputs` always end with the
    log stds, and carry no gradient. Both policies keep to `allowed`.
    """
    allowed = check_policy(outputs, layout, log_std, allowed)
    shape = len(outputs), layout.width(state_dependent_std=True)
    check.floating("teacher_outputs", teacher_outputs, shape, outputs.device)
    mask = check.flags("mask", mask, shape[:1], outputs.device)
    dtype = check.result_dtype(outputs, teacher_outputs, log_std)
    student, teacher = outputs.to(dtype), teacher_outputs.detach().to(dtype)
    if mask is not None:
        student, teacher = (x.where(mask[:, None], 0.0) for x in (student, teacher))
        allowed = None if allowed is None else allowed | ~mask[:, None]
    total = student.new_zeros(shape[0])
    sides = (reference._choices(x, layout, allowed) for x in (teacher, student))
    for wanted, own in zip(*sides, strict=True):
        gaps = (wanted - own).where(wanted > -math.inf, 0.0)
        total = total + (wanted.exp() * gaps).sum((1, 2))
    if layout.reals:
        centre, spread = reference._gaussian(teacher, layout, None)
        own_centre, own_spread = reference._gaussian(student, layout, log_std)
        z, ratio = (centre - own_centre) * (-own_spread).exp(), spread - own_spread
        total = total + (((2 * ratio).expm1() + z.square()) / 2 - ratio).sum(1)
    return mean(total, mask)


def expectile_loss(values: Tensor, targets: Tensor, *, expectile: float) -> Tensor:
    """The mean squared error, weighted by `expectile` where a target is above its value and by
    `1 - expectile` elsewhere (Kostrikov et al., 2022). The targets carry no gradient."""
    check.floating("values", values)
    check.floating("targets", targets, values.shape, values.device)
    expectile = check.number("expectile", expectile, 0.0, 1.0)
    errors = targets.detach() - values
    return (errors * errors * errors.detach().sign().mul_(expectile - 0.5).add_(0.5)).mean()


def advantage_weights(advantages: Tensor, *, beta: float, max_weight: float = 100.0) -> Tensor:
    """IQL's weights for `cloning_loss`: `min(exp(beta * advantages), max_weight)`, detached."""
    check.floating("advantages", advantages)
    beta = check.number("beta", beta, 0.0)
    max_weight = check.number("max_weight", max_weight, 0.0, above=True)
    return (advantages.detach() * beta).exp_().clamp_(max=max_weight)


def conservative_loss(
    values: Tensor,
    data_values: Tensor,
    *,
    logprobs: Tensor | None = None,
    allowed: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """CQL(H)'s penalty (Kumar et al., 2020): the mean of a soft maximum less the data's value.

    `values [..., N, M]` are of M actions in each state, and `data_values [..., N]` of the one that
    was taken. The maximum is `temperature * log(sum(exp(values / temperature)))` over those that
    `allowed [N, M]` marks. If the actions were drawn, `logprobs [N, M]` are their log densities,
    and the sum becomes the mean of each term over its density: an estimate of the integral.
    """
    check.floating("values", values)
    if values.ndim < 2 or not values.shape[-1]:
        raise ValueError(f"values must be [..., N, M]; got {list(values.shape)}")
    check.floating("data_values", data_values, values.shape[:-1], values.device)
    temperature = check.number("temperature", temperature, 0.0, above=True)
    terms = values / temperature
    if logprobs is not None:
        check.floating("logprobs", logprobs, values.shape[-2:], values.device)
        terms = terms - (logprobs.detach() + math.log(values.shape[-1]))
    if (allowed := check.flags("allowed", allowed, values.shape[-2:], values.device)) is not None:
        terms = terms.masked_fill(~allowed, -math.inf)
    return (temperature * terms.logsumexp(-1) - data_values).mean()


def td3_bc_loss(values: Tensor, actions: Tensor, data_actions: Tensor, *, alpha: float) -> Tensor:
    """The actor's loss of TD3+BC (Fujimoto and Gu, 2021).

        loss = -alpha * mean(values) / mean(|values|) + mean((actions - data_actions)^2)

    `values [N]` are a critic's for the policy's `actions [N, D]`. The divisor carries no gradient.
    """
    check.floating("actions", actions)
    check.floating("values", values, actions.shape[:1], actions.device)
    check.floating("data_actions", data_actions, actions.shape, actions.device)
    alpha = check.number("alpha", alpha, 0.0)
    weight = alpha / values.detach().abs().mean().clamp(min=1e-8)
    return torch.nn.functional.mse_loss(actions, data_actions.detach()) - weight * values.mean()
