"""Clipping and AdamW through PyTorch's own kernels. Nothing here waits for a GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops.checks import result_dtype


class AdamState(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    """A float32 scalar on the parameter's device: the steps that it has taken."""

    @classmethod
    def zeros(cls, parameter: Tensor) -> "AdamState":
        step = parameter.new_zeros((), dtype=torch.float32)
        return cls(torch.zeros_like(parameter), torch.zeros_like(parameter), step)


class Rates(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_norm: float


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    # The CPU adds a tensor's squares in one fp32 run, and is 1% short on a large embedding.
    parts = [
        torch.linalg.vector_norm(
            g, dim=-1, dtype=torch.promote_types(g.dtype, torch.float32)
        ).double()
        if g.is_cpu and g.ndim
        else g
        for g in gradients
    ]
    return torch.nn.utils.get_total_norm(parts).to(result_dtype(*gradients))


def clip(gradients: Sequence[Tensor], norm: Tensor, max_norm: float) -> None:
    """Clips the gradients in place. If their norm is not finite it leaves them as they are, so that
    the cause can be found."""
    scale = (max_norm / norm).where((norm > max_norm) & norm.isfinite(), 1.0)
    for device in {g.device for g in gradients}:
        torch._foreach_mul_([g for g in gradients if g.device == device], scale.to(device))


def _apart(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    """The gradients, with copies of any that share memory, so that each is scaled only once.

    Autograd gives the terms of a sum one tensor, or views of one. And the fused kernel walks raw
    memory, so a gradient needs its parameter's layout.
    """
    seen, apart = set(), []
    for p, g in zip(parameters, gradients, strict=True):
        memory = g.untyped_storage().data_ptr()
        fits = memory not in seen and g.stride() == p.stride()
        apart.append(g if fits else torch.empty_like(p).copy_(g))
        seen.add(memory)
    return apart


@torch.no_grad()
def step(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    states: Sequence[AdamState],
    rates: Rates,
) -> Tensor:
    if torch.compiler.is_compiling():
        return _spelled_out(parameters, gradients, states, rates)
    gradients = _apart(parameters, gradients)
    norm = total_norm(gradients)
    if rates.max_norm < math.inf:
        clip(gradients, norm, rates.max_norm)
    groups: dict[tuple[torch.device, torch.dtype, bool], list[tuple[Tensor, ...]]] = {}
    for p, g, state in zip(parameters, gradients, states, strict=True):
        groups.setdefault((p.device, p.dtype, p.ndim > 1), []).append((p, g, *state))
    for (device, _, decays), rows in groups.items():
        ps, gs, means, squares, steps = map(list, zip(*rows, strict=True))
        skip = (~norm.isfinite()).to(device, torch.float32)
        torch._foreach_add_(steps, [1 - skip] * len(steps))
        torch._fused_adamw_(
            ps,
            gs,
            means,
            squares,
            [],
            steps,
            lr=rates.lr,
            beta1=rates.beta1,
            beta2=rates.beta2,
            weight_decay=rates.weight_decay if decays else 0.0,
            eps=rates.eps,
            amsgrad=False,
            maximize=False,
            found_inf=skip,
        )
    return norm


def _spelled_out(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    states: Sequence[AdamState],
    rates: Rates,
) -> Tensor:
    """The same step for a compiler, which cannot trace the fused kernel and makes its own."""
    norm = total_norm(gradients)
    for p, g, state in zip(parameters, gradients, states, strict=True):
        here, dtype = norm.to(p.device), result_dtype(p)
        g = g.to(dtype) * (rates.max_norm / here).where(here > rates.max_norm, 1.0)
        count = state.step.to(dtype) + 1
        mean = state.exp_avg.to(dtype).lerp(g, 1 - rates.beta1)
        square = state.exp_avg_sq.to(dtype).lerp(g * g, 1 - rates.beta2)
        # 1 - beta^count, without the cancellation.
        first, second = (-(count * math.log(beta)).expm1() if beta else 1.0 for beta in rates[1:3])
        move = rates.lr * mean / first / ((square / second).sqrt() + rates.eps)
        decay = 1 - rates.lr * rates.weight_decay if p.ndim > 1 else 1.0
        moved = p.to(dtype) * decay - move
        for old, new in zip((p, *state), (moved, mean, square, count), strict=True):
            old.copy_(new.where(here.isfinite(), old))
    return norm
