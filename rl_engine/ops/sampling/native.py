"""The C++ sampling kernel."""

from torch import Tensor

from rl_engine.ops.native import kernels, stream
from rl_engine.ops.sampling.reference import Filters


def sample(
    logits: Tensor, uniforms: Tensor, filters: Filters, tokens: Tensor, logprobs: Tensor
) -> None:
    kernels.sample_kernel.default(logits, uniforms, *filters, tokens, logprobs, stream(logits))
