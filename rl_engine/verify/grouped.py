"""`grouped_linear`: its oracle, inputs and cases."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Table


def oracle(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, max_rows: object = None
) -> dict[str, Tensor]:
    """Apply every group's layer to every row, and keep each row's own."""
    rows = torch.arange(len(x))
    own = (offsets[:-1, None] <= rows) & (rows < offsets[1:, None])
    every = x @ weight.mT + (0 if bias is None else bias[:, None])
    return {"out": (every * own[..., None]).sum(0)}


def build(
    make: Maker,
    sizes: Sequence[int] = (3, 0, 18, 1, 0),
    inputs: int = 37,
    outputs: int = 21,
    *,
    biased: bool = False,
    transposed: bool = False,
    weight_dtype: torch.dtype | None = None,
    offsets_dtype: torch.dtype = torch.int64,
    frozen: Collection[str] = (),
    **options: Any,
) -> Inputs:
    """Builds groups of `sizes` rows. A `transposed` weight is stored as `[G, I, O]`."""

    def parameter(*shape: int, std: float = 1.0) -> Tensor:
        values = make.normal(shape, std)
        if weight_dtype is not None:  # The op's rounding to the dtype of x then changes nothing.
            values = values.to(make.dtype)
        return make.floats(values, dtype=weight_dtype)

    weight = parameter(len(sizes), outputs, inputs, std=max(inputs, 1) ** -0.5)
    floats = {
        "x": make.floats(make.normal((sum(sizes), inputs))),
        "weight": weight.mT.contiguous().mT if transposed else weight,
    }
    if biased:
        floats["bias"] = parameter(len(sizes), outputs)
    offsets = torch.tensor([0, *accumulate(sizes)], dtype=offsets_dtype).to(make.device)
    floats = {name: x.requires_grad_(name not in frozen) for name, x in floats.items()}
    return {**floats, "offsets": offsets, **options}


FP32, BF16, FP16, FP64 = DTYPES

JUDGE = Against(oracle, multiplies="x", narrow=True, cancels=True)
GROUPED_LINEAR = Table("grouped_linear", build, JUDGE, native_on_gpu=False)
add = GROUPED_LINEAR.add

add("defaults")
add("every_option", tag="quick", biased=True, transposed=True, max_rows=18)
add("aligned", sizes=(5, 0, 9, 2), inputs=64, outputs=32, biased=True)
add("bf16_weight", [FP32, FP16], weight_dtype=BF16, biased=True)
add("fp32_weight", [BF16, FP16], weight_dtype=FP32, biased=True)
add("int32_offsets", [FP32], offsets_dtype=torch.int32)
for name in ("x", "weight", "bias"):
    add(f"{name}_frozen", [FP32, BF16], biased=True, frozen=[name])
add("bias_alone", [FP32], biased=True, frozen=["x", "weight"])
add("no_gradients", [FP32], frozen=["x", "weight"])

add("one_group", [FP32, BF16], sizes=(35,))
add("last_group_has_all", [FP32, BF16], sizes=(0,) * 8 + (49,), max_rows=49)
add("a_row_each", [FP32, BF16], sizes=(1,) * 19, max_rows=1)
add("whole_tiles", [FP32, BF16], sizes=(16, 0, 32, 0, 0, 0, 0, 16))
add("many_groups", [FP32, BF16], sizes=(0, 0, 0, 1, 0, 2, 0) * 19, inputs=8, outputs=8)
for rows in (20, 70, 130):
    add(f"{rows}_rows_a_group", [FP32, BF16], sizes=(2 * rows - 1, 0, rows + 1), biased=True)
add("several_tiles", [FP32, BF16], sizes=(2, 0, 19), inputs=264, outputs=136)
add("adapter_down", [FP32, BF16], inputs=72, outputs=2)
add("adapter_up", [FP32, BF16], inputs=2, outputs=72)
add("real_width", [FP32, BF16], tag="heavy", sizes=(4, 0, 9), inputs=2048, outputs=768)
add("many_rows", [FP32, BF16], tag="heavy", sizes=(700, 0, 333), inputs=64, outputs=136)
add("no_rows", sizes=(0, 0), biased=True)
add("no_inputs", [FP32], inputs=0, biased=True)
add("no_outputs", [FP32], outputs=0)
for layout in (*LAYOUTS, "mixed"):
    add(layout, [FP32, BF16], biased=True, layout=layout)
add("expanded", [FP32, BF16], biased=True, layout=dict.fromkeys(("x", "weight"), "expanded"))
