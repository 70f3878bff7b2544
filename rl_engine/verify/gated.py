"""`gated_activation`: its oracle, inputs and cases."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker, side_by_side
from rl_engine.verify.table import DTYPES, Table


def oracle(
    gate: Tensor, up: Tensor, activation: str = "silu", dtypes: object = None
) -> dict[str, Tensor]:
    if activation == "silu":
        share = gate.sigmoid()
    elif activation == "gelu_tanh":
        inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        share = (2 * inner).sigmoid()  # (1 + tanh) / 2, without its cancellation
    else:
        share = (-gate / math.sqrt(2)).erfc() / 2
    return {"out": gate * share * up}


def result_dtypes(inputs: Inputs) -> dict[str, torch.dtype]:
    return {"out": torch.promote_types(inputs["gate"].dtype, inputs["up"].dtype)}


def build(
    make: Maker,
    shape: Sequence[int] = (2, 3, 67),
    *,
    std: float = 1.5,
    shift: float = 0.0,
    merged: bool = False,
    up_dtype: torch.dtype | None = None,
    frozen: Collection[str] = (),
    **options: Any,
) -> Inputs:
    """Builds gates of `shape` around `shift`. If `merged`, `up` is beside them in one matrix."""
    gate = make.floats(make.normal(shape, std) + shift).requires_grad_("gate" not in frozen)
    up = make.floats(make.normal(shape), dtype=up_dtype).requires_grad_("up" not in frozen)
    if merged:
        gate, up = side_by_side(gate, up, leading=len(shape) - 1)
    return {"gate": gate, "up": up, **options}


FP32, BF16, FP16, FP64 = DTYPES
WIDE_RANGE = (FP32, BF16, FP64)

JUDGE = Against(oracle, dtypes=result_dtypes)
GATED_ACTIVATION = Table("gated_activation", build, JUDGE)
add = GATED_ACTIVATION.add

add("defaults")
for name in ("gelu", "gelu_tanh", "silu"):
    add(name, tag="quick", shape=(2, 3, 67), merged=True, activation=name)
    add(f"{name}_spread", shape=(3, 264), std=8.0, exact_zeros=False, activation=name)
    add(f"{name}_at_0", [FP32], std=0.0, activation=name)
    add(f"{name}_tiny", WIDE_RANGE, std=1e-20, activation=name)
    for side, shift in (("above", 1e30), ("below", -1e30)):
        options: Inputs = {"std": 1e29, "shift": shift, "activation": name}
        add(f"{name}_far_{side}_0", WIDE_RANGE, exact_zeros=False, **options)
add("gate_frozen", frozen=["gate"])
add("up_frozen", frozen=["up"])
add("no_gradients", [FP32], frozen=["gate", "up"])
add("narrow_up", [FP32, FP16], up_dtype=BF16)

for width in (1, 3, 8, 15, 16, 17, 33, 1025):
    add(f"width_{width}", [FP32, BF16], shape=(5, width), merged=True)
add("real_width", shape=(2, 4864), merged=True)
add("several_pieces", [FP32, BF16], tag="heavy", shape=(3, 40_003), merged=True)
add("many_rows", [FP32, BF16], tag="heavy", shape=(70_001, 8), merged=True)
add("one_row", shape=(67,))
add("four_dims", [FP32], shape=(2, 3, 2, 19), layout="sliced")
add("no_rows", shape=(0, 7))
add("no_columns", [FP32], shape=(3, 0))
for layout in (*LAYOUTS, "expanded", "mixed"):
    add(layout, [FP32, BF16], shape=(5, 72), layout=layout)
