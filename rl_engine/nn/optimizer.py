"""Updates weights: the learning rate's schedule, gradient clipping, AdamW and target networks."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nn import adam_8bit
from rl_engine.nn.adam_8bit import QuantizedState
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.ops import checks as check
from rl_engine.ops.adam import check_rates, prepared_adam, reference
from rl_engine.ops.adam.reference import AdamState, Rates

_Step = Callable[[Sequence[Tensor], Rates], Tensor]
_BIAS_OR_NORM_SCALE = re.compile(
    r"(^|[._])bias(es)?(_\w+)?$|norm\d*(\.modules_to_save\.\w+)?\.weight$"
)


class NonFiniteGradientError(UserError):
    """The gradient held NaN or infinity. The weights and the optimiser were left as they were."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A learning rate that warms up linearly to `peak`, and then decays.

    It reaches `final_fraction` of the peak just after `horizon` steps.
    """

    peak: float
    horizon: int
    warmup_steps: int = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    final_fraction: float = 0.0

    def __call__(self, step: int) -> float:
        """Return the learning rate of `step`, counted from 1. It is above 0 within the horizon."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.decay == "constant":
            return self.peak
        done = min((step - 1 - self.warmup_steps) / max(self.horizon - self.warmup_steps, 1), 1.0)
        left = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.peak * (self.final_fraction + (1 - self.final_fraction) * left)


