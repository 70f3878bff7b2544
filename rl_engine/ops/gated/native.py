"""The C++ kernels of the gated activation."""

from torch import Tensor

from rl_engine.ops.gated.reference import ACTIVATIONS
from rl_engine.ops.native import kernels, stream

_forward, _backward = kernels.gated_forward_kernel.default, kernels.gated_backward_kernel.default


def forward(gate: Tensor, up: Tensor, activation: str, out: Tensor) -> None:
    _forward(gate, up, ACTIVATIONS.index(activation), out, stream(gate))


def backward(
    gate: Tensor,
    up: Tensor,
    activation: str,
    d_out: Tensor,
    d_gate: Tensor | None,
    d_up: Tensor | None,
) -> None:
    _backward(gate, up, ACTIVATIONS.index(activation), d_out, d_gate, d_up, stream(gate))
