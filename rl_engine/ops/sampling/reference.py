"""The PyTorch path, which defines the op: filter, then invert the CDF in token order."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.chunking import elementwise_chunks, take
from rl_engine.ops.logprob import reference as logprob
from rl_engine.ops.logprob.rows import LogitTransform, TokenTargets, empty_stats


class Filters(NamedTuple):
    gain: float  # 1 / temperature, or 1 when greedy
    greedy: bool
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float


def sample(
    logits: Tensor, uniforms: Tensor, filters: Filters, tokens: Tensor, logprobs: Tensor
) -> None:
    for rows in elementwise_chunks(logits):
        x = take(logits, rows).to(logprobs.dtype)
        tokens[rows] = x.argmax(1) if filters.greedy else _draw(x, uniforms[rows], filters)
    stats = empty_stats(tokens, check.result_dtype(logits))
    logprob.forward(logits, TokenTargets(tokens, None), LogitTransform(filters.gain, 0.0), stats)
    logprobs.copy_(stats.logprobs)


def _draw(x: Tensor, uniforms: Tensor, filters: Filters) -> Tensor:
    weights = (x - x.amax(1, keepdim=True)).mul_(filters.gain).exp_()
    if filters.top_k:
        last = x.topk(filters.top_k, sorted=False).values.amin(1, keepdim=True)
        weights.masked_fill_(x < last, 0.0)
    if filters.top_p < 1:
        weights.masked_fill_(x < _nucleus_edge(x, weights, filters.top_p), 0.0)
    if filters.min_p:
        weights.masked_fill_(weights < filters.min_p, 0.0)
    cdf = weights.cumsum(1, dtype=uniforms.dtype)
    total = cdf[:, -1:]
    drawn = (cdf <= uniforms[:, None] * total).sum(1)
    # A draw that rounds up to the total belongs to the last token with any weight.
    return torch.minimum(drawn, (cdf < total).sum(1))


def _nucleus_edge(x: Tensor, weights: Tensor, top_p: float) -> Tensor:
    """The highest logit such that the tokens at or above it hold `top_p` of the row's mass.

    Floats of one sign order like their bits, so it is found one bit at a time.
    """
    bits, integer = (63, torch.int64) if x.dtype == torch.float64 else (31, torch.int32)
    wanted = top_p * weights.sum(1, keepdim=True)

    def enough(edge: Tensor) -> Tensor:
        return (weights * (x >= edge)).sum(1, keepdim=True) >= wanted

    positive = enough(torch.zeros_like(wanted))
    rank = torch.zeros_like(wanted, dtype=integer)

    def logit(rank: Tensor) -> Tensor:
        # A negative float rises as its bits fall. The lowest ranks are then NaN, and mean -inf.
        negative = (~rank).view(x.dtype).nan_to_num(-torch.inf, neginf=-torch.inf)
        return torch.where(positive, rank.view(x.dtype), negative)

    for bit in reversed(range(bits)):
        trial = rank + (1 << bit)
        rank = torch.where(enough(logit(trial)), trial, rank)
    return logit(rank)
