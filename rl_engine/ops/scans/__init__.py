"""Advantages and returns by a backward scan over time: GAE and V-trace."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import transformed
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.scans import reference
from rl_engine.ops.scans.reference import Steps, Trace

BACKENDS = ("native", "triton", "torch")


class AdvantagesReturns(NamedTuple):
    advantages: Tensor
    returns: Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    *,
    dim: int,
    gamma: float | Tensor,
    lam: float,
    next_values: Tensor | None = None,
    terminated: Tensor | None = None,
    truncated: Tensor | None = None,
    mask: Tensor | None = None,
) -> AdvantagesReturns:
    """Generalised advantage estimation (Schulman et al., 2016) along `dim`, with no gradient.

        delta = reward + gamma * next_value * (1 - terminated) - value
        advantage = delta + gamma * lam * advantage[next step]      returns = advantage + value

    Either flag ends the trace. A masked step is skipped, flags and all, and gets 0. With no
    `next_values` the next unmasked step's value is used, and 0 after the last; `truncated` cannot
    be honoured then and is refused. `gamma` is a number or a tensor of per-step discounts.
    """
    steps = Steps(rewards, values, next_values, None, None, terminated, truncated, mask)
    return _run("gae", steps, dim, gamma, lam, 1.0, 1.0)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    log_ratios: Tensor,
    *,
    dim: int,
    gamma: float | Tensor,
    lam: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    next_values: Tensor | None = None,
    terminated: Tensor | None = None,
    truncated: Tensor | None = None,
    mask: Tensor | None = None,
) -> AdvantagesReturns:
    """V-trace (Espeholt et al., 2018) along `dim`; `returns` are its value targets `vs`.

        rho = min(ratio, rho_clip)      c = lam * min(ratio, c_clip)
        vs - value = rho * delta + gamma * c * (vs - value)[next step]
        advantage = rho * (delta + gamma * (vs - value)[next step])

    `delta`, the flags, the mask and `next_values` are as in `gae`.
    """
    check.tensor("log_ratios", log_ratios)
    rho_clip = check.number("rho_clip", rho_clip, 0.0, finite=False)
    c_clip = check.number("c_clip", c_clip, 0.0, finite=False)
    steps = Steps(rewards, values, next_values, None, log_ratios, terminated, truncated, mask)
    return _run("vtrace", steps, dim, gamma, lam, rho_clip, c_clip)


def _run(
    op: str,
    given: Steps,
    dim: int,
    gamma: float | Tensor,
    lam: float,
    rho_clip: float,
    c_clip: float,
) -> AdvantagesReturns:
    check.floating("rewards", given.rewards)
    shape, device, ndim = given.rewards.shape, given.rewards.device, given.rewards.ndim
    if ndim == 0:
        raise ValueError("rewards must have a time dimension; got a scalar")
    dim = check.integer("dim", dim, -ndim, ndim - 1) % ndim
    check.floating("values", given.values, shape, device)
    for name, x in (("next_values", given.next_values), ("log_ratios", given.log_ratios)):
        if x is not None:
            check.floating(name, x, shape, device)
    if given.truncated is not None and given.next_values is None:
        raise ValueError("truncated needs next_values: the value of the final observation")
    mask = check.flags("mask", given.mask, shape, device)
    terminated = check.flags("terminated", given.terminated, shape, device, mask)
    truncated = check.flags("truncated", given.truncated, shape, device, mask)
    if isinstance(gamma, Tensor) and gamma.ndim == 0 and check.readable(gamma):
        check.floating("gamma", gamma)
        gamma = gamma.item()  # Moving it to a GPU would wait for the device.
    if isinstance(gamma, Tensor):
        discounts, gamma = _discounts(gamma, given.rewards, dim, mask), 0.0
    else:
        discounts, gamma = None, check.number("gamma", gamma, 0.0, 1.0)
    lam = check.number("lam", lam, 0.0, 1.0)

    numbers = given.rewards, given.values, given.next_values, discounts, given.log_ratios
    dtype = check.result_dtype(given.rewards, given.values, given.next_values, given.log_ratios)
    backend = select(op, BACKENDS, device, dtype)
    inputs: list[Any] = [_constant(x, dtype) for x in numbers] + [terminated, truncated, mask]
    if ndim == 2:
        trace = Trace(dim, gamma, lam, rho_clip, c_clip)
        return AdvantagesReturns(*_scan(backend, Steps(*inputs), trace))

    # Other ranks become [T, B] or [B, T], whichever needs no copy in the usual layouts.
    time = 0 if dim == 0 and ndim > 1 else -1
    others = shape[:dim] + shape[dim + 1 :]
    flat = (shape[dim], math.prod(others)) if time == 0 else (math.prod(others), shape[dim])
    inputs = [x if x is None else x.movedim(dim, time).reshape(flat) for x in inputs]
    results = _scan(backend, Steps(*inputs), Trace(time % 2, gamma, lam, rho_clip, c_clip))
    moved = shape if time == 0 else (*others, shape[dim])
    return AdvantagesReturns(*[x.reshape(moved).movedim(time, dim) for x in results])


def _constant(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if x is None or (x.dtype == dtype and not x.requires_grad and not transformed()):
        return x
    return x.detach().to(dtype)


def _discounts(gamma: Tensor, rewards: Tensor, dim: int, mask: Tensor | None) -> Tensor:
    """`gamma` expanded to the shape of `rewards`."""
    check.floating("gamma", gamma, device=rewards.device if gamma.ndim else None)
    given = list(gamma.shape)
    if gamma.ndim == 1:
        gamma = gamma.view([-1 if axis == dim else 1 for axis in range(rewards.ndim)])
    if gamma.ndim and (
        gamma.ndim != rewards.ndim
        or any(size not in (1, full) for size, full in zip(gamma.shape, rewards.shape, strict=True))
    ):
        raise ValueError(
            f"gamma must be a scalar, [{rewards.shape[dim]}] or shaped like rewards, "
            f"{list(rewards.shape)}; got {given}"
        )
    gamma = gamma.to(rewards.device).expand(rewards.shape)
    if check.readable(gamma) and gamma.numel():
        low, high = torch.aminmax(
            gamma.detach() if mask is None else gamma.detach().where(mask, 0.0)
        )
        if not 0 <= low <= high <= 1:
            raise ValueError(f"gamma must lie in [0, 1]; got values from {low:g} to {high:g}")
    return gamma


def _allocate(steps: Steps, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(steps.rewards), torch.empty_like(steps.rewards)


@opaque("scan", _allocate)
def _scan(backend: str, steps: Steps, trace: Trace) -> tuple[Tensor, Tensor]:
    out = _allocate(steps)
    (reference if backend == "torch" else load(__name__, backend)).scan(steps, trace, *out)
    return out
