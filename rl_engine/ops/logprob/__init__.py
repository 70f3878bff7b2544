"""Log-probs of chosen tokens and the entropy, straight from logits."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import (
    backward_is_transformed,
    differentiable_gradients,
    guard,
    transformed,
)
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.logprob import reference
from rl_engine.ops.logprob.rows import (
    LogitTransform,
    RowStats,
    TokenTargets,
    empty_stats,
    make_targets,
    make_transform,
)

BACKENDS = ("native", "triton", "torch")
MAX_DIMS = 7  # The kernels' RowLayout holds six leading dimensions.


class LogprobEntropy(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


def logprob_entropy(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
) -> LogprobEntropy:
    """Log-probs of `tokens` `[...]` and entropies under `logits` `[..., V]`; both differentiable.

    The distribution is the softmax of `softcap * tanh(scale * logits / softcap) / temperature`,
    or of `scale * logits / temperature` with no cap. A logit of `-inf` forbids its token. Rows
    that `mask` hides are never read, and get 0 and no gradient.
    """
    check.logits(logits)
    transform = make_transform(temperature, scale, softcap)
    targets = make_targets(tokens, mask, logits, logits.shape[-1])
    if transformed():
        select("logprob_entropy", ("torch",), logits.device, logits.dtype)
        return LogprobEntropy(*map(guard, reference.differentiable(logits, targets, transform)))
    backend = select("logprob_entropy", BACKENDS, logits.device, logits.dtype, too_deep(logits))
    if logits.requires_grad and torch.is_grad_enabled():
        results = _LogprobEntropy.apply(logits, *targets, transform, backend)
        name = "logprob_entropy under torch.compile"
        return LogprobEntropy(*[guard(x, logits, first_order=name) for x in results])
    stats = _forward(backend, logits, targets, transform)
    return LogprobEntropy(stats[0].view(tokens.shape), stats[1].view(tokens.shape))


def too_deep(logits: Tensor) -> tuple[tuple[str, str], ...]:
    if logits.ndim <= MAX_DIMS:
        return ()
    return tuple((name, f"takes logits of at most {MAX_DIMS} dimensions") for name in BACKENDS[:-1])


def kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _allocate_stats(logits: Tensor, targets: TokenTargets, *_: Any) -> RowStats:
    return empty_stats(targets.tokens, check.result_dtype(logits))


@opaque("logprob_entropy", _allocate_stats)
def _forward(
    backend: str, logits: Tensor, targets: TokenTargets, transform: LogitTransform
) -> tuple[Tensor, ...]:
    stats = _allocate_stats(logits, targets)
    kernels(backend).forward(logits, targets, transform, stats)
    return stats


def _allocate_gradient(logits: Tensor, *_: Any) -> tuple[Tensor]:
    return (logits.new_empty(logits.shape),)


@opaque("logprob_entropy_backward", _allocate_gradient)
def _backward(
    backend: str,
    logits: Tensor,
    targets: TokenTargets,
    transform: LogitTransform,
    stats: RowStats,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> tuple[Tensor]:
    (out,) = _allocate_gradient(logits)
    upstream = d_logprobs.contiguous().view(-1), d_entropy.contiguous().view(-1)
    kernels(backend).backward(logits, targets, transform, stats, *upstream, out)
    return (out,)


class _LogprobEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: Tensor,
        mask: Tensor | None,
        transform: LogitTransform,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        stats = _forward(backend, logits, TokenTargets(tokens, mask), transform)
        ctx.save_for_backward(logits, tokens, mask, *stats)
        ctx.transform, ctx.backend = transform, backend
        # Copies, so that the caller may change the results in place.
        return stats[0].view(logits.shape[:-1]).clone(), stats[1].view(logits.shape[:-1]).clone()

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, tokens, mask, *stats = ctx.saved_tensors
        targets, upstream = TokenTargets(tokens, mask), (d_logprobs, d_entropy)
        if backward_is_transformed(*upstream):
            define = partial(reference.differentiable, targets=targets, transform=ctx.transform)
            return *differentiable_gradients(define, [logits], upstream), None, None, None, None
        saved = logits, targets, ctx.transform, RowStats(*stats)
        return *_backward(ctx.backend, *saved, *upstream), None, None, None, None
