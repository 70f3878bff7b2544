"""`rotary_embedding` and `rotary_embedding_to_cache`: their oracles, inputs and cases."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import PRECISION, Against, error, in_fp64, result_dtype
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker, side_by_side
from rl_engine.verify.norm import normalized
from rl_engine.verify.table import DTYPES, Case, Table


def oracle(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    **options: float,
) -> dict[str, Tensor]:
    def embed(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else normalized(x, weight, **options)
        if cos is None or sin is None:
            return x.clone()
        width = cos.shape[1]
        turned, rest = x[..., :width], x[..., width:]
        signs = torch.arange(width).ge(width // 2) * 2 - 1
        turned = turned * cos[:, None] + turned.roll(width // 2, -1) * signs * sin[:, None]
        return torch.cat([turned, rest], -1)

    return {"q": embed(q, q_weight), "k": embed(k, k_weight)}


def judge_cache(case: Case, op: Callable[..., Any], inputs: Inputs) -> dict[str, float]:
    """Values must be stored exactly, and slots that no token names must keep every bit.

    An element of a slot that several tokens name may come from any of them.
    """
    exact = in_fp64(inputs)
    v, keys, values, slots = (exact.pop(name) for name in ("v", "keys", "values", "slots"))
    with torch.no_grad():
        want = oracle(**exact)
    got = op(**inputs)
    if got.dtype != case.dtype or got.requires_grad:
        return {f"out is {got.dtype}, with requires_grad={got.requires_grad}": math.inf}
    precision = PRECISION[result_dtype(case)]
    errors = {"out": error(got, want["q"], precision, exact_zeros=case.exact_zeros)}
    for name, expected, new in (("keys", keys, want["k"]), ("values", values, v.detach())):
        stored = inputs[name].cpu()
        named = torch.zeros(len(expected), dtype=torch.bool)
        for token, slot in enumerate(slots.tolist()):
            if 0 <= slot < len(expected):
                nearer = (new[token] - stored[slot]).abs() < (expected[slot] - stored[slot]).abs()
                expected[slot] = new[token].where(nearer | ~named[slot], expected[slot])
                named[slot] = True
        rounded = named if name == "keys" else torch.zeros_like(named)
        errors[name] = error(stored[rounded], expected[rounded], precision, 1.0, case.exact_zeros)
        if not torch.equal(stored[~rounded].double(), expected[~rounded]):
            errors[f"{name} has wrong bits"] = math.inf
    return errors


def build(
    make: Maker,
    tokens: int = 5,
    heads: tuple[int, int] = (4, 2),
    dim: int = 16,
    *,
    width: int | None = None,
    rotated: bool = True,
    normed: str = "",
    std: float = 1.5,
    merged: bool = False,
    table_dtype: torch.dtype | None = None,
    weight_dtypes: tuple[torch.dtype | None, torch.dtype | None] = (None, None),
    frozen: Collection[str] = (),
    **options: Any,
) -> Inputs:
    """Builds heads whose first `width` values are rotated. The halves of a table differ.

    `normed` holds "q", "k" or both. If `merged`, `q` and `k` are column slices of one matrix.
    """
    q, k = (make.floats(make.normal((tokens, count, dim), std)) for count in heads)
    if merged:
        q, k = side_by_side(q, k, leading=1)
    leaves = {"q": q, "k": k}
    for name, dtype in zip("qk", weight_dtypes, strict=True):
        if name in normed:
            leaves[f"{name}_weight"] = make.floats(make.normal([dim], 0.5) + 0.7, dtype=dtype)
    angles = make.uniform((tokens, dim if width is None else width), -math.pi, math.pi)
    tables = {
        name: make.floats(1.2 * table, dtype=table_dtype) if rotated else None
        for name, table in (("cos", angles.cos()), ("sin", angles.sin()))
    }
    leaves = {name: x.requires_grad_(name not in frozen) for name, x in leaves.items()}
    return leaves | tables | options


def build_cached(
    make: Maker,
    tokens: int = 5,
    *,
    capacity: int | None = None,
    padding: int = 0,
    strays: int = 0,
    merged: bool = False,
    **options: Any,
) -> Inputs:
    """Adds a cache. The last `padding` tokens name slot 0, and the first `strays` name no slot."""
    inputs = build(make, tokens, **options)
    capacity = 2 * tokens + 1 if capacity is None else capacity
    shape = inputs["k"].shape
    inputs["v"] = make.floats(make.normal(shape)).requires_grad_(inputs["k"].requires_grad)
    if merged:
        parts = side_by_side(*(inputs[name] for name in "qkv"), leading=1)
        inputs |= dict(zip("qkv", parts, strict=True))
    slots = torch.randperm(max(capacity, tokens), generator=make.generator)[:tokens]
    slots[tokens - padding :] = 0
    outside = [capacity, -1, 2**32, -capacity - 1, 2**63 - 1, -(2**63)]
    slots[:strays] = torch.tensor(outside[:strays], dtype=torch.int64)
    cache = {name: make.floats(make.normal((capacity, *shape[1:]))) for name in ("keys", "values")}
    return inputs | cache | {"slots": slots.to(make.device)}


FP32, BF16, FP16, FP64 = DTYPES
WIDE_RANGE = (FP32, BF16, FP64)
AUTOCAST: Inputs = {"table_dtype": FP32, "weight_dtypes": (FP32, FP32)}
EVERY_OPTION: Inputs = {"normed": "qk", "eps": 0.3, "offset": 1.0, "merged": True, **AUTOCAST}

ROTARY_EMBEDDING = Table("rotary_embedding", build, Against(oracle, narrow=True))
ROTARY_EMBEDDING_TO_CACHE = Table(
    "rotary_embedding_to_cache",
    build_cached,
    judge_cache,
    writes=("keys", "values"),
)

for add in (ROTARY_EMBEDDING.add, ROTARY_EMBEDDING_TO_CACHE.add):
    add("defaults", tag="quick", dim=64, merged=True)
    add("every_option", tag="quick", dim=24, width=12, **EVERY_OPTION)
    add("normed", dim=128, normed="qk")
    add("q_normed", [FP32, BF16], normed="q")
    add("k_normed", [FP32, BF16], normed="k")
    add("no_rotation", [FP32, BF16], rotated=False)
    add("norm_alone", rotated=False, dim=19, normed="qk", offset=1.0)
    add("tables_of_no_width", [FP32], width=0, normed="qk")
    add("fp32_tables", [BF16, FP16], dim=64, table_dtype=FP32)
    add("narrow_tables", [FP32, FP16], table_dtype=BF16, normed="qk", weight_dtypes=(BF16, FP32))

    add("dim_1", [FP32, BF16], dim=1, rotated=False, normed="qk", eps=0.5)
    for dim, width in ((2, 2), (7, 2), (34, 34), (80, 20), (96, 96), (256, 64), (515, 514)):
        sizes: Inputs = {"tokens": 3, "heads": (3, 1), "dim": dim, "width": width, "merged": True}
        add(f"{width}_of_{dim}", [FP32, BF16], **sizes)
        add(f"{width}_of_{dim}_normed", [FP32, BF16], normed="qk", eps=0.5, **sizes)
    add("one_token", [FP32, BF16], tokens=1, heads=(1, 1), normed="qk")
    add("more_keys_than_queries", [FP32], heads=(2, 5), normed="qk")
    add("many_heads", [FP32, BF16], tokens=2, heads=(71, 9), normed="qk")
    add("several_runs_of_tokens", [FP32, BF16], tokens=67, heads=(2, 1), dim=8, normed="qk")
    add("many_tokens", tag="heavy", tokens=2051, heads=(3, 1), **EVERY_OPTION)
    add("no_tokens", tokens=0, normed="qk")

    add("huge", WIDE_RANGE, std=1e30)
    add("huge_normed", WIDE_RANGE, std=1e15, normed="qk")
    add("squares_beyond_float16", [FP16], std=3000.0, normed="qk")
    add("far_below_eps", WIDE_RANGE, std=1e-30, normed="qk")
    add("tiny_with_no_eps", WIDE_RANGE, std=1e-15, normed="qk", eps=0.0)
    add("zeros", [FP32], std=0.0, normed="qk")

add = ROTARY_EMBEDDING.add
add("weights_frozen", normed="qk", frozen=["q_weight", "k_weight"])
add("weights_alone", normed="qk", frozen=["q", "k"])
add("k_frozen", [FP32, BF16], frozen=["k"])
add("q_and_its_weight_frozen", [FP32, BF16], normed="qk", frozen=["q", "q_weight"])
add("q_and_the_other_weight_frozen", [FP32], normed="qk", frozen=["q", "k_weight"])
add("no_gradients", [FP32], frozen=["q", "k"])
add("q_unused", [FP32, BF16], normed="qk", unused=("q",))
add("k_unused", [FP32, BF16], unused=("k",))
for layout in (*LAYOUTS, "expanded", "mixed"):
    add(layout, [FP32, BF16], layout=layout, normed="qk")

add = ROTARY_EMBEDDING_TO_CACHE.add
add("padding", tokens=9, padding=4, normed="qk")
add("slots_out_of_range", tokens=9, strays=6)
add("every_slot_out_of_range", [FP32, BF16], tokens=6, strays=6)
add("full_cache", [FP32], capacity=5)
add("empty_cache", [FP32], capacity=0)
for layout in ("sliced", "misaligned"):
    add(layout, [FP32, BF16], layout=layout, normed="qk", strays=2)
READ = ("q", "k", "v", "cos", "sin", "q_weight", "k_weight", "slots")
for layout in ("transposed", "column_strided", "expanded"):
    add(layout, [FP32, BF16], layout=dict.fromkeys(READ, layout), normed="qk")
