"""The ops as a careful user writes them in plain PyTorch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def logprob_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.float().log_softmax(-1)
    return log_p.gather(-1, tokens[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    ref_logprobs: Tensor | None = None,
    kl_coef: float = 0.0,
) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()
    terms = -torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    if ref_logprobs is not None:
        gap = ref_logprobs - logprobs
        terms = terms + kl_coef * (gap.exp() - gap - 1)
    return (terms * mask).sum() / mask.sum()


def linear_policy_loss(hidden: Tensor, weight: Tensor, tokens: Tensor, *loss: Tensor) -> Tensor:
    log_p = (hidden @ weight.T).float().log_softmax(-1)
    return policy_loss(log_p.gather(-1, tokens[..., None])[..., 0], *loss)


def with_gradients(loss: Callable[[], Tensor], *leaves: Tensor) -> Callable[[], Sequence[Tensor]]:
    def run() -> Sequence[Tensor]:
        value = loss()
        return value.detach(), *torch.autograd.grad(value, leaves)

    return run
