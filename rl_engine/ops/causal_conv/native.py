"""The C++ kernels of the convolution. Those over a tree are for the CPU alone."""

import torch
from torch import Tensor

from rl_engine.ops.causal_conv.arguments import Filter, Gradients, Sequences
from rl_engine.ops.native import kernels, stream

_forward, _backward = kernels.conv_forward_kernel.default, kernels.conv_backward_kernel.default
_step = kernels.conv_step_kernel.default


def forward(inputs: Sequences, taps: Filter, out: Tensor, states: Tensor) -> None:
    _forward(inputs.x, *taps, inputs.initial, *_tables(inputs), out, states)


def backward(
    inputs: Sequences, taps: Filter, d_out: Tensor, d_states: Tensor, gradients: Gradients
) -> None:
    _backward(inputs.x, *taps, inputs.initial, *_tables(inputs), d_out, d_states, *gradients)


def step(x: Tensor, taps: Filter, states: Tensor, slots: Tensor, out: Tensor) -> None:
    _step(x, *taps, states, slots, out, stream(out))


def _tables(inputs: Sequences) -> list[Tensor]:
    def build() -> list[Tensor]:
        segments = inputs.tree.segments
        columns = [0, *(s.end for s in segments)], [s.parent for s in segments], inputs.finals
        return [torch.tensor(x, dtype=torch.int64, device="cpu") for x in columns]

    return inputs.tree.planned(("convolution's tables", inputs.finals), build)
