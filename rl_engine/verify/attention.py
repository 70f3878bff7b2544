"""`attention`: its oracle, inputs and cases."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.dense_attention import attend, rounding
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Table


def visibility(
    offsets: Tensor, parents: Tensor | None = None, causal: bool = True, window: int | None = None
) -> Tensor:
    """`[N, N]`: 1 where a query sees a key. Without `causal`, a window bounds only the past."""
    bounds = offsets.tolist()
    seen = torch.zeros(bounds[-1], bounds[-1], dtype=torch.float64)
    paths: list[Tensor] = []
    for i in range(len(bounds) - 1):
        own = torch.arange(bounds[i], bounds[i + 1])
        parent = -1 if parents is None else int(parents[i])
        path = own if parent < 0 else torch.cat([paths[parent], own])
        paths.append(path)
        place = torch.arange(len(path))
        age = place[len(path) - len(own) :, None] - place
        sees = (age >= (0 if causal else -math.inf)) & (age < (window or math.inf))
        seen[own[:, None], path] = sees.double()
    return seen


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    **tree: Any,
) -> Inputs:
    scoring = {"scale": scale, "softcap": softcap, "sinks": sinks}
    return {"q": q, "k": k, "v": v, "seen": visibility(**tree), **scoring}


def oracle(**inputs: Any) -> dict[str, Tensor]:
    return {"out": attend(**_dense(**inputs))}


def slack(inputs: Inputs, exact: Inputs, upstream: dict[str, Tensor]) -> dict[str, Tensor]:
    return rounding(**_dense(**exact), d_out=upstream.get("out"), like=inputs["q"])


def sinks_around(
    make: Maker, centres: Sequence[float], heads: int, dtype: torch.dtype | None
) -> Tensor:
    """A sink for each query head, near one of `centres` in turn."""
    turns = torch.tensor([centres[head % len(centres)] for head in range(heads)])
    return make.floats(turns + make.normal((heads,)), dtype=dtype)


def build(
    make: Maker,
    lengths: Sequence[int] = (11, 5, 0, 7, 3, 6),
    parents: Sequence[int] | None = (-1, 0, 0, 2, 1, -1),
    *,
    heads: tuple[int, int] = (6, 2),
    dim: int = 19,
    v_dim: int | None = None,
    sinks: Sequence[float] = (),
    sink_dtype: torch.dtype | None = None,
    std: float = 1.0,
    drift: tuple[float, float] | None = None,
    head_major: bool = False,
    tied: str = "",
    frozen: str = "",
    index_dtype: torch.dtype = torch.int64,
    **options: Any,
) -> Inputs:
    """Builds segments of `lengths`. `heads` are those of q and of k, and `tied` names the arguments
    that are one tensor.

    `frozen` has the first letter of each argument with no gradient. `sinks` are their centres.
    `drift` adds to the scores, from its first value at the first key to its second at the last.
    """
    tokens = sum(lengths)
    q, k = (make.normal((tokens, h, dim), std) for h in heads)
    if drift:
        q[..., 0], k[..., 0] = dim**0.5, torch.linspace(*drift, tokens)[:, None]
    v, inputs = make.normal((tokens, heads[1], v_dim or dim)) + 0.35, {}
    for name, x in {"q": q, "k": k, "v": v}.items():
        x = x.transpose(0, 1).contiguous().transpose(0, 1) if head_major else x
        inputs[name] = make.floats(x).requires_grad_(name not in frozen)
    if sinks:
        inputs["sinks"] = sinks_around(make, sinks, heads[0], sink_dtype)
        inputs["sinks"].requires_grad_("s" not in frozen)
    return {
        **inputs,
        **{name: inputs[tied[0]] for name in tied},
        "offsets": torch.tensor([0, *accumulate(lengths)], dtype=index_dtype),
        "parents": None if parents is None else torch.tensor(parents, dtype=index_dtype),
        **options,
    }


def tree(lengths: Sequence[int], parents: Sequence[int] | None = None) -> Inputs:
    return {"lengths": lengths, "parents": parents}


def group(prompt: int, *completions: int) -> Inputs:
    return tree((prompt, *completions), (-1, *[0] * len(completions)))


EVERY_OPTION: Inputs = {"scale": 0.37, "window": 9, "softcap": 2.5}
TREES = {
    "packed": tree((9, 1, 20, 2, 13)),
    "one_token": tree((1,)),
    "single_tokens": tree((1,) * 21, (-1, 0, 0, 1, -1, *range(2, 18))),
    "shared_prompt": group(21, 5, 1, 17, 8),
    "chain": tree((3, 1, 4, 0, 2) * 8, range(-1, 39)),
    "binary_tree": tree([1 + i % 4 for i in range(31)], [(i - 1) // 2 for i in range(31)]),
    # A path skips over the rows of other trees, and a child need not follow its parent.
    "interleaved_forest": tree((7, 9, 3, 4, 5, 2, 6, 1), (-1, -1, 0, 1, 0, 3, 2, -1)),
    "empty_everywhere": tree((0, 0, 6, 0, 0, 5, 0, 4, 3, 0), (-1, 0, 1, 2, 3, 4, -1, 6, 2, 8)),
    "empty_packed": tree((0, 4, 0, 0, 7, 0)),
    "no_tokens": tree((0, 0), (-1, 0)),
    "no_segments": tree((), ()),
}
# Its paths are 100 to 215 keys long, and end at different places in a tile.
LONG: Inputs = tree((101, 35, 70, 0, 44, 100), (-1, 0, 0, 2, 3, -1)) | {"heads": (3, 1), "dim": 8}
WIDE = (torch.float32, torch.float64)
SINKS: Inputs = {"sinks": (1.0,)}
# Each of six heads gets one. In fp16, those beyond its range are infinite.
EXTREME_SINKS: Inputs = {"sinks": (-math.inf, -3e38, 25.0, 1e4, 3e38, math.inf)}
# (D, Dv): MiniCPM3's, DeepSeek's and MiMo's, and pairs on two sides of the kernels' tile sizes.
HEAD_SIZES = ((96, 64), (192, 128), (1, 9), (9, 1), (16, 72), (72, 16), (40, 136))

ATTENTION = Table("attention", build, Against(oracle, slack=slack, narrow=True, cancels=True))
add = ATTENTION.add

add("defaults", tag="quick")
add("every_option", tag="quick", **EVERY_OPTION)
add("scale", scale=0.37)
add("negative_scale", DTYPES[:2], scale=-0.37)
add("zero_scale", DTYPES[:2], scale=0.0)
add("zero_scale_capped", DTYPES[:1], scale=0.0, softcap=5.0)
add("softcap", softcap=1.5)
add("softcap_far_above_the_scores", DTYPES[:2], softcap=1000.0)
add("not_causal", causal=False)
add("not_causal_every_option", causal=False, **EVERY_OPTION)
add("int32_tree", DTYPES[:1], index_dtype=torch.int32)
# Not in 16 bits, where autograd itself would add gradients that are already rounded.
add("k_is_v", WIDE, tied="kv")
add("one_tensor", WIDE, tied="qkv", heads=(2, 2))
add("frozen_q", DTYPES[:1], frozen="q")
add("frozen_k_and_v", DTYPES[:1], frozen="kv")

for name, shape in TREES.items():
    add(name, **shape)
    add(f"{name}_window", DTYPES[:1], window=6, **shape)
    add(f"{name}_not_causal", DTYPES[:1], causal=False, **shape)
for window in (1, 2, 5, 11, 12, 18, 19, 20, 2**40):  # The longest path has 19 keys.
    add(f"window_{window}", DTYPES[:2], window=window)
for window in (1, 4):
    add(f"window_{window}_not_causal", DTYPES[:1], window=window, causal=False)
for heads in ((1, 1), (4, 4), (5, 1), (9, 3), (14, 2), (32, 1)):
    add(f"heads_{heads[0]}_over_{heads[1]}", DTYPES[:2], heads=heads, dim=8)
add("more_heads_than_a_tile", DTYPES[:1], heads=(197, 1), dim=3, **group(3, 2, 1))
for dim in (1, 3, 8, 16, 33, 64, 80, 128, 256):
    add(f"dim_{dim}", DTYPES[:3], heads=(3, 1), dim=dim)
for edge in (16, 32, 64, 96, 128, 192):
    for length in (edge - 1, edge, edge + 1):
        shape = group(length, length, 2) | {"heads": (1, 1), "dim": 8}
        add(f"length_{length}", DTYPES[:2], tag="heavy" if edge > 64 else None, **shape)
    add(f"length_{edge}_grouped", DTYPES[:1], heads=(3, 1), dim=8, **tree((edge + 1,)))

add("long", **LONG)
add("long_not_causal", DTYPES[:2], causal=False, **LONG)
add("long_every_option", DTYPES[:2], **LONG | EVERY_OPTION | {"window": 50})
add("long_not_causal_window", DTYPES[:1], tag="heavy", causal=False, window=20, **LONG)
for window in (1, 31, 32, 33, 95, 96, 97, 128, 193):
    add(f"long_window_{window}", DTYPES[:1], tag="heavy", window=window, **LONG)
add("real_heads", DTYPES[:2], tag="heavy", heads=(9, 3), dim=64, **group(130, 33, 64, 7))
add("many_completions", DTYPES[:2], tag="heavy", heads=(2, 1), dim=8, **group(40, *range(24)))
add("long_prompt", DTYPES[:2], tag="heavy", heads=(1, 1), dim=8, **group(1030, 20, 9))

add("large_scores", std=6.0)
add("saturated_cap", std=12.0, softcap=30.0)
add("far_above_zero", drift=(200.0, 200.0))
add("far_below_zero", drift=(-200.0, -200.0))
# With a rising maximum, the keys that a query must not see would outweigh all the others.
add("rising_maximum", DTYPES[:2], drift=(-300.0, 300.0), **LONG)
add("falling_maximum", DTYPES[:2], drift=(300.0, -300.0), window=40, **LONG)

for layout in (*LAYOUTS, "mixed"):
    add(layout, layout=layout, **EVERY_OPTION)
add("head_major", head_major=True)
for name in "qkv":
    add(f"expanded_{name}", DTYPES[:2], layout={name: "expanded"})

add("sinks", **SINKS)
add("sinks_every_option", v_dim=11, **SINKS, **EVERY_OPTION)
add("sinks_not_causal", DTYPES[:2], causal=False, **SINKS)
add("sinks_extreme", **EXTREME_SINKS)
add("sinks_far_above_zero", DTYPES[:2], drift=(200.0, 200.0), sinks=(201.0,))
add("sinks_far_below_zero", DTYPES[:2], drift=(-200.0, -200.0), sinks=(-199.0, 0.0))
add("sinks_frozen", DTYPES[:2], frozen="s", **SINKS)
add("sinks_alone_train", DTYPES[:2], frozen="qkv", **SINKS)
add("sinks_long", DTYPES[:2], v_dim=24, sinks=(5.0,), **LONG)
add("sinks_column_strided", DTYPES[:2], layout="column_strided", v_dim=33, **SINKS)
for name in ("packed", "shared_prompt", "empty_everywhere", "no_tokens"):
    add(f"sinks_{name}", DTYPES[:2], v_dim=8, **SINKS, **TREES[name])
for dtype in DTYPES:
    others = [x for x in DTYPES[:2] if x != dtype]
    add(f"sinks_in_{str(dtype).removeprefix('torch.')}", others, sink_dtype=dtype, **SINKS)
for dim, v_dim in HEAD_SIZES:
    add(f"values_{v_dim}_keys_{dim}", DTYPES[:2], heads=(3, 1), dim=dim, v_dim=v_dim)
add("heads_of_512", DTYPES[:2], tag="heavy", heads=(2, 1), dim=512, **group(5, 3, 2))
