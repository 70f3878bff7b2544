"""The gated activation in a transformer's MLP: SwiGLU and GeGLU (Shazeer, 2020)."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import (
    backward_is_transformed,
    differentiable_gradients,
    guard,
    transformed,
    wants_gradient,
)
from rl_engine.ops.dispatch import load, opaque, spread
from rl_engine.ops.gated import reference
from rl_engine.ops.strides import dense_rows, empty

BACKENDS = ("native", "triton", "torch")


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up` for two tensors `[..., H]`, rounded once to their promoted dtype.

    `activation` is "silu", "gelu", or "gelu_tanh" for GELU's approximation by tanh. The two halves
    of one matrix are read in place. The backward pass keeps only `gate` and `up`.
    """
    check.floating("gate", gate)
    if gate.ndim == 0:
        raise ValueError("gate must have shape [..., H]; got []")
    check.floating("up", up, gate.shape, gate.device)
    check.one_of("activation", activation, reference.ACTIVATIONS)
    if gate.dtype != up.dtype:
        wide = check.result_dtype(gate, up)
        gate, up = gate.to(wide), up.to(wide)
    if transformed():
        select("gated_activation", ("torch",), gate.device, gate.dtype)
        return guard(reference.differentiable(gate, up, activation))
    backend = select("gated_activation", BACKENDS, gate.device, gate.dtype)
    if not wants_gradient(gate, up):
        return _forward(backend, gate, up, activation)[0]
    out = _Gated.apply(gate, up, activation, backend)
    return guard(out, gate, up, first_order="gated_activation under torch.compile")


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


@opaque("gated_activation", lambda gate, *_: (empty(gate),))
def _forward(backend: str, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor]:
    out = empty(gate)
    if gate.numel():
        _kernels(backend).forward(dense_rows(gate), dense_rows(up), activation, out)
    return (out,)


def _allocate_gradients(
    gate: Tensor, wants_gate: bool, wants_up: bool, *_: Any
) -> tuple[Tensor, ...]:
    return tuple([empty(gate) for want in (wants_gate, wants_up) if want])


@opaque("gated_activation_backward", _allocate_gradients)
def _backward(
    backend: str,
    gate: Tensor,
    wants_gate: bool,
    wants_up: bool,
    up: Tensor,
    activation: str,
    d_out: Tensor,
) -> tuple[Tensor, ...]:
    results = _allocate_gradients(gate, wants_gate, wants_up)
    if gate.numel():
        inputs = dense_rows(gate), dense_rows(up), activation, dense_rows(d_out)
        _kernels(backend).backward(*inputs, *spread((wants_gate, wants_up), results))
    return results


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str, backend: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation, ctx.backend = activation, backend
        return _forward(backend, gate, up, activation)[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if backward_is_transformed(d_out):
            define = partial(reference.differentiable, activation=ctx.activation)
            return *differentiable_gradients(define, [gate, up], d_out), None, None
        wanted = ctx.needs_input_grad[:2]
        found = _backward(ctx.backend, gate, wanted[0], wanted[1], up, ctx.activation, d_out)
        return *spread(wanted, found), None, None
