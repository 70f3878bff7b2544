"""Attention sinks in PyTorch, from an attention's output and log-sum-exp.

A sink is a logit with no value, so it only adds to the softmax's denominator. A backward kernel
that is given the output and the log-sum-exp with the sink needs no change for q, k and v.
"""

import torch
from torch import Tensor

MAX_SINK = 1e38
"""A larger sink counts as this one, which stays finite in the kernels' base 2."""


def readable(sinks: Tensor, q: Tensor) -> Tensor:
    """`sinks` as the kernels read them: contiguous, and in fp64 only beside an fp64 `q`."""
    return (sinks.float() if sinks.dtype == torch.float64 != q.dtype else sinks).contiguous()


def logits(sinks: Tensor, dtype: torch.dtype) -> Tensor:
    return sinks.to(dtype).clamp(max=MAX_SINK)


def include(sinks: Tensor, plain: Tensor, log_sum: Tensor, out: Tensor) -> None:
    """Writes to `out` what the sinks make of the output `plain`, and adds them to `log_sum`."""
    sinks = logits(sinks, log_sum.dtype)
    torch.mul(plain, (log_sum - sinks).sigmoid_()[..., None], out=out)
    torch.logaddexp(log_sum, sinks, out=log_sum)


def gradient_terms(sinks: Tensor, out: Tensor, log_sum: Tensor, d_out: Tensor) -> Tensor:
    """Each query's term of the sinks' gradient: minus the sink's weight, times `out . d_out`."""
    # The clamp is for rows of padding, whose log-sum-exp is 0 whatever the sink.
    weights = (logits(sinks, log_sum.dtype) - log_sum).clamp_(max=0).exp_()
    return out.to(log_sum.dtype, copy=True).mul_(d_out).sum(2).mul_(weights).neg_()