def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the `.grad`s down to a joint norm of `max_norm`, and return their norm before that.

    A norm that is not finite is returned, and the gradients are left as they are.
    """
    max_norm = check.number("max_norm", max_norm, 0.0, finite=False)
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = [p.grad for p in given if p.grad is not None]
    with torch.no_grad():
        norm = reference.total_norm(gradients)
        reference.clip(gradients, norm, max_norm)
    return norm


@fast_paths_skip("minimize", "_descend", "_apply")
class Optimizer:
    """AdamW over the trainable ones of `named_parameters`. Only matrices get weight decay.

    One that is named as a bias or a norm's scale gets none, such as the stacked biases of experts.

    With `moment_bits=8`, all but small tensors keep their moments in one byte each. That needs
    bitsandbytes, and each step then waits for a GPU.
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, torch.nn.Parameter]],
        schedule: Schedule,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        moment_bits: Literal[32, 8] = 32,
    ) -> None:
        if moment_bits not in (32, 8):
            raise ValueError(f"moment_bits must be 32 or 8; got {moment_bits!r}")
        self._quantizes = moment_bits == 8
        if self._quantizes:
            adam_8bit.check_installed()
        self._parameters = {name: p for name, p in named_parameters if p.requires_grad}
        if not self._parameters:
            raise UserError("there is nothing to train: no parameter has requires_grad=True")
        self._schedule = schedule
        self._rates = check_rates(schedule.peak, betas, eps, weight_decay, max_grad_norm)
        self._steps = 0
        self._states: dict[str, AdamState | QuantizedState] = {}
        self._prepared: tuple[list[str], _Step] | None = None
        self._buffered: _Step | None = None
        self._free_gradients()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the prepared steps, with which a copy would update the original's weights."""
        return {**self.__dict__, "_prepared": None, "_buffered": None}

    @contextmanager
    def _accumulating(self, *, several: bool) -> Iterator[None]:
        """Wrap the backward passes of one step, which start from no gradient.

        For `several` passes on the CPU, the gradients are first allocated together. Allocated one
        by one among the activations, they would fragment the heap and raise its peak.
        """
        self._free_gradients()
        blank = [
            (p, torch.zeros_like(p)) for p in self._parameters.values() if p.is_cpu and several
        ]
        versions = [zeros._version for _, zeros in blank]
        for parameter, zeros in blank:
            parameter.grad = zeros
        try:
            yield
        finally:
            for (parameter, zeros), version in zip(blank, versions, strict=True):
                if parameter.grad is zeros and zeros._version == version:
                    parameter.grad = None  # It got no gradient, so AdamW must skip it.

    @contextmanager
    def _reserving(self) -> Iterator[None]:
        """Allocate the moments before the first step's backward passes, which the block runs.

        That step then needs as much memory as any other, and `step` itself allocates little. On the
        CPU, later moments would also fill the memory that backward has just freed, and the next
        backward pass would have to fault in as much again.
        """
        fresh = self._reserve(self._parameters) if self._steps == 0 else []
        try:
            yield
            self._reserve(filter(self._has_gradient, self._parameters))  # A first one may be late.
        finally:
            for name in fresh:
                if not (self._has_gradient(name) or self._steps):
                    self._states.pop(name, None)

    def _has_gradient(self, name: str) -> bool:
        return self._parameters[name].grad is not None

    def step(self) -> dict[str, float]:
        """Apply the gradients and free them. Returns `lr`, and `grad_norm` before clipping."""
        gradients = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        self._free_gradients()
        lr = self._schedule(self._steps + 1)
        norm = float(self._apply(list(gradients), list(gradients.values()), lr))
        if not math.isfinite(norm):
            bad = [name for name, grad in gradients.items() if not grad.isfinite().all()]
            where = f"in {bad[0]}" if bad else "its norm overflows"
            more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
            raise NonFiniteGradientError(
                f"the gradient of step {self._steps + 1} is not finite ({where}{more}), so it was "
                "not applied. Lower the learning rate, or check the scale of the rewards and loss"
            )
        self._steps += 1
        return {"grad_norm": norm, "lr": lr}

    def minimize(self, loss: Tensor, *, lr: float | None = None) -> Tensor:
        """Run a backward pass and a step, at `lr` or the schedule's rate. It never waits for a GPU.

        Returns the gradient's norm before clipping. If that is not finite, no weight has changed.
        """
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        gradients = {name: g for name, g in zip(trained, found, strict=True) if g is not None}
        self._steps += 1
        lr = self._schedule(self._steps) if lr is None else lr
        return self._apply(list(gradients), list(gradients.values()), lr)

    def _descend(self, gradients: list[Tensor], lr: float) -> Tensor:
        """Take the step of `minimize`, given a gradient for every parameter."""
        self._steps += 1
        return self._apply(list(self._parameters), gradients, lr)

    def _follow(self, gradients: list[Tensor], lr: float) -> float:
        """Take the step of `_descend` for a fused update, whose gradients keep their buffers."""
        self._steps += 1
        if self._buffered is None:
            self._buffered = self._prepare(list(self._parameters), buffered=True)
        return self._buffered(gradients, Rates(lr, *self._rates[1:])).item()

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, and the moments of the stepped parameters by name."""
        moments = {name: state._asdict() for name, state in self._states.items() if state.step}
        return {"steps": self._steps, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`. Its tensors that are already on the right device are not copied."""
        if unknown := state["moments"].keys() - self._parameters.keys():
            raise UserError(f"the checkpoint trains {min(unknown)}, which is frozen or absent here")
        self._steps, self._states = state["steps"], {}
        self._prepared = self._buffered = None
        for name, moments in state["moments"].items():
            self._states[name] = self._restored(self._parameters[name], moments)

    def _restored(self, p: Tensor, moments: Mapping[str, Tensor]) -> AdamState | QuantizedState:
        """Return saved moments on the parameter's device, in as many bits as it now has."""
        state = AdamState(**moments) if "exp_avg" in moments else QuantizedState(**moments)
        if self._quantizes and adam_8bit.suits(p):
            return (QuantizedState.of(state) if isinstance(state, AdamState) else state).to(
                p.device
            )
        if isinstance(state, QuantizedState):
            state = state.widened(p.shape)
        return AdamState(*(_laid_out_like(p, x) for x in state))

    def _apply(self, names: list[str], gradients: list[Tensor], lr: float) -> Tensor:
        if not names:
            return torch.zeros(())
        if self._prepared is None or self._prepared[0] != names:
            self._prepared = names, self._prepare(names)
        return self._prepared[1](gradients, Rates(lr, *self._rates[1:]))

    def _prepare(self, names: list[str], *, buffered: bool = False) -> _Step:
        self._reserve(names)
        parameters = [self._parameters[name] for name in names]
        states: list[Any] = [self._states[name] for name in names]
        spared = {
            i
            for i, (name, p) in enumerate(zip(names, parameters, strict=True))
            if self._rates.weight_decay and p.ndim > 1 and _BIAS_OR_NORM_SCALE.search(name)
        }
        if spared:
            prepare = adam_8bit.prepared if self._quantizes else prepared_adam
            return partial(_step_sparing, spared, prepare, parameters, states)
        if self._quantizes:
            return adam_8bit.prepared(parameters, states)
        return prepared_adam(parameters, states, buffered=buffered)

    def _reserve(self, names: Iterable[str]) -> list[str]:
        fresh = [name for name in names if name not in self._states]
        self._states.update({name: self._zeros(self._parameters[name]) for name in fresh})
        return fresh

    def _zeros(self, p: Tensor) -> AdamState | QuantizedState:
        return (QuantizedState if self._quantizes and adam_8bit.suits(p) else AdamState).zeros(p)

    def _free_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _step_sparing(
    spared: set[int],
    prepare: Callable[[list[Tensor], list[Any]], _Step],
    parameters: Sequence[Tensor],
    states: Sequence[AdamState | QuantizedState],
    gradients: Sequence[Tensor],
    rates: Rates,
) -> Tensor:
    """Take a step in which the kernels see the `spared` parameters as vectors, which do not decay.

    The views are made for each step, since a parameter may have been given other memory.
    """

    def flat(x: Tensor) -> Tensor:
        return x.detach().as_strided((x.numel(),), (1,))

    parameters, states, gradients = list(parameters), list(states), list(gradients)
    for i in spared:
        gradients[i] = flat(_laid_out_like(parameters[i], gradients[i]))
        parameters[i] = flat(parameters[i])
        if isinstance(state := states[i], AdamState):
            states[i] = AdamState(flat(state.exp_avg), flat(state.exp_avg_sq), state.step)
    return prepare(parameters, states)(gradients, rates)


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Return `value` with the parameter's device and strides, as the kernels need."""
    if value.shape != parameter.shape or value.stride() == parameter.stride():
        return value.to(parameter.device)
    return torch.empty_like(parameter).copy_(value)


