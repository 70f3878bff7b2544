"""`gated_delta_rule` and `gated_linear_attention`: their oracle, inputs and cases."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.attention import TREES, group, tree
from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker, side_by_side
from rl_engine.verify.table import DTYPES, Table


def oracle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    offsets: Tensor,
    beta: Tensor | None = None,
    parents: Tensor | None = None,
    initial: Tensor | None = None,
    finals: Sequence[int] = (),
    scale: float | None = None,
    normalize: bool = False,
    dtypes: object = None,
) -> dict[str, Tensor]:
    """The recurrence as it is defined, one token after another."""
    # This makes both results depend on every input, as the op's do.
    zero = sum(x.flatten()[:0].sum() for x in (q, k, v, g, beta, initial) if x is not None)
    if normalize:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = q * (q.shape[2] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    blank = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
    qs, ks, vs, decays = q[..., None].unbind(), k[..., None].unbind(), v.unbind(), g.exp().unbind()
    starts = iter(() if initial is None else initial)
    outs: list[Tensor] = []
    ends: list[Tensor] = []
    for i, (first, end) in enumerate(pairwise(offsets.tolist())):
        parent = -1 if parents is None else int(parents[i])
        state = next(starts, blank) if parent < 0 else ends[parent]
        for t in range(first, end):
            state, written = decays[t][:, None, None] * state, vs[t]
            if beta is not None:
                written = beta[t, :, None] * (written - (state * ks[t]).sum(1))
            state = state + ks[t] * written[:, None]
            outs.append((state * qs[t]).sum(1))
        ends.append(state)
    out = torch.stack(outs) if outs else v
    states = torch.stack([blank, *(ends[i] for i in finals)])[1:]
    return {"out": out + zero, "states": states + zero}


def build(
    make: Maker,
    lengths: Sequence[int] = (11, 5, 0, 7, 3, 6),
    parents: Sequence[int] | None = (-1, 0, 0, 2, 1, -1),
    *,
    delta: bool = True,
    heads: tuple[int, int] = (2, 4),
    dims: tuple[int, int] = (10, 22),
    decay: float = 0.2,
    resets: tuple[float, float] | None = None,
    betas: tuple[float, float] = (0.0, 1.0),
    key_length: float = 1.0,
    alike: float = 0.0,
    initial: bool = False,
    finals: Sequence[int] | None = (),
    merged: bool = False,
    tied: bool = False,
    frozen: Sequence[str] = (),
    types: dict[str, torch.dtype] | None = None,
    **options: Any,
) -> Inputs:
    """Builds segments of `lengths`. `heads` and `dims` are those of k and of v.

    `decay` is the mean of `-g`, and `resets` a share of the tokens and the `g` that they get.
    `alike` pulls all keys towards one direction. `finals=None` asks for every segment's state.
    """
    tokens, kinds = sum(lengths), {"g": torch.float32, "initial": torch.float32, **(types or {})}
    keys, gates = (tokens, heads[0], dims[0]), (tokens, heads[1])
    k = make.normal(keys) + alike * make.normal(keys[1:])
    values = {
        "q": make.normal(keys),
        "k": key_length * make.uniform((*keys[:2], 1), 0.9, 1.0) * k / k.norm(dim=2, keepdim=True),
        "v": make.normal((*gates, dims[1])) + 0.35,
        "g": make.uniform(gates, -2 * decay, 0.0),
    }
    if resets:
        values["g"].masked_fill_(make.flags(gates, resets[0]), resets[1])
    if delta:
        values["beta"] = make.uniform(gates, *betas)
    if initial:
        roots = len(lengths) if parents is None else list(parents).count(-1)
        values["initial"] = make.normal((roots, heads[1], *dims))
    inputs = {
        name: make.floats(x, dtype=kinds.get(name)).requires_grad_(name not in frozen)
        for name, x in values.items()
    }
    if merged:
        inputs |= zip("qkv", side_by_side(*(inputs[x] for x in "qkv"), leading=1), strict=True)
    if tied:
        inputs["q"] = inputs["k"]
    return {
        **inputs,
        "offsets": torch.tensor([0, *accumulate(lengths)]),
        "parents": None if parents is None else torch.tensor(parents, dtype=torch.int64),
        "finals": tuple(range(len(lengths)) if finals is None else finals),
        **options,
    }


def _result_dtypes(inputs: Inputs) -> dict[str, torch.dtype]:
    dtype = inputs["v"].dtype
    return {"out": dtype, "states": torch.promote_types(dtype, torch.float32)}


def _table(op: str, delta: bool) -> Table:
    judge = Against(oracle, multiplies="v", dtypes=_result_dtypes, cancels=True)
    return Table(
        op, partial(build, delta=delta), judge, kernels_on=("cpu",), gpu_libraries=("fla",)
    )


GATED_DELTA_RULE = _table("gated_delta_rule", delta=True)
GATED_LINEAR_ATTENTION = _table("gated_linear_attention", delta=False)

STATES: Inputs = {"initial": True, "finals": None}
EVERY_OPTION: Inputs = {"initial": True, "finals": (4, 2, 0, 4, 5), "scale": 0.37}
# Its segments end at different places in a chunk, and the second root's rows are one run.
LONG: Inputs = tree((70, 17, 66, 0, 33, 9, 60), (-1, 0, 0, 2, 3, -1, 5))
LONG |= {"heads": (1, 2), "dims": (8, 6), "decay": 0.03}
ONE, TWO = DTYPES[:1], DTYPES[:2]

for table in (GATED_DELTA_RULE, GATED_LINEAR_ATTENTION):
    add = table.add
    every: Inputs = EVERY_OPTION | ({"normalize": True} if table is GATED_DELTA_RULE else {})
    add("defaults", tag="quick")
    add("every_option", tag="quick", **every)
    add("states_unused", ONE, unused=("states",), **every)
    add("out_unused", ONE, unused=("out",), **every)
    add("finals_from_zeros", ONE, finals=None)
    add("zero_scale", ONE, scale=0.0, **STATES)
    add("q_is_k", ONE, tied=True)
    add("merged", TWO, merged=True, **every)
    add("narrow_gates", DTYPES[1:3], types={"g": torch.bfloat16, "beta": torch.float16})
    add("narrow_keys", ONE, types={"q": torch.bfloat16, "k": torch.float16}, **every)
    names = {"q", "k", "v", "g", "initial"} | ({"beta"} if table is GATED_DELTA_RULE else set())
    for name in sorted(names):
        add(f"{name}_alone", ONE, frozen=sorted(names - {name}), **every)

    for name, shape in TREES.items():
        add(name, TWO, heads=(1, 2), dims=(4, 6), **shape)
        add(f"{name}_states", DTYPES[::3], heads=(1, 2), dims=(4, 6), **shape, **STATES)
    for heads in ((1, 1), (3, 3), (1, 5), (1, 37), (16, 32)):
        add(f"heads_{heads[0]}_for_{heads[1]}", TWO, heads=heads, dims=(6, 4), **every)
    for dims in ((1, 1), (3, 33), (16, 16), (33, 7), (64, 80), (128, 128), (256, 144)):
        add(f"dims_{dims[0]}_by_{dims[1]}", TWO, heads=(1, 1), dims=dims, **EVERY_OPTION)
    for length in (15, 16, 17, 32, 63, 64, 65):
        add(f"length_{length}", ONE, heads=(1, 1), dims=(8, 8), **group(length, length, 2))

    add("long", **LONG, **STATES)
    add("no_decay", ONE, **LONG | {"decay": 0.0})
    add("strong_decay", TWO, **LONG | {"decay": 40.0}, **STATES)
    for name, g in {"rare_strong_decay": -1e4, "lowest_g": -3e38, "resets": -math.inf}.items():
        add(name, TWO, resets=(0.05, g), **LONG, **STATES)
    add("only_resets", ONE, resets=(1.0, -math.inf), **STATES)
    real = {"heads": (2, 4), "dims": (128, 128), "decay": 0.03}
    add("real_heads", DTYPES[1:2], tag="heavy", **real, **group(70, 33, 7))

    for layout in (*LAYOUTS, "mixed"):
        add(layout, TWO, layout=layout, **every)
    for name in ("k", "g", "initial"):
        add(f"expanded_{name}", ONE, layout={name: "expanded"}, **every)

add = GATED_DELTA_RULE.add
add("long_keys_normalized", TWO, key_length=30.0, normalize=True)
add("keys_as_short_as_the_epsilon", ONE, key_length=1e-3, normalize=True)
add("zero_keys", ONE, key_length=0.0, normalize=True)
add("zero_beta", ONE, betas=(0.0, 0.0), **STATES)
add("beta_up_to_two", TWO, betas=(0.0, 2.0), **LONG)
# A series for the chunk's triangular inverse would blow up here.
add("keys_alike", TWO, alike=5.0, betas=(0.9, 1.0), **LONG)
