"""The PyTorch path, which defines the op. It holds a few rows of temporaries at a time."""

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.chunking import elementwise_chunks, take
from rl_engine.ops.logprob.rows import LogitTransform, RowStats, TokenTargets

# exp() of this is 0 in every dtype, so a forbidden token adds 0 * finite rather than 0 * inf.
_FLOOR = -1e4


def _capped(x: Tensor, squash: float) -> Tensor:
    return torch.where(x == -torch.inf, x, torch.tanh(x * squash)) if squash else x


def _valid(tokens: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Ids `[n, 1]` that are safe to index with, and which of them were in range."""
    safe = tokens.clamp(0, vocab - 1)
    return safe[:, None], safe == tokens


def differentiable(
    logits: Tensor, targets: TokenTargets, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """The log-probs and entropies in ops that torch can differentiate in any mode, to any order."""
    shape, vocab = logits.shape[:-1], logits.shape[-1]
    tokens, in_range = _valid(targets.tokens, vocab)
    x = logits.reshape(-1, vocab).to(check.result_dtype(logits))
    if targets.mask is not None:
        x = x.where(targets.mask[:, None], 0.0)
    # Infinities stay out of the arithmetic, where their derivatives would be NaN.
    forbidden = x == -torch.inf
    y = _capped(x.masked_fill(forbidden, 0.0), transform.squash)
    peak = y.detach().masked_fill(forbidden, -torch.inf).amax(1, keepdim=True)
    z = ((y - peak) * transform.gain).masked_fill(forbidden, 0.0)
    weights = z.exp().masked_fill(forbidden, 0.0)
    total = weights.sum(1)
    chosen = z.gather(1, tokens) - total.log()[:, None]
    barred = torch.zeros_like(chosen).masked_fill(forbidden.gather(1, tokens), -torch.inf)
    logprobs = (chosen + barred).squeeze(1).where(in_range, torch.nan)
    entropy = total.log() - (weights * z.clamp(min=_FLOOR)).sum(1) / total
    if targets.mask is not None:
        logprobs, entropy = logprobs.where(targets.mask, 0.0), entropy.where(targets.mask, 0.0)
    return logprobs.view(shape), entropy.view(shape)


def forward(
    logits: Tensor, targets: TokenTargets, transform: LogitTransform, out: RowStats
) -> None:
    tokens, in_range = _valid(targets.tokens, logits.shape[-1])
    for rows in elementwise_chunks(logits, targets.mask):
        y = _capped(take(logits, rows).to(out.peak.dtype), transform.squash)
        peak = y.amax(1, keepdim=True)
        z = (y - peak).mul_(transform.gain)
        chosen = z.gather(1, tokens[rows]).squeeze(1)
        weights = z.exp()
        total = weights.sum(1)
        log_sum = total.log()
        out.logprobs[rows] = torch.where(in_range[rows], chosen - log_sum, torch.nan)
        out.entropy[rows] = log_sum - weights.mul_(z.clamp_(min=_FLOOR)).sum(1) / total
        out.peak[rows] = peak.squeeze(1)
        out.log_sum[rows] = log_sum
    if targets.mask is not None:
        for result in out:
            result.masked_fill_(~targets.mask, 0.0)


def backward(
    logits: Tensor,
    targets: TokenTargets,
    transform: LogitTransform,
    stats: RowStats,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    out: Tensor,
) -> None:
    """Writes the logits' gradient to `out`, which may be `logits` itself.

    dz = d_logprob * (onehot - p) - d_entropy * p * (log p + entropy)
    """
    vocab = logits.shape[-1]
    out = out.view(-1, vocab)
    tokens, in_range = _valid(targets.tokens, vocab)
    d_logprobs = torch.where(in_range, d_logprobs, torch.nan)[:, None]
    for rows in elementwise_chunks(logits, targets.mask):
        y = _capped(take(logits, rows).to(stats.peak.dtype), transform.squash)
        log_p = (y - stats.peak[rows, None]).mul_(transform.gain).sub_(stats.log_sum[rows, None])
        p = log_p.exp()
        slope = log_p.clamp_(min=_FLOOR).add_(stats.entropy[rows, None])
        d = slope.mul_(-d_entropy[rows, None]).sub_(d_logprobs[rows]).mul_(p)
        d.scatter_add_(1, tokens[rows], d_logprobs[rows])
        d.mul_(transform.gain)
        if transform.squash:
            d.mul_((1 - y.clamp(min=-1.0).square()).mul_(transform.squash))
        out[rows] = d.to(out.dtype)
    if targets.mask is not None:
        out.masked_fill_(~targets.mask[:, None], 0.0)
