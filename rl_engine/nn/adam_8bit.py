"""AdamW with moments of one byte each (Dettmers et al., 2022), through bitsandbytes' kernels.

A moment is stored as indices into a table of 256 fractions, and each block of 256 elements has one
fp32 scale. That is 2.03 bytes for a weight in place of 8.
"""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends import bnb
from rl_engine.errors import require
from rl_engine.ops.adam import prepared_adam, reference
from rl_engine.ops.adam.reference import AdamState, Rates

MIN_ELEMENTS = 4096
"""A smaller tensor keeps fp32 moments."""

_BLOCK = 256  # The kernels have no other size.
# The CPU's kernel makes several fp32 copies of what it is given. A GPU's counts in 32 bits.
_CPU_PIECE, _GPU_PIECE = 1 << 18, 1 << 30


class QuantizedState(NamedTuple):
    """The moments of one parameter. They are flat, and laid out alike on every device."""

    exp_avg_codes: Tensor
    exp_avg_sq_codes: Tensor
    exp_avg_scales: Tensor
    exp_avg_sq_scales: Tensor
    step: Tensor
    """A float32 scalar on the host, since the kernels take it as a number."""

    @classmethod
    def zeros(cls, parameter: Tensor) -> "QuantizedState":
        size = parameter.numel()
        codes = [parameter.new_zeros(size, dtype=torch.uint8) for _ in range(2)]
        scales = [parameter.new_zeros(-(-size // _BLOCK)) for _ in range(2)]
        return cls(codes[0], codes[1], scales[0], scales[1], torch.zeros(()))

    @classmethod
    def of(cls, state: AdamState) -> "QuantizedState":
        """Round fp32 moments."""
        made = cls.zeros(state.exp_avg)._replace(step=state.step.cpu())
        for moment, (codes, scales, table) in zip(state[:2], made._moments(), strict=True):
            found = torch.ops.bitsandbytes.quantize_blockwise(moment.flatten(), table, _BLOCK)
            codes.copy_(found[0])
            scales.copy_(found[1])
        _keep_above_zero(made.exp_avg_sq_codes)
        return made

    def widened(self, shape: torch.Size) -> AdamState:
        """Return the same moments in fp32."""
        mean, square = (
            torch.ops.bitsandbytes.dequantize_blockwise(*moment, _BLOCK, torch.float32).view(shape)
            for moment in self._moments()
        )
        return AdamState(mean, square, self.step)

    def to(self, device: torch.device) -> "QuantizedState":
        return QuantizedState._make([*(x.to(device) for x in self[:-1]), self.step.cpu()])

    def _moments(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        return zip(self[:2], self[2:4], _tables(self.exp_avg_codes.device), strict=True)


def check_installed() -> None:
    require("bitsandbytes", "quantize", "--optimizer adamw-8bit needs bitsandbytes")


@functools.cache
def _functional() -> Any:
    check_installed()  # A checkpoint with 8-bit moments needs it too.
    bnb.preload()
    return importlib.import_module("bitsandbytes.functional")


def suits(parameter: Tensor) -> bool:
    """Return whether a parameter's moments are kept in 8 bits."""
    plain = parameter.dtype == torch.float32 and parameter.is_contiguous()
    return plain and parameter.numel() >= MIN_ELEMENTS


def prepared(
    parameters: Sequence[Tensor], states: Sequence[AdamState | QuantizedState]
) -> Callable[[Sequence[Tensor], Rates], Tensor]:
    """Do what `prepared_adam` does, for moments of which some are in 8 bits."""
    wide = {i: state for i, state in enumerate(states) if isinstance(state, AdamState)}
    step_wide = prepared_adam([parameters[i] for i in wide], [*wide.values()]) if wide else None

    @torch.no_grad()
    def step(gradients: Sequence[Tensor], rates: Rates) -> Tensor:
        norm = reference.total_norm(gradients)
        if not norm.isfinite():
            return norm
        clip = float(rates.max_norm / norm) if norm > rates.max_norm else 1.0
        if step_wide:
            step_wide([gradients[i] * clip for i in wide], rates._replace(max_norm=torch.inf))
        for parameter, gradient, state in zip(parameters, gradients, states, strict=True):
            if isinstance(state, QuantizedState):
                _update(parameter, gradient, state, rates, clip)
        return norm

    return step


def _update(
    parameter: Tensor, gradient: Tensor, state: QuantizedState, rates: Rates, clip: float
) -> None:
    step = int(state.step.add_(1))
    size = _CPU_PIECE if parameter.is_cpu else _GPU_PIECE
    signed, unsigned = _tables(parameter.device)
    flat = gradient.contiguous().view(-1), parameter.detach().view(-1), *state[:2]
    pieces = [x.split(size) for x in flat] + [x.split(size // _BLOCK) for x in state[2:4]]
    for g, p, means, squares, mean_scales, square_scales in zip(*pieces, strict=True):
        _functional().optimizer_update_8bit_blockwise(
            "adam",
            g,
            p,
            means,
            squares,
            beta1=rates.beta1,
            beta2=rates.beta2,
            beta3=0.0,
            alpha=0.0,
            eps=rates.eps,
            step=step,
            lr=rates.lr,
            qmap1=signed,
            qmap2=unsigned,
            absmax1=mean_scales,
            absmax2=square_scales,
            weight_decay=rates.weight_decay if parameter.ndim > 1 else 0.0,
            gnorm_scale=clip,
        )
    _keep_above_zero(state.exp_avg_sq_codes)
    torch.autograd.graph.increment_version(parameter)


def _keep_above_zero(square_codes: Tensor) -> None:
    """Round up the second moments that have been rounded to 0.

    Squares have twice the range, so they reach 0 while the first moment is still there. If the next
    gradient is 0, as for a rare token's embedding or an idle expert, the weight would then move by
    that first moment over `eps`.
    """
    square_codes.clamp_(min=1)


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the fractions that the codes of the first and of the second moment stand for."""
    make = _functional().create_dynamic_map
    return make(signed=True).to(device), make(signed=False).to(device)
