"""A GRU's recurrence over whole sequences, as one node of the autograd graph.

The inputs' share of the gates is made for all steps at once, by whatever comes before, and so are
the gates' slopes and the weight's gradient. That leaves one product and a few small ops a step.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine.ops.derivatives import guard, refuse_second_order, refuse_transforms

_NAME = "The agents' GRU"


class GRU(nn.Module):
    """`torch.nn.GRUCell` without its input layer."""

    def __init__(self, size: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(size)
        self.weight = nn.Parameter(torch.empty(3 * size, size).uniform_(-bound, bound))
        # Of the candidate alone: those of the other two gates would repeat the input layer's.
        self.bias = nn.Parameter(torch.empty(size).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """The states `[L, M, H]` that follow `state [M, H]`, which gets no gradient.

        `inputs [L, M, 3H]` feed the reset gate, the update gate and the candidate. The state is
        cleared before each step that `starts [L, M]` marks.
        """
        kept = (~starts)[..., None].to(inputs.dtype)
        trained = inputs, self.weight, self.bias
        refuse_transforms(_NAME, *trained)
        return guard(_Scan.apply(*trained, state.detach(), kept), *trained, first_order=_NAME)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, state: Tensor, kept: Tensor
    ) -> Tensor:
        size, transposed = len(bias), weight.T
        gates = inputs.clone(memory_format=torch.contiguous_format)
        gates[..., 2 * size :] = bias
        before, candidates, after = (inputs.new_empty(len(inputs), *state.shape) for _ in range(3))
        given = inputs[..., 2 * size :], kept, before, candidates, after
        parts = gates, gates[..., : 2 * size], *gates.split(size, 2), *given
        for every, both, reset, update, recalled, x, keep, old, new, out in zip(
            *(part.unbind() for part in parts), strict=True
        ):
            every.addmm_(torch.mul(state, keep, out=old), transposed)
            both.sigmoid_()
            torch.addcmul(x, reset, recalled, out=new).tanh_()
            state = torch.lerp(new, old, update, out=out)
        ctx.save_for_backward(weight, gates, before, candidates, kept)
        return after

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(_NAME, upstream)
        weight, gates, before, candidates, kept = ctx.saved_tensors
        size = weight.shape[1]
        reset, update, recalled = gates.split(size, 2)
        # The slope of each new state in what enters its gates. The loop makes them gradients.
        slopes = torch.empty_like(gates)
        to_reset, to_update, to_recalled = slopes.split(size, 2)
        share = 1 - update
        to_candidate = torch.ops.aten.tanh_backward(share, candidates)
        torch.mul(to_candidate, reset, out=to_recalled)
        torch.mul(to_recalled, recalled, out=to_reset).addcmul_(to_reset, reset, value=-1)
        torch.sub(before, candidates, out=to_update).mul_(share.mul_(update))

        totals = upstream.clone(memory_format=torch.contiguous_format)
        steps, by_gate = totals.unbind(), slopes.unflatten(2, (3, size))
        parts = steps, totals[:, :, None], slopes, by_gate, update, kept
        rows = list(zip(*parts, strict=True))
        for t in reversed(range(len(rows))):
            total, column, slope, each, carried, keep = rows[t]
            each.mul_(column)
            if t:
                steps[t - 1].addcmul_((total * carried).addmm_(slope, weight), keep)
        d_weight, d_bias = slopes.flatten(0, 1).T @ before.flatten(0, 1), to_recalled.sum((0, 1))
        torch.mul(to_candidate, totals, out=to_recalled)
        return slopes, d_weight, d_bias, None, None
