"""The whole loss of PPO, A2C, REINFORCE and IMPALA, from the networks' outputs."""

import math
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.actions.layout import ActionLayout, check_draws, check_policy
from rl_engine.ops.actor_critic import native, reference
from rl_engine.ops.actor_critic.terms import STATS, Targets, make_coefficients
from rl_engine.ops.derivatives import guard, transformed
from rl_engine.ops.dispatch import select_small, traced
from rl_engine.ops.losses import PolicyLoss


def actor_critic_loss(
    outputs: Tensor,
    draws: Tensor,
    advantages: Tensor,
    layout: ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    values: Tensor | None = None,
    returns: Tensor | None = None,
    old_values: Tensor | None = None,
    mask: Tensor | None = None,
    normalize_advantages: bool = False,
    clip: float | None = 0.2,
    dual_clip: float | None = None,
    kl_coef: float = 0.0,
    value_clip: float | None = None,
    value_coef: float = 0.5,
    entropy_coef: float = 0.0,
) -> PolicyLoss:
    """`policy + value_coef * value + kl_coef * kl - entropy_coef * entropy`, each a mean over rows.

    `outputs`, `layout`, `log_std`, `allowed` and `draws` are as in `sample_actions`; the other
    tensors are `[N]`. With `r = exp(logprobs - old_logprobs)`, the policy's term is
    `-min(r A, clip(r) A)`, at most `-dual_clip * A` where `A < 0`, and `kl` is `r - 1 - log r`.
    With no `old_logprobs` it is `-A * logprobs`. The value's term is that of `value_loss`.
    `normalize_advantages` standardises them over the unmasked rows, if there are two or more.

    `outputs`, `log_std` and `values` get gradients. `stats` holds `policy_loss`, `value_loss`,
    `entropy`, `approx_kl` and `clip_fraction`.
    """
    allowed = check_policy(outputs, layout, log_std, allowed)
    rows, device = outputs.shape[:1], outputs.device
    c = make_coefficients(
        normalize_advantages, clip, dual_clip, kl_coef, value_clip, value_coef, entropy_coef
    )
    if old_logprobs is None and (dual_clip is not None or kl_coef):
        raise ValueError("dual_clip and kl_coef need old_logprobs; got none")
    if (values is None) != (returns is None):
        raise ValueError("values and returns go together; got one without the other")
    if value_clip is not None and (values is None or old_values is None):
        raise ValueError("value_clip needs values and old_values; got it without")
    check.tensor("draws", draws, (*rows, layout.discrete + layout.reals), device)
    check.floating("advantages", advantages, rows, device)
    optional = {"old_logprobs": old_logprobs, "returns": returns, "old_values": old_values}
    for name, x in (*optional.items(), ("values", values)):
        if x is not None:
            check.floating(name, x, rows, device)
    mask = check.flags("mask", mask, rows, device)

    dtype = check.result_dtype(outputs, log_std, values)
    backend = select_small("actor_critic_loss", outputs, dtype)
    constants = draws, advantages, old_logprobs, returns, None if value_clip is None else old_values
    flat: list[Any] = [_constant(x, dtype) for x in constants]
    targets = Targets(*flat, mask if mask is None else mask.contiguous())  # type: ignore[call-arg]
    given = outputs, log_std, values
    log_std = None if log_std is None else log_std.to(dtype).contiguous()
    values = values if values is None or values.dtype == dtype else values.to(dtype)
    outputs = outputs if outputs.dtype == dtype else outputs.to(dtype)
    compute = native.loss if backend == "native" else reference.loss
    loss, stats = compute(outputs, log_std, values, allowed, layout, targets, c)
    # A bad choice makes the loss NaN, so good ones need not pay for the search.
    if loss.is_cpu and not traced() and math.isnan(loss.item()):
        check_draws(targets.draws, layout, mask)
    return PolicyLoss(guard(loss, *given), dict(zip(STATS, stats.unbind(), strict=True)))


def value_loss(
    values: Tensor,
    returns: Tensor,
    *,
    old_values: Tensor | None = None,
    clip: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The mean squared error of `values`, of any shape. This has the PyTorch path only.

    With `clip`, an element's error is the larger of its own and that of a value held within
    `clip` of `old_values`, so that moving further than that gains nothing.
    """
    check.floating("values", values)
    check.floating("returns", returns, values.shape, values.device)
    mask = check.flags("mask", mask, values.shape, values.device)
    dtype = check.result_dtype(values, returns)
    if clip is None:
        old_values, clip = None, math.inf
    elif old_values is None:
        raise ValueError(f"clip needs old_values; got clip={clip} without")
    else:
        check.floating("old_values", old_values, values.shape, values.device)
        old_values, clip = old_values.detach().to(dtype), check.number("clip", clip, 0.0)
    select("value_loss", ("torch",), values.device, dtype)
    returns = returns.detach().to(dtype)
    return guard(reference.value_loss(values.to(dtype), returns, old_values, clip, mask), values)


def _constant(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if x is None:
        return None
    if x.requires_grad or transformed():
        x = x.detach()
    return x if x.dtype == dtype and x.is_contiguous() else x.to(dtype).contiguous()
