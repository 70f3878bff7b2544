"""`mlp`: its oracle, inputs and cases."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import PRECISION, Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Case, Table

ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": lambda z: z * (z > 0),
    "elu": lambda z: z.where(z > 0, z.clamp(max=0).expm1()),
}


def oracle(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    *,
    activation: str = "tanh",
    activate_last: bool = False,
) -> dict[str, Tensor]:
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True), 1):
        x = x @ weight.T + bias
        if activate_last or layer < len(weights):
            x = ACTIVATIONS[activation](x)
    return {"out": x}


class _RoundedAtEachLayer(Against):
    def precision(self, case: Case, inputs: Inputs) -> float:
        return PRECISION.get(case.dtype, 4 * torch.finfo(case.dtype).eps)


def build(
    make: Maker,
    shape: Sequence[int] = (13,),
    *,
    widths: Sequence[int] = (5, 19, 33, 3),
    std: float = 1.0,
    frozen: Sequence[str] = (),
    **options: Any,
) -> Inputs:
    """Builds a batch of `shape` and a network. `frozen` names the arguments with no gradient."""

    def leaf(name: str, size: Sequence[int], std: float) -> Tensor:
        return make.floats(make.normal(size, std)).requires_grad_(name not in frozen)

    return {
        "x": leaf("x", (*shape, widths[0]), std),
        "weights": [leaf("weights", (m, n), max(n, 1) ** -0.5) for n, m in pairwise(widths)],
        "biases": [leaf("biases", (m,), 0.5) for m in widths[1:]],
        **options,
    }


MLP = Table(
    "mlp",
    build,
    _RoundedAtEachLayer(oracle, narrow=True, cancels=True),
    kernels_on=("cpu",),
    kernel_dtypes=DTYPES[:1],
)
FP32 = DTYPES[:1]
add = MLP.add

add("defaults", tag="quick")
for name in ACTIVATIONS:
    add(name, DTYPES[::3], activation=name)
    add(f"{name}_last", DTYPES[::3], tag="quick", activation=name, activate_last=True)
    add(f"{name}_one_layer", FP32, widths=(7, 18), activation=name, activate_last=True)
    add(f"{name}_saturated", FP32, widths=(1, 37), std=60.0, activation=name, activate_last=True)
# Around a vector and a tile of each instruction set, in every place that a width can take.
for n in (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129):
    add(f"width_{n}", FP32, shape=(7,), widths=(n, n, n))
# Around a tile of rows, and a block of them.
for n in (0, 1, 2, 5, 6, 7, 65, 66, 67, 133):
    add(f"rows_{n}", FP32, shape=(n,))
add("linear", FP32, widths=(9, 4))
add("deep", FP32, widths=(3, 40, 1, 17, 70, 2, 16, 5), activation="elu")
add("one_vector", shape=())
add("three_dims", shape=(3, 5), layout="sliced")
add("no_rows_in_three_dims", FP32, shape=(3, 0))
for frozen in (["x"], ["weights"], ["weights", "biases"], ["x", "weights"]):
    add(f"frozen_{'_'.join(frozen)}", FP32, frozen=frozen)
add("two_shards", FP32, tag="heavy", shape=(499,), widths=(17, 64, 64, 6))
add("many_shards", FP32, tag="heavy", shape=(1201,), widths=(9, 130, 130, 1), activate_last=True)
add("largest_layer", FP32, tag="heavy", shape=(70,), widths=(3, 512, 512, 2))
add("layer_too_large", FP32, torch_only=True, shape=(2,), widths=(3, 513, 512, 2))
add("no_inputs", FP32, torch_only=True, widths=(0, 5, 2))
for layout in (*LAYOUTS, "expanded", "mixed"):
    add(layout, FP32, layout=layout)
