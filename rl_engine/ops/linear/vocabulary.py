"""A head whose rows are divided among the ranks of a process group.

Each rank reduces its own logits with the usual kernels, and only four numbers a token are
exchanged. Given the whole row's constants, the usual backward kernels then serve as they are.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_engine.ops.derivatives import refuse_second_order
from rl_engine.ops.linear import passes
from rl_engine.ops.linear.autograd import narrowed
from rl_engine.ops.linear.head import Head, Wanted
from rl_engine.ops.logprob.rows import LogitTransform, RowStats, TokenTargets, make_targets


def own_targets(
    tokens: Tensor, mask: Tensor | None, hidden: Tensor, rows: int, group: Any
) -> TokenTargets:
    """Maps token ids to indices into this rank's `rows` of the vocabulary.

    Another rank's token becomes `rows`, and an id outside the vocabulary becomes -1.
    """
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group must be a process group that has this rank; got {group!r}")
    sizes = _gathered(torch.full((1,), rows, device=hidden.device), group)
    vocab = sizes.sum()  # It is read only on the CPU, where that causes no wait.
    tokens, mask = make_targets(tokens, mask, hidden, int(vocab) if vocab.is_cpu else 2**62)
    own = tokens - sizes[: group.rank()].sum()
    own = own.where((own >= 0) & (own < rows), rows)
    return TokenTargets(own.where((tokens >= 0) & (tokens < vocab), -1), mask)


class Sharded(torch.autograd.Function):
    """`Recomputed` for a sharded head. Other ranks' tokens point at a spare column of -inf."""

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
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        head, targets = Head(hidden, weight, bias), TokenTargets(tokens, mask)
        own = RowStats(*passes.forward(backend, head, targets, transform, 1))
        if bias is not None:  # The kernels give NaN where every token is forbidden.
            own.peak.masked_fill_(bias.isneginf().all(), -torch.inf)
        stats = _combined(RowStats(*_gathered(torch.stack(own), group).unbind(1)), transform)
        stats.logprobs.masked_fill_(tokens < 0, torch.nan)
        if mask is not None:
            stats = RowStats(*[x.masked_fill_(~mask, 0.0) for x in stats])
        ctx.save_for_backward(hidden, weight, bias, tokens, mask, *stats)
        ctx.transform, ctx.wanted, ctx.backend, ctx.group = transform, wanted, backend, group
        return stats.logprobs.clone(), stats.entropy.clone()

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("linear_logprob_entropy", d_logprobs, d_entropy)
        hidden, weight, bias, tokens, mask, *stats = ctx.saved_tensors
        head = Head(hidden, weight, bias)
        saved = ctx.wanted, TokenTargets(tokens, mask), ctx.transform, RowStats(*stats)
        gradients = passes.backward(ctx.backend, head, *saved, d_logprobs, d_entropy, 1)
        if ctx.wanted.hidden:
            dist.all_reduce(gradients[0], group=ctx.group)  # while it is still in fp32
        return *narrowed(gradients, head, ctx.wanted), *[None] * 6


def _combined(parts: RowStats, transform: LogitTransform) -> RowStats:
    """Combines the ranks' row stats `[R, N]` into those of the whole vocabulary."""
    absent = parts.peak == -torch.inf  # all of that rank's tokens are forbidden
    peak = parts.peak.amax(0)
    masses = ((parts.peak - peak) * transform.gain + parts.log_sum).masked_fill(absent, -torch.inf)
    log_sum = masses.logsumexp(0)
    shares = masses - log_sum  # the log-prob that the token is one of that rank's
    logprobs = (parts.logprobs + shares).masked_fill(absent, -torch.inf).amax(0)
    entropy = (shares.exp() * (parts.entropy - shares)).masked_fill(shares == -torch.inf, 0.0)
    return RowStats(logprobs, entropy.sum(0), peak, log_sum)


def _gathered(own: Tensor, group: Any) -> Tensor:
    parts = own.new_empty(group.size(), *own.shape)
    dist.all_gather(list(parts.unbind()), own, group=group)
    return parts
