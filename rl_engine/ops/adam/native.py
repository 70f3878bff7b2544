"""The C++ kernel for clipping and AdamW."""

from collections.abc import Callable, Sequence

from torch import Tensor

from rl_engine.ops.adam.reference import AdamState, Rates
from rl_engine.ops.native import kernels, repeated


def step(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    states: Sequence[AdamState],
    rates: Rates,
) -> Tensor:
    norm = parameters[0].new_empty(())
    gradients = [g.contiguous() for g in gradients]
    kernels.adam_kernel.default._op(parameters, gradients, *zip(*states, strict=True), *rates, norm)
    return norm


def prepared(
    parameters: Sequence[Tensor], states: Sequence[AdamState]
) -> Callable[[Sequence[Tensor], Rates], Tensor]:
    """Prepares `step` for contiguous gradients in reused buffers. Each call overwrites the norm."""
    kernel, norm = repeated("adam_kernel"), parameters[0].new_empty(())
    means, squares, steps = zip(*states, strict=True)

    def run(gradients: Sequence[Tensor], rates: Rates) -> Tensor:
        kernel(parameters, gradients, means, squares, steps, *rates, norm)
        return norm

    return run
