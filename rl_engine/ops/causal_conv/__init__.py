"""The short depthwise convolution of recurrent layers, over a tree of segments, and its step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.causal_conv.arguments import Filter
from rl_engine.ops.causal_conv.autograd import Convolution, forward, kernels
from rl_engine.ops.derivatives import guard, refuse_transforms, transformed, wants_gradient
from rl_engine.ops.dispatch import opaque
from rl_engine.ops.recurrent import OutputStates, checked_segments
from rl_engine.ops.state_pool import checked_slots
from rl_engine.ops.strides import dense_last, empty

BACKENDS = ("native", "triton", "torch")
GPU_BACKENDS = ("triton", "torch")  # over a tree
TRITON_WIDTH = 8  # There Triton keeps the filter and its gradient in registers.


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    *,
    parents: Tensor | None = None,
    initial: Tensor | None = None,
    finals: Sequence[int] = (),
    activation: str | None = None,
) -> OutputStates:
    """Convolves each channel of packed `x` `[N, C]` with its row of `weight` `[C, W]`.

    The last column of `weight` meets the token itself, and the others meet its W - 1 nearest
    ancestors in the tree that `offsets` and `parents` describe, as in `attention`. Then `bias`
    `[C]` is added, and `activation` is applied, which is None or "silu". `out` has `x`'s dtype.

    A state is the last W - 1 inputs in fp32, oldest first. The roots, in order, start from
    `initial` `[roots, W - 1, C]`, or from zeros. `states` `[len(finals), W - 1, C]` are those at
    the end of the segments that `finals` names. Both are differentiable. The backward pass keeps
    only the inputs.
    """
    taps, wide = _checked(x, weight, bias, activation)
    segments = checked_segments(offsets, parents, finals)
    if initial is not None:
        check.floating("initial", initial, None, x.device)
        channels, width = weight.shape
        if initial.shape[1:] != (width - 1, channels):
            raise ValueError(
                f"initial must have shape [roots, {width - 1}, {channels}]; "
                f"got {list(initial.shape)}"
            )
    refuse_transforms("causal_conv", x, weight, bias, initial)
    order, dtype = BACKENDS if x.is_cpu else GPU_BACKENDS, check.kernel_dtype(x, weight, bias)
    too_wide = (("triton", f"takes filters of up to {TRITON_WIDTH} columns"),)
    refusals = too_wide if weight.shape[1] > TRITON_WIDTH else ()
    backend = select("causal_conv", order, x.device, dtype, refusals)
    start = None if initial is None else initial.to(wide)
    if not wants_gradient(x, weight, bias, initial):
        return OutputStates(*forward(backend, x, taps, start, segments))
    results = Convolution.apply(x, *taps[:2], start, *segments, taps.silu, backend)
    inputs = x, weight, bias, initial
    return OutputStates(*[guard(y, *inputs, first_order="causal_conv") for y in results])


def causal_conv_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    slots: Tensor,
    *,
    activation: str | None = None,
) -> Tensor:
    """`causal_conv` for one new token in each row of `x` `[R, C]`. It updates `states[slots]`.

    `states` `[S, W - 1, C]` is fp32 and contiguous. `slots` `[R]` are distinct, int64 and on the
    device. A row whose slot is not in `[0, S)` touches no state, and its result is 0. There is no
    gradient.
    """
    taps, wide = _checked(x, weight, bias, activation)
    channels, width = weight.shape
    slots = checked_slots(states, slots, x, (width - 1, channels), wide)
    is_transformed = transformed()
    if is_transformed or wants_gradient(x, weight, bias):
        x, states = x.detach(), states.detach()
        bias = None if taps.bias is None else taps.bias.detach()
        taps = Filter(taps.weight.detach(), bias, taps.silu)
    order = ("torch",) if is_transformed else BACKENDS
    backend = select(
        "causal_conv_step", order, x.device, wide if wide == torch.float64 else x.dtype
    )
    return _step(backend, x, taps, states, slots)[0]


def _checked(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Filter, torch.dtype]:
    """The filter, and the dtype of a state."""
    check.floating("x", x)
    shape, device = x.shape, x.device
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"x must have shape [tokens, C] with C >= 1; got {list(shape)}")
    check.floating("weight", weight, None, device)
    channels, shape = shape[1], weight.shape
    if len(shape) != 2 or shape[0] != channels or shape[1] == 0:
        raise ValueError(f"weight must have shape [{channels}, W] with W >= 1; got {list(shape)}")
    if bias is not None:
        check.floating("bias", bias, (channels,), device)
        bias = bias.contiguous()
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu'; got {activation!r}")
    taps = Filter(weight.contiguous(), bias, activation is not None)
    return taps, check.result_dtype(x, weight, bias)


@opaque("causal_conv_step", lambda x, *_: (empty(x),), writes="states")
def _step(backend: str, x: Tensor, taps: Filter, states: Tensor, slots: Tensor) -> tuple[Tensor]:
    out = empty(x)
    if out.numel():
        kernels(backend).step(dense_last(x), taps, states, slots, out)
        if backend != "torch":
            torch.autograd.graph.increment_version(states)  # as any write in place does
    return (out,)
