"""The C++ policy-loss kernel."""

from torch import Tensor

from rl_engine.ops.losses.terms import LossBatch, LossOptions
from rl_engine.ops.native import kernels, stream


def terms(
    logprobs: Tensor,
    entropy: Tensor | None,
    batch: LossBatch,
    objective: LossOptions,
    sums: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> None:
    kernels.policy_terms_kernel.default(
        logprobs, entropy, *batch, *objective, sums, d_logprobs, d_entropy, stream(logprobs)
    )
