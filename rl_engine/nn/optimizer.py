"""The optimiser step: check the gradient, clip it, set the learning rate, run fused AdamW."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rl_engine.errors import UserError


class NonFiniteGradientError(UserError):
    """The gradient held NaN or infinity. The weights and the optimiser were left as they were."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A linear warm-up to `peak`, then a decay that arrives at its floor just after `horizon`."""

    peak: float
    horizon: int
    warmup_steps: int = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    final_fraction: float = 0.0

    def __call__(self, step: int) -> float:
        """The learning rate of `step`, counted from 1. No step within the horizon gets 0."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.decay == "constant":
            return self.peak
        done = min((step - 1 - self.warmup_steps) / max(self.horizon - self.warmup_steps, 1), 1.0)
        left = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.peak * (self.final_fraction + (1 - self.final_fraction) * left)


class Optimizer:
    """AdamW over the trainable ones of `named_parameters`. Only matrices get weight decay."""

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, torch.nn.Parameter]],
        schedule: Schedule,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        self._parameters = {name: p for name, p in named_parameters if p.requires_grad}
        if not self._parameters:
            raise UserError("there is nothing to train: no parameter has requires_grad=True")
        self._schedule = schedule
        self._max_grad_norm = max_grad_norm
        self._steps = 0
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self._parameters.values() if p.ndim >= 2]},
            {"params": [p for p in self._parameters.values() if p.ndim < 2], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(
            groups, lr=schedule.peak, betas=betas, eps=eps, weight_decay=weight_decay, fused=True
        )
        self._adamw.zero_grad()

    @contextmanager
    def accumulating(self, *, several: bool) -> Iterator[None]:
        """Surrounds the backward passes of one step, which start from no gradient.

        For `several` passes on the CPU, the gradients are allocated together first. Born one by
        one among activations, they would split the heap for later passes and raise its peak.
        """
        self._adamw.zero_grad()
        fresh = self._reserve_moments() if self._steps == 0 else []
        blank = [
            (p, torch.zeros_like(p)) for p in self._parameters.values() if several and p.is_cpu
        ]
        versions = [zeros._version for _, zeros in blank]
        for parameter, zeros in blank:
            parameter.grad = zeros
        try:
            yield
        finally:
            for (parameter, zeros), version in zip(blank, versions, strict=True):
                if parameter.grad is zeros and zeros._version == version:
                    parameter.grad = None  # It took no part, so AdamW must pass over it.
            for parameter in fresh:
                if parameter.grad is None:
                    del self._adamw.state[parameter]

    def step(self) -> dict[str, float]:
        """Apply the gradients and free them. Returns `lr`, and `grad_norm` before clipping."""
        try:
            norm = self._clip()
            lr = self._schedule(self._steps + 1)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
            self._steps += 1
        finally:
            self._adamw.zero_grad()
        return {"grad_norm": norm, "lr": lr}

    def state_dict(self) -> dict[str, Any]:
        """Moments go by parameter name; a parameter that never had a gradient has none."""
        state = self._adamw.state
        moments = {name: state[p] for name, p in self._parameters.items() if p in state}
        return {"steps": self._steps, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the tensors of `state` where they are already on the right device."""
        if unknown := state["moments"].keys() - self._parameters.keys():
            raise UserError(f"the checkpoint trains {min(unknown)}, which is frozen or absent here")
        self._steps = state["steps"]
        self._adamw.state.clear()
        for name, moments in state["moments"].items():
            p = self._parameters[name]
            # The fused kernel walks raw memory, so each moment needs its parameter's layout.
            self._adamw.state[p] = {key: _laid_out_like(p, value) for key, value in moments.items()}

    def _reserve_moments(self) -> list[torch.nn.Parameter]:
        """Left to AdamW, the CPU's moments would fill the memory that the first backward pass has
        just freed, and the second would have to fault in as much again."""
        fresh = [p for p in self._parameters.values() if p.is_cpu and p not in self._adamw.state]
        for p in fresh:
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[p] = {"step": p.new_zeros((), dtype=torch.float32), **moments}
        return fresh

    def _clip(self) -> float:
        grads = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        norm = _norm(list(grads.values()))
        if not math.isfinite(norm):
            bad = [name for name, grad in grads.items() if not grad.isfinite().all()]
            where = f"in {bad[0]}" if bad else "its norm overflows"
            more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
            raise NonFiniteGradientError(
                f"the gradient of step {self._steps + 1} is not finite ({where}{more}), so it was "
                "not applied. Lower the learning rate, or check the scale of the rewards and loss"
            )
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            torch._foreach_mul_(list(grads.values()), self._max_grad_norm / norm)
        return norm


def _norm(grads: list[torch.Tensor]) -> float:
    # The CPU adds a tensor's squares in one fp32 run, and is 1% short on a large embedding.
    parts = [
        torch.linalg.vector_norm(grad, dim=-1).double() if grad.is_cpu and grad.ndim > 1 else grad
        for grad in grads
    ]
    return float(torch.nn.utils.get_total_norm(parts))


def _laid_out_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if value.shape != parameter.shape or value.stride() == parameter.stride():
        return value.to(parameter.device)
    return torch.empty_like(parameter).copy_(value)
