"""`causal_conv` and `causal_conv_step`: their oracles, inputs and cases."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker, side_by_side
from rl_engine.verify.state_pool import RowByRow, pool
from rl_engine.verify.table import DTYPES, Table


def _filtered(path: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """The result at each row of `path` that has W - 1 rows before it."""
    total = (path.unfold(0, weight.shape[1], 1) * weight).sum(-1)
    total = total if bias is None else total + bias
    return total * total.sigmoid() if activation else total


def oracle(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    parents: Tensor | None = None,
    initial: Tensor | None = None,
    finals: Sequence[int] = (),
    activation: str | None = None,
    dtypes: object = None,
) -> dict[str, Tensor]:
    """Convolves the whole path from its root to the end of each segment."""
    bounds, reach, channels = offsets.tolist(), weight.shape[1] - 1, x.shape[1]
    paths: list[Tensor] = []
    outputs, roots = [x[:0] * weight[:, 0] + (0 if bias is None else bias)], 0
    for i in range(len(bounds) - 1):
        own = x[bounds[i] : bounds[i + 1]]
        if parents is not None and parents[i] >= 0:
            before = paths[int(parents[i])]
        else:
            before = x.new_zeros(reach, channels) if initial is None else initial[roots]
            roots += 1
        paths.append(torch.cat([before, own]))
        if len(own):
            outputs.append(_filtered(paths[i], weight, bias, activation)[-len(own) :])
    none = x[:0] if initial is None else x[:0] + initial.sum()
    states = torch.cat([none, *(paths[i][len(paths[i]) - reach :] for i in finals)])
    return {"out": torch.cat([none, *outputs]), "states": states.view(len(finals), reach, channels)}


def step_oracle(
    row: int,
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    path = torch.cat([state, x[row, None]])
    return _filtered(path, weight, bias, activation)[0], path[1:]


def result_dtypes(inputs: Inputs) -> dict[str, torch.dtype]:
    dtype = inputs["x"].dtype
    return {"out": dtype, "states": torch.promote_types(dtype, torch.float32)}


def _filter_and_inputs(
    make: Maker,
    tokens: int,
    channels: int = 19,
    width: int = 4,
    *,
    keep: Tensor | None = None,
    std: float = 1.0,
    biased: bool = True,
    filter_dtypes: tuple[torch.dtype | None, torch.dtype | None] = (None, None),
    merged: bool = False,
    frozen: Collection[str] = (),
    **options: Any,
) -> Inputs:
    """If `merged`, `x` is a column slice of a wider matrix."""
    x = make.floats(make.normal((tokens, channels), std), keep).requires_grad_("x" not in frozen)
    if merged:
        x = side_by_side(x.new_zeros(tokens, 16), x, leading=1)[1]
    weight = make.floats(make.normal((channels, width), 0.6), dtype=filter_dtypes[0])
    bias = make.floats(make.normal((channels,)), dtype=filter_dtypes[1])
    return {
        "x": x,
        "weight": weight.requires_grad_("weight" not in frozen),
        "bias": bias.requires_grad_("bias" not in frozen) if biased else None,
        **options,
    }


def build(
    make: Maker,
    lengths: Sequence[int] = (6, 1, 0, 2, 1, 5, 0, 2, 3),
    parents: Sequence[int] | None = (-1, 0, 1, 2, 1, 0, -1, 6, 7),
    *,
    started: bool = False,
    **options: Any,
) -> Inputs:
    """Builds segments of `lengths`. If `started`, the roots have initial states."""
    inputs = _filter_and_inputs(make, sum(lengths), **options)
    if started:
        channels, width = inputs["weight"].shape
        roots = len(lengths) if parents is None else list(parents).count(-1)
        initial = make.floats(make.normal((roots, width - 1, channels)), dtype=torch.float32)
        inputs["initial"] = initial.requires_grad_("initial" not in options.get("frozen", ()))
    return inputs | {
        "offsets": torch.tensor([0, *accumulate(lengths)]),
        "parents": None if parents is None else torch.tensor(parents, dtype=torch.int64),
    }


def build_step(
    make: Maker,
    rows: int = 3,
    channels: int = 19,
    width: int = 4,
    *,
    capacity: int | None = None,
    padding: Sequence[int] = (),
    **options: Any,
) -> Inputs:
    """The inputs of a padding row are NaN."""
    cache, real = pool(make, rows, (width - 1, channels), capacity, padding)
    return _filter_and_inputs(make, rows, channels, width, keep=real, **options) | cache


FP32, BF16, FP16, FP64 = DTYPES
SILU: Inputs = {"activation": "silu"}
WITH_STATES: Inputs = {"started": True, "finals": (3, 6, 0, 3, 8, 2, 7), **SILU}

CAUSAL_CONV = Table(
    "causal_conv", build, Against(oracle, dtypes=result_dtypes, cancels=True), native_on_gpu=False
)
CAUSAL_CONV_STEP = Table(
    "causal_conv_step", build_step, RowByRow(step_oracle, like="x"), writes=("states",)
)

for add, usual in (
    (CAUSAL_CONV.add, WITH_STATES),
    (CAUSAL_CONV_STEP.add, {"padding": [1], **SILU}),
):
    add("defaults", tag="quick")
    add("every_option", tag="quick", channels=40, merged=True, **usual)
    add("no_bias", [FP32, BF16], biased=False, **usual)
    add("fp32_filter", [BF16, FP16], filter_dtypes=(FP32, FP32), **usual)
    add("narrow_filter", [FP32], filter_dtypes=(BF16, FP16), **usual)
    add("spread", [FP32, BF16], std=40.0, **usual)
    for width in (1, 2, 3, 5, 8):
        add(f"width_{width}", [FP32, BF16], width=width, **usual)
    for channels in (1, 8, 17, 1100):
        add(f"channels_{channels}", [FP32, BF16], channels=channels, **usual)

add = CAUSAL_CONV.add
add("no_parents", [FP32], parents=None, **WITH_STATES)
add("finals_from_zeros", [FP32], finals=[6, 7, 4], **SILU)
add("no_finals", [FP32], started=True)
add("only_states_are_used", [FP32], unused=("out",), **WITH_STATES)
add("states_are_unused", [FP32], unused=("states",), **WITH_STATES)
for name in ("x", "weight", "bias", "initial"):
    add(f"{name}_frozen", [FP32], frozen=[name], **WITH_STATES)
add("only_the_filter_trains", [FP32], frozen=["x", "initial"], **WITH_STATES)
add("filter_frozen", [FP32], frozen=["weight", "bias"], **WITH_STATES)
add("no_gradients", [FP32], frozen=["x", "weight", "bias", "initial"], **WITH_STATES)
add("long_segments", [FP32, BF16], lengths=(129, 64, 66), parents=(-1, 0, 0), finals=[0], **SILU)
add("chain_of_single_tokens", [FP32], lengths=[1] * 40, parents=range(-1, 39), **WITH_STATES)
add("wide_fan", [FP32, BF16], lengths=[2, *[1] * 40], parents=[-1, *[0] * 40], **WITH_STATES)
add("empty_segments_alone", [FP32], lengths=[0] * 9, **WITH_STATES)
add("no_segments", [FP32], lengths=(), parents=())
GROUP: Inputs = {"lengths": (700, *[150] * 8), "parents": (-1, *[0] * 8), "channels": 1536}
add("real_size", [FP32, BF16], tag="heavy", **GROUP, **WITH_STATES)
for layout in (*LAYOUTS, "mixed"):
    add(layout, [FP32, BF16], layout=layout, **WITH_STATES)
add("expanded", [FP32], layout={"x": "expanded", "initial": "expanded"}, **WITH_STATES)

add = CAUSAL_CONV_STEP.add
add("width_19", [FP32], width=19)
add("real_size", [FP32, BF16], tag="heavy", rows=64, channels=6144, merged=True, **SILU)
add("every_kind_of_padding", [FP32, FP64], rows=9, padding=range(1, 8))
add("only_padding", [FP32, FP64], padding=range(3))
add("full_pool", [FP32], capacity=3)
add("empty_pool", [FP32], capacity=0)
add("no_rows", [FP32], rows=0)
for layout in LAYOUTS:
    add(layout, [FP32, BF16], layout=dict.fromkeys(("x", "weight", "bias", "slots"), layout))
add("misaligned_states", [FP32], channels=24, layout={"states": "misaligned"})
