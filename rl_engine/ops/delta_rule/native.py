"""The C++ kernels of the recurrences over a tree, which only the CPU has."""

from typing import Any

from torch import Tensor

from rl_engine.ops.delta_rule.call import Gradients, Operands, Runs, Settings
from rl_engine.ops.native import kernels
from rl_engine.ops.strides import dense_last


def _arguments(x: Operands, runs: Runs, settings: Settings) -> tuple[Any, ...]:
    initial = None if x.initial is None else dense_last(x.initial.flatten(1))
    heads = dense_last(x.q), dense_last(x.k), dense_last(x.v)
    return *heads, x.g, x.beta, initial, runs.table, runs.final_table, *settings


def forward(x: Operands, runs: Runs, settings: Settings, out: Tensor, states: Tensor) -> None:
    kernels.recurrence_forward_kernel.default(*_arguments(x, runs, settings), out, states)


def backward(
    x: Operands,
    runs: Runs,
    settings: Settings,
    d_out: Tensor,
    d_states: Tensor | None,
    into: Gradients,
) -> None:
    upstream = dense_last(d_out), None if d_states is None else d_states.contiguous()
    kernels.recurrence_backward_kernel.default(*_arguments(x, runs, settings), *upstream, *into)
