"""`rms_norm` and `add_rms_norm`: their oracles, inputs and cases."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Table


def normalized(x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return x / (x.square().sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt() * (offset + weight)


def oracle(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    dtypes: dict[str, torch.dtype] | None = None,
    **options: float,
) -> dict[str, Tensor]:
    if residual is None:
        return {"out": normalized(x, weight, **options)}
    total = x + residual
    if dtypes:  # The sum is rounded, and its gradient is not.
        total = total + (total.to(dtypes["sum"]).double() - total).detach()
    return {"normed": normalized(total, weight, **options), "sum": total}


def result_dtypes(inputs: Inputs) -> dict[str, torch.dtype]:
    if "residual" not in inputs:
        return {"out": inputs.get("dtype") or inputs["x"].dtype}
    total = torch.promote_types(inputs["x"].dtype, inputs["residual"].dtype)
    return {"normed": inputs.get("dtype") or total, "sum": total}


def build(
    make: Maker,
    shape: Sequence[int] = (2, 3, 67),
    *,
    added: bool = False,
    std: float = 1.5,
    outlier: float | None = None,
    zero_row: bool = False,
    residual_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    result: torch.dtype | None = None,
    frozen: Collection[str] = (),
    **options: Any,
) -> Inputs:
    """Builds `x` of `shape`, and a residual if it is `added`. `outlier` fills the last column.

    `result` is the op's argument `dtype`.
    """

    def rows(dtype: torch.dtype | None) -> Tensor:
        values = make.normal(shape, std)
        if outlier is not None:
            values[..., -1] = outlier
        if zero_row:
            values[0] = 0
        return make.floats(values, dtype=dtype)

    inputs = {"x": rows(None)} | ({"residual": rows(residual_dtype)} if added else {})
    inputs["weight"] = make.floats(make.normal(shape[-1:], 0.5) + 0.7, dtype=weight_dtype)
    options |= {"dtype": result} if result else {}
    return {name: x.requires_grad_(name not in frozen) for name, x in inputs.items()} | options


FP32, BF16, FP16, FP64 = DTYPES
WIDE_RANGE = (FP32, BF16, FP64)
JUDGE = Against(oracle, dtypes=result_dtypes)

RMS_NORM = Table("rms_norm", build, JUDGE)
ADD_RMS_NORM = Table("add_rms_norm", partial(build, added=True), JUDGE)

for add in (RMS_NORM.add, ADD_RMS_NORM.add):
    add("defaults")
    add("every_option", tag="quick", shape=(2, 5, 67), eps=0.3, offset=1.0, weight_dtype=FP32)
    add("weight_frozen", frozen=["weight"])
    add("weight_alone", frozen=["x", "residual"])
    add("no_gradients", [FP32], frozen=["x", "residual", "weight"])
    add("narrow_weight", [FP32, FP16], weight_dtype=BF16, offset=1.0)
    add("to_bfloat16", [FP32, FP16], result=BF16)
    add("to_float16", [FP32, BF16], result=FP16)
    add("to_float32", [BF16, FP16], result=FP32)

    add("width_1", shape=(3, 1), eps=0.5)
    for width in (3, 8, 15, 16, 17, 33, 1025):
        add(f"width_{width}", [FP32, BF16], shape=(5, width))
    add("real_width", shape=(3, 896))
    add("wide", [FP32, BF16], shape=(2, 8200), offset=1.0)
    add("wider_than_any_model", [FP32, BF16], tag="heavy", shape=(3, 70_001))
    add("several_runs_of_rows", [FP32, BF16], shape=(67, 24))
    add("many_rows", tag="heavy", shape=(4099, 40), weight_dtype=FP32)
    add("one_row", shape=(67,))
    add("four_dims", [FP32], shape=(2, 3, 2, 19), layout="sliced")
    add("no_rows", shape=(0, 7))
    add("no_steps", [FP32], shape=(3, 0, 7))

    add("huge", WIDE_RANGE, std=1e15)
    add("squares_beyond_float16", [FP16], std=3000.0)
    add("outlier", outlier=2e4, exact_zeros=False)
    add("far_below_eps", WIDE_RANGE, std=1e-30)
    add("tiny_with_no_eps", WIDE_RANGE, std=1e-15, eps=0.0)
    add("near_eps", std=1e-3)
    add("zero_row", shape=(3, 19), zero_row=True)
    for layout in (*LAYOUTS, "expanded", "mixed"):
        kind = {"x": layout} if layout == "expanded" else layout
        add(layout, [FP32, BF16], shape=(5, 72), layout=kind)

add = ADD_RMS_NORM.add
AUTOCAST: Inputs = {"residual_dtype": FP32, "weight_dtype": FP32}
add("autocast", [BF16], tag="quick", shape=(5, 136), result=BF16, **AUTOCAST)
add("fp32_residual", [BF16, FP16], **AUTOCAST)
add("narrow_residual", [FP32, FP16], residual_dtype=BF16)
add("x_frozen", [FP32, BF16], frozen=["x"], **AUTOCAST)
add("residual_frozen", [FP32, BF16], frozen=["residual", "weight"], **AUTOCAST)
add("sum_unused", unused=("sum",), residual_dtype=FP32)
add("normed_unused", unused=("normed",), residual_dtype=FP32)