Weights = nn.Module | Iterable[Tensor]


@torch.no_grad()
def soft_update(target: Weights, source: Weights, tau: float) -> None:
    """Move a target network towards its source: `target += tau * (source - target)`.

    They are two modules or two lists of tensors. A module's buffers, such as batch norm's
    statistics, are copied.
    """
    tau = check.number("tau", tau, 0.0, 1.0)
    if isinstance(target, nn.Module) and isinstance(source, nn.Module):
        soft_update(target.parameters(), source.parameters(), tau)
        soft_update(target.buffers(), source.buffers(), 1.0)
        return
    targets, sources = (
        list(x.parameters() if isinstance(x, nn.Module) else x) for x in (target, source)
    )
    shapes = [[tuple(x.shape) for x in side] for side in (targets, sources)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"target and source must have the same shapes; got {shapes[0]} and {shapes[1]}"
        )
    polyak_update(targets, sources, tau)


def hard_update(target: Weights, source: Weights) -> None:
    """Copy the weights of `source` into `target`."""
    soft_update(target, source, 1.0)


def polyak_update(targets: list[Tensor], sources: list[Tensor], tau: float) -> None:
    """Run `soft_update` without its checks. Gradients must already be off."""
    if targets and tau == 1:
        torch._foreach_copy_(targets, sources)
    elif targets:
        torch._foreach_lerp_(targets, sources, tau)
