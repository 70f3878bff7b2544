"""`decode_attention`: its oracle, inputs and cases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.attention import EXTREME_SINKS, HEAD_SIZES, SINKS, sinks_around
from rl_engine.verify.compare import Against
from rl_engine.verify.dense_attention import attend, rounding
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Table

Spans = Sequence[Sequence[tuple[int, int]]]


def visibility(spans: Tensor, slots: int, window: int | None = None) -> Tensor:
    """`[R, S]`: how many times each row sees each slot of the cache."""
    seen = torch.zeros(len(spans), slots, dtype=torch.float64)
    for row, runs in zip(seen, spans.tolist(), strict=True):
        path = [slot for start, end in runs for slot in range(max(start, 0), min(end, slots))]
        row += torch.tensor(path[-(window or 0) :], dtype=torch.int64).bincount(minlength=slots)
    return seen


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Inputs:
    scoring = {"scale": scale, "softcap": softcap, "sinks": sinks}
    return {"q": q, "k": k, "v": v, "seen": visibility(spans, len(k), window), **scoring}


def oracle(**inputs: Any) -> dict[str, Tensor]:
    return {"out": attend(**_dense(**inputs)).detach()}


def slack(inputs: Inputs, exact: Inputs, _: dict[str, Tensor]) -> dict[str, Tensor]:
    return rounding(**_dense(**exact), d_out=None, like=inputs["q"])


def groups(*sizes: Sequence[int]) -> Spans:
    """Groups of (prompt, completion, ...) lengths, laid out with a gap after every run."""
    rows, free = [], 1
    for prompt, *completions in sizes:
        shared, free = (free, free + prompt), free + prompt + 1
        for length in completions:
            rows.append([shared, (free, free + length)])
            free += length + 2
    return rows


THREE_GROUPS = groups((11, 1, 4, 9), (6, 3, 3), (0, 5))


def build(
    make: Maker,
    spans: Spans = THREE_GROUPS,
    *,
    slots: int | None = None,
    heads: tuple[int, int] = (6, 2),
    dim: int = 19,
    v_dim: int | None = None,
    sinks: Sequence[float] = (),
    sink_dtype: torch.dtype | None = None,
    std: float = 1.0,
    drift: tuple[float, float] | None = None,
    head_major: bool = False,
    trainable: bool = False,
    **options: Any,
) -> Inputs:
    """Builds a cache with NaN in every slot that no row sees. The rest is as for `attention`."""
    table = torch.tensor(spans, dtype=torch.int64) if spans else torch.zeros(0, 2, 2).long()
    slots = int(table.max()) if slots is None else slots
    q, k = make.normal((len(spans), heads[0], dim), std), make.normal((slots, heads[1], dim), std)
    if drift:
        q[..., 0], k[..., 0] = dim**0.5, torch.linspace(*drift, slots)[:, None]
    used = visibility(table, slots, options.get("window")).sum(0) > 0
    v = make.normal((slots, heads[1], v_dim or dim)) + 0.35
    k, v = make.floats(k, used), make.floats(v, used)
    if head_major:
        k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (k, v))
    q = make.floats(q).requires_grad_(trainable)
    if sinks:
        options["sinks"] = sinks_around(make, sinks, heads[0], sink_dtype).requires_grad_()
    return {"q": q, "k": k, "v": v, "spans": table.to(make.device), **options}


EVERY_OPTION: Inputs = {"scale": 0.37, "window": 7, "softcap": 2.5}
SPANS: dict[str, Inputs] = {
    "unshared": {"spans": [[(0, 5)], [(7, 8)], [(9, 30)]]},
    "one_row": {"spans": groups((13, 4))},
    "sharers_apart": {
        "spans": [[(12 * (i % 2), 10 + 9 * (i % 2)), (20 + i, 21 + i)] for i in range(5)]
    },
    "same_start_other_end": {"spans": [[(0, 9), (20, 22)], [(0, 4), (23, 26)], [(2, 9), (27, 28)]]},
    "equal_rows": {"spans": [[(1, 9), (12, 15)]] * 3},
    "turns": {
        "spans": [[(0, 6), (8 + i // 2 * 5, 12 + i // 2 * 4), (20 + i, 21 + i)] for i in range(4)]
    },
    "newest_first_in_memory": {"spans": [[(20, 29), (10, 14), (0, 3)], [(20, 29), (5, 6), (3, 5)]]},
    "prompt_in_runs": {
        "spans": [
            [*((3 * i, 3 * i + 2) for i in range(9)), (30, 32 + row // 2), (40 + row, 41 + row)]
            for row in range(3)
        ]
    },
    "padding_between": {"spans": [*groups((9, 2, 3)), *[[(0, 0)] * 2] * 2, *groups((9, 4, 1))]},
    "many_spans": {"spans": [[(4 * i + row, 4 * i + 3) for i in range(40)] for row in range(3)]},
    "empty_spans": {"spans": [[(0, 0), (2, 9), (4, 4)], [(0, 5), (9, 3), (10, 12)]]},
    "blind_rows": {"spans": [[(0, 0), (3, 3)], [(1, 6), (7, 9)], [(5, 2), (9, 9)]]},
    "all_blind": {"spans": [[(2, 2)], [(0, 0)]]},
    "past_the_cache": {
        "spans": [[(-4, 3), (8, 2**40)], [(-(2**63), 2), (9, 2**63 - 1)], [(-9, -2), (12, 20)]],
        "slots": 12,
    },
    "no_cache": {"spans": [[(0, 3)]], "slots": 0},
    "no_rows": {"spans": [], "slots": 4},
}
LONG: Inputs = {"spans": groups((230, 1, 97, 40), (100, 193)), "heads": (3, 1), "dim": 8}

DECODE_ATTENTION = Table("decode_attention", build, Against(oracle, slack=slack, narrow=True))
add = DECODE_ATTENTION.add

add("defaults", tag="quick")
add("every_option", tag="quick", **EVERY_OPTION)
add("scale", scale=0.37)
add("negative_scale", DTYPES[:2], scale=-0.37)
add("softcap", softcap=1.5)
add("no_gradient", DTYPES[:1], trainable=True)

for name, shape in SPANS.items():
    add(name, DTYPES[:2], **shape)
    add(f"{name}_window", DTYPES[:1], window=5, **shape)
for window in (1, 2, 4, 9, 10, 19, 20, 21, 2**40):  # The longest path has 20 keys.
    add(f"window_{window}", DTYPES[:2], window=window)
for heads in ((1, 1), (4, 4), (5, 1), (9, 3), (14, 2), (32, 1), (197, 1)):
    add(f"heads_{heads[0]}_over_{heads[1]}", DTYPES[:2], heads=heads, dim=8)
for dim in (1, 3, 8, 16, 33, 64, 80, 128, 256):
    add(f"dim_{dim}", DTYPES[:3], heads=(3, 1), dim=dim)
for edge in (16, 32, 64, 96, 128, 192):
    lengths = edge - 1, edge, edge + 1
    add(
        f"length_{edge}",
        DTYPES[:2],
        spans=groups(*((n, 1, n) for n in lengths)),
        heads=(3, 1),
        dim=8,
    )

add("long", **LONG)
for window in (50, 96, 200):
    add(f"long_window_{window}", DTYPES[:2], **LONG | EVERY_OPTION | {"window": window})
# Groups that have shrunk, so that they begin at any row, and one that no GPU's tile holds whole.
SHRUNK = groups((140, 1, 30, 7), (9, 4), (270, *range(1, 11)), (70, 2, 2))
add("shrunk_groups", DTYPES[:2], spans=SHRUNK, heads=(7, 1), dim=8)
add("shrunk_groups_window", DTYPES[:2], spans=SHRUNK, heads=(7, 1), dim=8, window=135)
add("large_group", DTYPES[:2], spans=groups((20, *[1, 3, 2] * 23)), heads=(3, 1), dim=8)
add(
    "real_heads",
    DTYPES[:2],
    tag="heavy",
    spans=groups(*[(90, *range(1, 9))] * 4),
    heads=(9, 3),
    dim=64,
)
add("long_context", tag="heavy", spans=groups((8200, 1, 1100), (3, 2)), heads=(4, 2), dim=16)

add("large_scores", std=6.0)
add("saturated_cap", std=12.0, softcap=30.0)
add("far_above_zero", drift=(200.0, 200.0))
add("far_below_zero", drift=(-200.0, -200.0))
add("rising_maximum", DTYPES[:2], drift=(-300.0, 300.0), **LONG)
add("falling_maximum", DTYPES[:2], drift=(300.0, -300.0), window=120, **LONG)

for layout in (*LAYOUTS, "mixed"):
    add(layout, layout=layout, **EVERY_OPTION)
add("head_major", head_major=True)
add("expanded", DTYPES[:2], layout={"q": "expanded", "spans": "expanded"})

add("sinks", **SINKS)
add("sinks_every_option", v_dim=11, **SINKS, **EVERY_OPTION)
add("sinks_extreme", **EXTREME_SINKS)
add("sinks_extreme_blind_rows", DTYPES[:2], v_dim=5, **EXTREME_SINKS, **SPANS["blind_rows"])
add("sinks_far_above_zero", DTYPES[:2], drift=(200.0, 200.0), sinks=(201.0,))
add("sinks_long", DTYPES[:2], v_dim=24, sinks=(5.0,), **LONG)
add("sinks_of_many_heads", DTYPES[:1], heads=(38, 2), dim=8, **SINKS)
add("sinks_column_strided", DTYPES[:2], layout="column_strided", v_dim=33, **SINKS)
for name in ("all_blind", "no_cache", "no_rows"):
    add(f"sinks_{name}", DTYPES[:1], v_dim=8, **SINKS, **SPANS[name])
for dtype in DTYPES:
    others = [x for x in DTYPES[:2] if x != dtype]
    add(f"sinks_in_{str(dtype).removeprefix('torch.')}", others, sink_dtype=dtype, **SINKS)
for dim, v_dim in (*HEAD_SIZES, (512, 512), (264, 8), (8, 264)):
    dtypes = DTYPES[:2] if max(dim, v_dim) <= 256 else DTYPES[1:3]
    add(f"values_{v_dim}_keys_{dim}", dtypes, heads=(3, 1), dim=dim, v_dim=v_dim)
