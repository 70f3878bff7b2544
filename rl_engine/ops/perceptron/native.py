"""The C++ perceptron, as one node of the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.ops.derivatives import backward_is_transformed, differentiable_gradients
from rl_engine.ops.native import kernels, repeated
from rl_engine.ops.perceptron import reference

_CODES = {name: code for code, name in enumerate(reference.ACTIVATIONS)}


def mlp(x: Tensor, parameters: list[Tensor], activation: str, activate_last: bool) -> Tensor:
    parameters = [p.contiguous() for p in parameters]
    if torch.is_grad_enabled():
        return _Perceptron.apply((activation, activate_last), x, *parameters)
    out = parameters[-1].new_empty((len(x), parameters[-1].numel()))
    kernel = kernels.mlp_forward_kernel.default._op
    kernel(x, parameters, _CODES[activation], activate_last, None, out)
    return out


def prepared(
    rows: int, parameters: list[Tensor], activation: str, activate_last: bool
) -> Callable[[Tensor], Tensor]:
    out = parameters[-1].new_empty((rows, parameters[-1].numel()))
    kernel, code = repeated("mlp_forward_kernel"), _CODES[activation]

    def run(x: Tensor) -> Tensor:
        kernel(x, parameters, code, activate_last, None, out)
        return out

    return run


class PreparedPasses:
    """Forward and backward passes for inputs of `rows` rows, without autograd, into reused
    buffers."""

    def __init__(
        self, rows: int, weights: list[Tensor], biases: list[Tensor], activation: str
    ) -> None:
        self.parameters = [p for pair in zip(weights, biases, strict=True) for p in pair]
        self.gradients = list(map(torch.empty_like, self.parameters))
        hidden, self.out = _allocate(rows, self.parameters)
        self._shared = self.parameters, _CODES[activation], False, hidden
        self._forward = repeated("mlp_forward_kernel")
        self._backward = repeated("mlp_backward_kernel")

    def forward(self, x: Tensor) -> None:
        self._forward(x, *self._shared, self.out)

    def backward(self, x: Tensor, upstream: Tensor) -> None:
        self._backward(x, *self._shared, None, upstream, None, self.gradients)

    def backward_to_input(self, x: Tensor, upstream: Tensor, out: Tensor) -> None:
        """Computes the gradient of `x` alone, which is half the work."""
        self._backward(x, *self._shared, None, upstream, out, [])


def _allocate(rows: int, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Allocates the hidden layers, as csrc/api/mlp.h lays them out, and the result."""
    pitch, last = 16, parameters[-1]
    for bias in parameters[1:-1:2]:
        pitch += (bias.numel() + 15) & -16
    return last.new_empty((rows, pitch)), last.new_empty((rows, last.numel()))


class _Perceptron(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[str, bool], x: Tensor, *parameters: Tensor) -> Tensor:
        activation, activate_last = ctx.options = options
        hidden, out = _allocate(x.shape[0], parameters)
        kernel = kernels.mlp_forward_kernel.default._op
        kernel(x, parameters, _CODES[activation], activate_last, hidden, out)
        ctx.save_for_backward(hidden, out if activate_last else None, x, *parameters)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, out, x, *parameters = ctx.saved_tensors
        activation, activate_last = ctx.options
        if backward_is_transformed(upstream):

            def define(x: Tensor, *parameters: Tensor) -> Tensor:
                return reference.mlp(x, parameters, activation, activate_last)

            return None, *differentiable_gradients(define, [x, *parameters], upstream)
        needs = ctx.needs_input_grad
        d_x = x.new_empty(x.shape) if needs[1] else None
        gradients = list(map(torch.empty_like, parameters)) if True in needs[2:] else []
        kernels.mlp_backward_kernel.default._op(
            x, parameters, _CODES[activation], activate_last, hidden, out, upstream, d_x, gradients
        )
        return None, d_x, *gradients, *[None] * (len(parameters) - len(gradients))
