"""`gated_delta_step` and `gated_linear_attention_step`: their oracle, inputs and cases."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker, side_by_side
from rl_engine.verify.state_pool import RowByRow, pool
from rl_engine.verify.table import DTYPES, Table


def oracle(
    row: int,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor]:
    group, dim = v.shape[1] // k.shape[1], k.shape[2]
    results, states = [], []
    for head, old in enumerate(state):
        query, key = q[row, head // group], k[row, head // group]
        if normalize:
            query, key = (x / (x @ x + 1e-6).sqrt() for x in (query, key))
        decayed = g[row, head].exp() * old
        if beta is None:
            new = decayed + key.outer(v[row, head])
        else:
            erase = torch.eye(dim, dtype=torch.float64) - beta[row, head] * key.outer(key)
            new = erase @ decayed + beta[row, head] * key.outer(v[row, head])
        results.append((dim**-0.5 if scale is None else scale) * query @ new)
        states.append(new)
    return torch.stack(results), torch.stack(states)


def build(
    make: Maker,
    rows: int = 3,
    heads: tuple[int, int] = (2, 4),
    dims: tuple[int, int] = (12, 20),
    *,
    delta: bool = True,
    std: float | None = None,
    decay: float | None = None,
    own_dtypes: Mapping[str, torch.dtype] = {},
    capacity: int | None = None,
    padding: Sequence[int] = (),
    merged: bool = False,
    trained: bool = False,
    **options: Any,
) -> Inputs:
    """`heads` and `dims` are those of k and of v. The inputs of a padding row are NaN."""
    cache, real = pool(make, rows, (heads[1], *dims), capacity, padding)
    std = dims[0] ** -0.5 if std is None else std
    gates = rows, heads[1]
    values = {
        "q": make.normal((rows, heads[0], dims[0]), std * dims[0] ** 0.5),
        "k": make.normal((rows, heads[0], dims[0]), std),
        "v": make.normal((*gates, dims[1])),
        "g": make.uniform(gates, -1.0, 0.0) if decay is None else torch.full(gates, decay),
    }
    if delta:
        values["beta"] = make.uniform(gates, 0.0, 2.0)
    tokens = {
        name: make.floats(x, real, own_dtypes.get(name)).requires_grad_(trained)
        for name, x in values.items()
    }
    if merged:
        tokens = dict(zip(tokens, side_by_side(*tokens.values(), leading=1), strict=True))
    return tokens | cache | options


FP32, BF16, FP16, FP64 = DTYPES
JUDGE = RowByRow(oracle, like="v")

GATED_DELTA_STEP = Table("gated_delta_step", build, JUDGE, writes=("states",))
GATED_LINEAR_ATTENTION_STEP = Table(
    "gated_linear_attention_step", partial(build, delta=False), JUDGE, writes=("states",)
)

for table in (GATED_DELTA_STEP, GATED_LINEAR_ATTENTION_STEP):
    add, names = table.add, ["q", "k", "v", "g", "beta"][: 5 if table is GATED_DELTA_STEP else 4]
    add("defaults", tag="quick")
    add("every_option", tag="quick", rows=4, padding=[0, 2], scale=0.7, merged=True, dims=(32, 16))
    add("fp32_gates", [BF16, FP16], own_dtypes={"g": FP32, "beta": FP32})
    add("mixed_dtypes", [FP32], own_dtypes={"q": BF16, "k": FP16, "g": FP16, "beta": BF16})
    add("narrow_values", [FP32], own_dtypes={"v": BF16})
    add("inputs_require_gradients", [FP32], trained=True)
    add("one_key_head", [FP32], heads=(1, 5))
    add("no_shared_heads", [FP32], heads=(3, 3))
    for name, decay in (("none", 0.0), ("strong", -95.0), ("far", -1e30), ("total", -math.inf)):
        add(f"decay_{name}", [FP32, BF16], decay=decay)
    for dims in ((1, 1), (3, 7), (16, 64), (17, 33), (64, 130), (129, 18), (256, 8), (300, 5)):
        add(f"dims_{dims[0]}_{dims[1]}", [FP32, BF16], rows=2, heads=(1, 2), dims=dims)
    add("real_dims", [FP32, BF16], rows=2, heads=(1, 2), dims=(128, 128), merged=True)
    add("many_rows", [FP32], tag="heavy", rows=700, heads=(1, 2), dims=(8, 16), padding=[5, 699])
    add("every_kind_of_padding", [FP32, FP64], rows=9, padding=range(1, 8))
    add("only_padding", [FP32, FP64], padding=range(3))
    add("full_pool", [FP32], capacity=3)
    add("empty_pool", [FP32], capacity=0)
    add("no_rows", [FP32], rows=0)
    for layout in LAYOUTS:
        add(layout, [FP32, BF16], layout=dict.fromkeys([*names, "slots"], layout))
    add("expanded", [FP32], layout=dict.fromkeys(names, "expanded"))
    add("misaligned_states", [FP32], layout={"states": "misaligned"})

add = GATED_DELTA_STEP.add
add("normalize", tag="quick", normalize=True, std=2.0, padding=[1])
add("normalize_real_dims", [FP32, BF16], rows=1, heads=(1, 2), dims=(128, 128), normalize=True)
add("normalize_tiny", [FP32, FP64], normalize=True, std=1e-4)
add("normalize_zeros", [FP32], normalize=True, std=0.0)
