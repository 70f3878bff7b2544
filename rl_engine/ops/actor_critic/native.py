"""The C++ actor-critic loss, which forms its gradients as it goes."""

from typing import Any

import torch
from torch import Tensor

from rl_engine.ops.actions.layout import ActionLayout
from rl_engine.ops.actor_critic import reference
from rl_engine.ops.actor_critic.terms import STATS, Coefficients, Targets
from rl_engine.ops.derivatives import backward_is_transformed, differentiable_gradients
from rl_engine.ops.native import kernels


def loss(
    outputs: Tensor,
    log_std: Tensor | None,
    values: Tensor | None,
    allowed: Tensor | None,
    layout: ActionLayout,
    targets: Targets,
    c: Coefficients,
) -> tuple[Tensor, Tensor]:
    stats = outputs.new_empty(len(STATS))
    return _Loss.apply(outputs, log_std, values, (allowed, layout, targets, c, stats)), stats


class PreparedLoss:
    """Computes the loss and its gradients without autograd, from buffers that are reused."""

    def __init__(
        self,
        outputs: Tensor,
        log_std: Tensor | None,
        values: Tensor | None,
        layout: ActionLayout,
        c: Coefficients,
        *,
        d_outputs: Tensor,
    ) -> None:
        self.d_log_std = outputs.new_zeros(layout.reals)
        self.d_values = outputs.new_zeros(len(outputs))
        self._numbers = numbers = outputs.new_empty(1 + len(STATS))
        self._kernel = kernels.actor_critic_kernel.default._op
        self._first = outputs, log_std
        self._middle = layout.categories, layout.bits, layout.reals, layout.squash, values
        self._last = *c, numbers[:1], numbers[1:], d_outputs, self.d_log_std, self.d_values

    def __call__(self, allowed: Tensor | None, *targets: Tensor | None) -> list[float]:
        """The loss, then its stats."""
        self._kernel(*self._first, allowed, *self._middle, *targets, *self._last)
        return self._numbers.tolist()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, log_std: Tensor | None, values: Tensor | None, rest: Any
    ) -> Tensor:
        allowed, layout, targets, c, stats = ctx.rest = rest
        total = outputs.new_empty(())
        ctx.gradients = gradients = (
            outputs.new_empty(outputs.shape),
            None if log_std is None else log_std.new_empty(log_std.shape),
            None if values is None else values.new_empty(values.shape),
        )
        kernels.actor_critic_kernel.default._op(
            outputs,
            log_std,
            allowed,
            layout.categories,
            layout.bits,
            layout.reals,
            layout.squash,
            values,
            *targets,
            *c,
            total,
            stats,
            *gradients,
        )
        ctx.save_for_backward(outputs, log_std, values)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if backward_is_transformed(upstream):

            def define(outputs: Tensor, log_std: Tensor | None, values: Tensor | None) -> Tensor:
                return reference.loss(outputs, log_std, values, *ctx.rest[:-1])[0]

            return *differentiable_gradients(define, ctx.saved_tensors, upstream), None
        return *[d if d is None else d * upstream for d in ctx.gradients], None
