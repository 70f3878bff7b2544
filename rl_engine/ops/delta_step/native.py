"""The C++ kernel of the two steps."""

from torch import Tensor

from rl_engine.ops.delta_step.reference import Tokens
from rl_engine.ops.native import kernels, stream

_step = kernels.delta_step_kernel.default


def step(
    tokens: Tokens, states: Tensor, slots: Tensor, scale: float, normalize: bool, out: Tensor
) -> None:
    _step(*tokens, states, slots, scale, normalize, out, stream(out))
