"""The C++ row kernels."""

from torch import Tensor

from rl_engine.ops.logprob.rows import LogitTransform, RowStats, TokenTargets
from rl_engine.ops.native import kernels, stream


def forward(
    logits: Tensor, targets: TokenTargets, transform: LogitTransform, out: RowStats
) -> None:
    kernels.logprob_forward_kernel.default(logits, *targets, *transform, *out, stream(logits))


def backward(
    logits: Tensor,
    targets: TokenTargets,
    transform: LogitTransform,
    stats: RowStats,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    out: Tensor,
) -> None:
    kernels.logprob_backward_kernel.default(
        logits, *targets, *transform, *stats[1:], d_logprobs, d_entropy, out, stream(logits)
    )
