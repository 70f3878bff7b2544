"""The C++ kernel that draws actions."""

from collections.abc import Callable

import torch
from torch import Tensor

from rl_engine.ops.actions.layout import ActionLayout, bounds
from rl_engine.ops.native import repeated


def prepared(
    outputs: Tensor,
    layout: ActionLayout,
    log_std: Tensor | None,
    uniform: Tensor | None,
    normal: Tensor | None,
) -> tuple[Callable[[Tensor, Tensor | None], None], tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Returns a function of `(outputs, allowed)`, and the tensors that each call of it fills."""
    rows, discrete, reals = len(outputs), layout.discrete, layout.reals
    choices = outputs.new_empty((rows, discrete), dtype=torch.int64)
    controls = outputs.new_empty((rows, reals))
    draws, logprobs = outputs.new_empty((rows, discrete + reals)), outputs.new_empty(rows)
    kernel = repeated("sample_actions_kernel")
    rest = (
        layout.categories,
        layout.bits,
        reals,
        layout.squash,
        uniform,
        normal,
        bounds(layout, outputs),
        choices if discrete else None,
        controls if reals else None,
        draws,
        logprobs,
    )

    def run(outputs: Tensor, allowed: Tensor | None) -> None:
        kernel(outputs, log_std, allowed, *rest)

    return run, (choices, controls, draws, logprobs)
