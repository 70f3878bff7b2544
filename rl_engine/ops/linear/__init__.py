"""Log-probs and losses straight from hidden states, without ever holding all the logits."""

import operator
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops import losses
from rl_engine.ops.derivatives import guard, refuse_transforms
from rl_engine.ops.linear.autograd import Fused, Recomputed, wanted_gradients
from rl_engine.ops.linear.head import Head
from rl_engine.ops.linear.vocabulary import Sharded, own_targets
from rl_engine.ops.logprob import BACKENDS, LogprobEntropy
from rl_engine.ops.logprob.rows import make_targets, make_transform
from rl_engine.ops.losses import PolicyLoss
from rl_engine.ops.losses.terms import (
    check_normalizer,
    make_batch,
    make_objective,
    whole_row_option,
)


def linear_logprob_entropy(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    group: Any = None,
) -> LogprobEntropy:
    """`logprob_entropy` of `hidden @ weight.T + bias`, for `hidden` `[..., H]`, `weight` `[V, H]`.

    The logits are formed in fp32, a chunk of tokens at a time, and again in the backward pass.

    With a process `group`, `weight` and `bias` are this rank's rows of the vocabulary, which the
    ranks hold in their order. The other arguments, the results and the gradients that come back to
    those are the same on all ranks, and each gets the whole gradient of `hidden`.
    """
    head = _make_head(hidden, weight, bias)
    refuse_transforms("linear_logprob_entropy", *head)
    transform = make_transform(temperature, scale, softcap)
    if group is None:
        targets = make_targets(tokens, mask, hidden, weight.shape[0])
    else:
        targets = own_targets(tokens, mask, hidden, weight.shape[0], group)
    backend = select("linear_logprob_entropy", BACKENDS, hidden.device, _kind(head))
    inputs = *head, *targets, transform, wanted_gradients(head), backend
    results = Recomputed.apply(*inputs) if group is None else Sharded.apply(*inputs, group)
    logprobs, entropy = [
        guard(x, hidden, weight, bias, first_order="linear_logprob_entropy") for x in results
    ]
    return LogprobEntropy(logprobs.view(tokens.shape), entropy.view(tokens.shape))


def linear_policy_loss(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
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
    entropy_coef: float = 0.0,
    weights: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    correction: str = "token_truncate",
    correction_bounds: tuple[float, float] = (0.0, 2.0),
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> PolicyLoss:
    """`linear_logprob_entropy` and `policy_loss` in one, for `hidden` `[B, T, H]` or `[N, H]`.

    Each chunk's gradient is formed while its logits are at hand: three matrix products where the
    two ops take four, and two for a frozen head. `"gspo"` and the sequence corrections need a
    whole row first, and take the fourth. `stats` also holds the `logprobs` and the `entropy` of
    each token.
    """
    head = _make_head(hidden, weight, bias)
    refuse_transforms("linear_policy_loss", *head)
    if hidden.ndim not in (2, 3):
        raise ValueError(f"hidden must have shape [B, T, H] or [N, H]; got {list(hidden.shape)}")
    transform = make_transform(temperature, scale, softcap)
    targets = make_targets(tokens, mask, hidden, weight.shape[0])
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
    dtype = check.result_dtype(*head)
    mask = None if targets.mask is None else targets.mask.view(tokens.shape)
    constants = old_logprobs, advantages, ref_logprobs, weights, sampler_logprobs
    batch = make_batch(tokens, dtype, settings, *constants, mask, offsets)
    check_normalizer(normalizer, tokens, batch)
    backend = select("linear_policy_loss", BACKENDS, hidden.device, _kind(head))

    wanted = wanted_gradients(head)
    if any(wanted) and whole_row_option(settings, sampler_logprobs) is None:
        total, sums, logprobs, entropy = Fused.apply(
            *head, targets.tokens, transform, wanted, backend, settings, *batch
        )
        loss, stats = losses.finish(total, sums, settings, normalizer)
    else:
        logprobs, entropy = Recomputed.apply(*head, *targets, transform, wanted, backend)
        loss, stats = losses.run(backend, logprobs, entropy, batch, settings, normalizer)
    stats["logprobs"] = logprobs.detach().view(tokens.shape)
    stats["entropy"] = entropy.detach().view(tokens.shape)
    return PolicyLoss(guard(loss, hidden, weight, bias, first_order="linear_policy_loss"), stats)


def _kind(head: Head) -> torch.dtype:
    """The dtype that decides which kernels run."""
    return torch.float64 if check.result_dtype(*head) == torch.float64 else head.hidden.dtype


def _make_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    check.floating("hidden", hidden)
    check.floating("weight", weight, device=hidden.device)
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"weight must have shape [V, H], not empty; got {list(weight.shape)}")
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden must have shape [..., {weight.shape[1]}] to match weight "
            f"{list(weight.shape)}; got {list(hidden.shape)}"
        )
    if bias is not None:
        check.floating("bias", bias, torch.Size(weight.shape[:1]), hidden.device)
    # A trace fixes the vocabulary's size in any case. torch 2.11 fails if that happens part-way.
    operator.index(weight.shape[0])
    if hidden.is_cuda and hidden.dtype == torch.float32 and torch.is_autocast_enabled("cuda"):
        hidden = hidden.to(torch.get_autocast_dtype("cuda"))  # as the model's own head would
    return Head(hidden.reshape(-1, weight.shape[1]), weight, bias)
