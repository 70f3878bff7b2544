"""Gradient clipping and an AdamW step in one call."""

import math
from collections.abc import Callable, Sequence, Sized

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.adam import native, reference
from rl_engine.ops.adam.reference import AdamState, Rates
from rl_engine.ops.derivatives import has_tangent
from rl_engine.ops.dispatch import select_small


def adam_step(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    states: Sequence[AdamState],
    *,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    max_norm: float | None = None,
) -> Tensor:
    """Updates `parameters` and `states` in place, and returns the gradients' norm before clipping.

    The gradients are scaled down to a joint norm of `max_norm`, and may be left so. Only tensors
    of two or more dimensions decay. If the norm is not finite, nothing changes.
    """
    rates = check_rates(lr, betas, eps, weight_decay, max_norm)
    for name, given in (("parameters", parameters), ("gradients", gradients), ("states", states)):
        if not isinstance(given, Sized):
            raise TypeError(f"{name} must be a sequence; got {type(given).__name__}")
    step = prepared_adam(parameters, states)
    if len(gradients) != len(parameters):
        raise ValueError(f"gradients must have {len(parameters)} entries; got {len(gradients)}")
    for i, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        _check_like(f"gradients[{i}]", gradient, parameter)
    if has_tangent(*parameters, *gradients):
        raise NotImplementedError("adam_step updates in place, so it has no derivatives")
    return step(gradients, rates)


def check_rates(
    lr: float, betas: tuple[float, float], eps: float, weight_decay: float, max_norm: float | None
) -> Rates:
    if not isinstance(betas, Sized):
        raise TypeError(f"betas must be a pair of numbers; got {type(betas).__name__}")
    if len(betas) != 2 or 1 in betas:
        raise ValueError(f"betas must be two numbers in [0, 1); got {betas}")
    return Rates(
        check.number("lr", lr, 0.0),
        check.number("betas", betas[0], 0.0, 1.0),
        check.number("betas", betas[1], 0.0, 1.0),
        check.number("eps", eps, 0.0, above=True),
        check.number("weight_decay", weight_decay, 0.0),
        math.inf if max_norm is None else check.number("max_norm", max_norm, 0.0, finite=False),
    )


def prepared_adam(
    parameters: Sequence[Tensor], states: Sequence[AdamState], *, buffered: bool = False
) -> Callable[[Sequence[Tensor], Rates], Tensor]:
    """Prepares `adam_step` for many calls, and checks its arguments once. Each gradient must be
    like its parameter.

    `buffered` is for a chain of native kernels, whose gradients stay in contiguous buffers. The
    back end is then chosen once too, and a call may overwrite the last one's norm.
    """
    if not 0 < len(parameters) == len(states):
        raise ValueError(
            f"parameters and states must have one length, of at least 1; got {len(parameters)} "
            f"and {len(states)}"
        )
    for i, (p, state) in enumerate(zip(parameters, states, strict=True)):
        check.floating(f"parameters[{i}]", p)
        # The kernels walk raw memory, and would write between the elements.
        if not p.is_contiguous() and torch.empty_like(p, device="meta").stride() != p.stride():
            raise ValueError(
                f"parameters[{i}] must have no gaps or overlaps; got strides {p.stride()} for "
                f"shape {list(p.shape)}"
            )
        if not isinstance(state, AdamState):
            raise TypeError(f"states[{i}] must be an AdamState; got {type(state).__name__}")
        check.tensor(f"states[{i}].step", state.step, (), p.device)
        if state.step.dtype != torch.float32:
            raise TypeError(f"states[{i}].step must be float32; got {state.step.dtype}")
        for name, moment in zip(state._fields[:2], state, strict=False):
            _check_like(f"states[{i}].{name}", moment, p)
            if moment.stride() != p.stride() and not (moment.is_contiguous() and p.is_contiguous()):
                raise ValueError(
                    f"states[{i}].{name} must have its parameter's strides, {p.stride()}; "
                    f"got {moment.stride()}"
                )
    plain = all(p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in parameters)
    refusal = None if plain else "takes contiguous float32 parameters on the CPU only"
    first = parameters[0]

    def is_native() -> bool:
        return select_small("adam_step", first, first.dtype, refusal) == "native"

    def dispatch(gradients: Sequence[Tensor], rates: Rates) -> Tensor:
        return (native if is_native() else reference).step(parameters, gradients, states, rates)

    kernel = native.prepared(parameters, states) if buffered and is_native() else dispatch

    def step(gradients: Sequence[Tensor], rates: Rates) -> Tensor:
        norm = kernel(gradients, rates)
        # Neither kernel tells autograd, which must refuse a graph that saved the old weights.
        torch.autograd.graph.increment_version(parameters)
        return norm

    return step


def _check_like(name: str, x: Tensor, parameter: Tensor) -> None:
    check.tensor(name, x, parameter.shape, parameter.device)
    if x.dtype != parameter.dtype:
        raise TypeError(f"{name} must have its parameter's dtype, {parameter.dtype}; got {x.dtype}")
