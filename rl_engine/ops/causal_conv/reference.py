"""The PyTorch path, which defines the convolution and its step.

Every back end has these three functions. Inputs are dense in their last dimension, and outputs are
contiguous. Here each segment is laid out behind a copy of the W - 1 inputs before it, so that one
plain convolution serves the whole tree.
"""

import torch
from torch import Tensor
from torch.nn import functional

from rl_engine.ops import state_pool
from rl_engine.ops.causal_conv.arguments import Filter, Gradients, Sequences, count_roots, windows


def forward(inputs: Sequences, taps: Filter, out: Tensor, states: Tensor) -> None:
    sources, places, kept = _layout(inputs, taps)
    rows = _rows(inputs, taps, states.dtype)
    states.copy_(rows.index_select(0, kept).view(states.shape))
    if out.numel():
        total = _convolved(rows.index_select(0, sources), taps).index_select(0, places)
        out.copy_(functional.silu(total) if taps.silu else total)


def backward(
    inputs: Sequences, taps: Filter, d_out: Tensor, d_states: Tensor, gradients: Gradients
) -> None:
    sources, places, kept = _layout(inputs, taps)
    rows, width = _rows(inputs, taps, d_states.dtype), taps.weight.shape[1]
    line, weight = rows.index_select(0, sources), taps.weight.to(rows.dtype)
    length = max(line.shape[0] - width + 1, 0)
    d_total = d_out.to(rows.dtype)
    if taps.silu and length:
        total = _convolved(line, taps).index_select(0, places)
        d_total = torch.ops.aten.silu_backward(d_total, total)
    if gradients.bias is not None:
        gradients.bias.copy_(d_total.sum(0))
    if gradients.weight is not None:
        sums = [(line[j:].index_select(0, places) * d_total).sum(0) for j in range(width)]
        gradients.weight.copy_(torch.stack(sums, 1))
    if gradients.x is None and gradients.initial is None:
        return
    d_total = rows.new_zeros(length, rows.shape[1]).index_copy_(0, places, d_total)
    d_line, d_rows = line.zero_(), rows.zero_()
    for j in range(width):
        d_line[j : j + length].addcmul_(d_total, weight[:, j])
    _add_rows(d_rows, sources, d_line)
    _add_rows(d_rows, kept, d_states.flatten(0, 1))
    tokens = d_out.shape[0]
    if gradients.x is not None:
        gradients.x.copy_(d_rows[:tokens])
    if gradients.initial is not None:
        gradients.initial.copy_(d_rows[tokens:].view(gradients.initial.shape))


def step(x: Tensor, taps: Filter, states: Tensor, slots: Tensor, out: Tensor) -> None:
    def update(old: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([old, x.to(old.dtype)[:, None]], 1)
        total = (window * taps.weight.to(old.dtype).T).sum(1)
        if taps.bias is not None:
            total = total + taps.bias.to(old.dtype)
        return functional.silu(total) if taps.silu else total, window[:, 1:]

    state_pool.advance(states, slots, update, out)


def _layout(inputs: Sequences, taps: Filter) -> list[Tensor]:
    """The row behind each place of the line, where each token's window starts in that line, and
    the rows of the final states."""
    tree, reach = inputs.tree, taps.weight.shape[1] - 1

    def build() -> list[Tensor]:
        before, after = windows(tree, reach)
        sources: list[int] = []
        places: list[int] = []
        for (start, end, _, _), window in zip(tree.segments, before, strict=True):
            if start < end:
                places += range(len(sources), len(sources) + end - start)
                sources += [*window, *range(start, end)]
        kept = [row for segment in inputs.finals for row in after[segment]]
        return [torch.tensor(x, dtype=torch.int64, device="cpu") for x in (sources, places, kept)]

    return tree.cached(("convolution's line", reach, inputs.finals), inputs.x.device, build)


def _rows(inputs: Sequences, taps: Filter, dtype: torch.dtype) -> Tensor:
    """A new tensor with the rows of `x`, and then those of the initial states."""
    x, initial = inputs.x.to(dtype), inputs.initial
    if initial is None:
        initial = x.new_zeros(count_roots(inputs.tree), taps.weight.shape[1] - 1, x.shape[1])
    return torch.cat([x, initial.flatten(0, 1)])


def _convolved(line: Tensor, taps: Filter) -> Tensor:
    weight = taps.weight.to(line.dtype)
    length = line.shape[0] - weight.shape[1] + 1
    total = line[:length] * weight[:, 0]
    for j in range(1, weight.shape[1]):
        total.addcmul_(line[j : j + length], weight[:, j])
    return total if taps.bias is None else total.add_(taps.bias)


def _add_rows(to: Tensor, rows: Tensor, values: Tensor) -> None:
    """`to[rows] += values`, by the operator that adds repeated rows in a fixed order there."""
    if to.is_cpu:
        to.index_add_(0, rows, values)
    else:
        to.index_put_((rows,), values, accumulate=True)
