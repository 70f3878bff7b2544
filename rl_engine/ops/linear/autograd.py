"""The autograd functions of the linear ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.ops import losses
from rl_engine.ops.derivatives import refuse_second_order
from rl_engine.ops.linear import passes
from rl_engine.ops.linear.head import Head, Wanted
from rl_engine.ops.logprob.rows import LogitTransform, RowStats, TokenTargets
from rl_engine.ops.losses.terms import LossBatch, LossOptions
from rl_engine.ops.native import kernels, stream


def wanted_gradients(head: Head) -> Wanted:
    return Wanted(*[torch.is_grad_enabled() and x is not None and x.requires_grad for x in head])


def narrowed(gradients: Sequence[Tensor], head: Head, wanted: Wanted) -> list[Tensor | None]:
    return [
        gradient.to(x.dtype) if want and x is not None else None
        for gradient, x, want in zip(gradients, head, wanted, strict=True)
    ]


def _scaled(backend: str, gradient: Tensor, upstream: Tensor, like: Tensor | None) -> Tensor:
    """Multiplies `gradient` by `upstream`: in place, or natively into the dtype of `like`."""
    if backend != "native" or like is None or like.dtype == gradient.dtype:
        return gradient.mul_(upstream)
    out = torch.empty_like(gradient, dtype=like.dtype)
    kernels.scale_kernel.default(gradient, upstream, out, stream(out))
    return out


class Recomputed(torch.autograd.Function):
    """Log-probs and entropies whose backward pass forms the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        mask: Tensor | None,
        transform: LogitTransform,
        wanted: Wanted,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        stats = passes.forward(
            backend, Head(hidden, weight, bias), TokenTargets(tokens, mask), transform, 0
        )
        ctx.save_for_backward(hidden, weight, bias, tokens, mask, *stats)
        ctx.transform, ctx.wanted, ctx.backend = transform, wanted, backend
        # Copies, so that the caller may change the results in place.
        return stats[0].clone(), stats[1].clone()

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("linear_logprob_entropy", d_logprobs, d_entropy)
        hidden, weight, bias, tokens, mask, *stats = ctx.saved_tensors
        head = Head(hidden, weight, bias)
        saved = ctx.wanted, TokenTargets(tokens, mask), ctx.transform, RowStats(*stats)
        gradients = passes.backward(ctx.backend, head, *saved, d_logprobs, d_entropy, 0)
        return *narrowed(gradients, head, ctx.wanted), None, None, None, None, None


class Fused(torch.autograd.Function):
    """The summed policy loss, whose gradients are formed in the forward pass and scaled later."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        transform: LogitTransform,
        wanted: Wanted,
        backend: str,
        objective: LossOptions,
        *fields: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        head, batch = Head(hidden, weight, bias), LossBatch(*fields)
        logprobs, entropy, *early = passes.fused(
            backend, head, wanted, tokens, transform, batch, objective
        )
        bonus = entropy if objective.entropy_coef else None
        sums, _, _ = losses.policy_terms(backend, logprobs, bonus, batch, objective)
        ctx.traced = torch.compiler.is_compiling()
        if ctx.traced:
            ctx.save_for_backward(*head, *early)
        else:
            ctx.save_for_backward(*head, tokens, *batch[:-2])
            ctx.early, ctx.settings = early, (backend, transform, batch[-2:], objective)
        ctx.wanted = wanted
        ctx.mark_non_differentiable(sums, logprobs, entropy)
        return sums[0].clone(), sums, logprobs, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("linear_policy_loss", upstream)
        hidden, weight, bias, *saved = ctx.saved_tensors
        head = Head(hidden, weight, bias)
        if ctx.traced:
            gradients = [x * upstream for x in saved]
        else:
            # The early gradients are scaled in place and given away, which saves a copy of the
            # weight's. A second backward pass over a retained graph forms them again.
            early, ctx.early = ctx.early, None
            backend, transform, rows, objective = ctx.settings
            if early is None:
                batch = LossBatch(*saved[1:], *rows)
                early = passes.fused(
                    backend, head, ctx.wanted, saved[0], transform, batch, objective
                )[2:]
            gradients = [
                _scaled(backend, x, upstream, like) for x, like in zip(early, head, strict=True)
            ]
        return *narrowed(gradients, head, ctx.wanted), *[None] * (5 + len(LossBatch._fields))
