"""`gae` and `vtrace`: their oracles, inputs and cases."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.logprobs import MASK_DTYPES
from rl_engine.verify.table import DTYPES, Table

Step = dict[str, float]
Rule = Callable[[Step, float, float], tuple[float, float]]
"""(step, delta, the next step's discounted `return - value`) -> (advantage, `return - value`)."""


def gae_oracle(*, lam: float, **inputs: Any) -> dict[str, Tensor]:
    def rule(step: Step, delta: float, later: float) -> tuple[float, float]:
        return delta + lam * later, delta + lam * later

    return _scan(rule, **inputs)


def vtrace_oracle(
    *, lam: float = 1.0, rho_clip: float = 1.0, c_clip: float = 1.0, **inputs: Any
) -> dict[str, Tensor]:
    def rule(step: Step, delta: float, later: float) -> tuple[float, float]:
        ratio = math.exp(step["log_ratios"])
        rho, trace = min(ratio, rho_clip), lam * min(ratio, c_clip)
        return rho * (delta + later), rho * delta + trace * later

    return _scan(rule, **inputs)


def _scan(rule: Rule, *, dim: int, gamma: float | Tensor, **given: Any) -> dict[str, Tensor]:
    """Walks each lane backwards, one Python float at a time."""
    shape = given["rewards"].shape
    gamma = torch.as_tensor(gamma, dtype=torch.float64)
    if gamma.ndim == 1:
        gamma = gamma.view([-1] + [1] * (len(shape) - 1)).movedim(0, dim)
    tensors = {name: x for name, x in given.items() if x is not None} | {"gamma": gamma}
    columns = {n: x.expand(shape).movedim(dim, -1).flatten().tolist() for n, x in tensors.items()}

    count, steps = shape.numel(), shape[dim]
    advantages, returns = [0.0] * count, [0.0] * count
    for i in reversed(range(count)):
        if i % steps == steps - 1:
            next_value = excess = 0.0
        step = {name: column[i] for name, column in columns.items()}
        if not step.get("mask", True):
            continue
        bootstrap = 0.0 if step.get("terminated") else step.get("next_values", next_value)
        delta = step["rewards"] + step["gamma"] * bootstrap - step["values"]
        ends = step.get("terminated") or step.get("truncated")
        advantages[i], excess = rule(step, delta, 0.0 if ends else step["gamma"] * excess)
        returns[i], next_value = step["values"] + excess, step["values"]

    lanes = given["rewards"].movedim(dim, -1).shape
    return {
        name: torch.tensor(flat, dtype=torch.float64).view(lanes).movedim(-1, dim)
        for name, flat in (("advantages", advantages), ("returns", returns))
    }


def build(
    make: Maker,
    shape: Sequence[int] = (5, 19),
    *,
    dim: int = 1,
    gamma: float = 0.93,
    gamma_shape: Sequence[int] | None = None,
    bootstrap: bool = False,
    terminations: float = 0.0,
    truncations: float = 0.0,
    kept: float | None = None,
    flag_dtype: torch.dtype = torch.bool,
    reward_dtype: torch.dtype | None = None,
    ratio_std: float | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Inputs:
    """Builds the inputs of a scan.

    `terminations`, `truncations` and `kept` are shares of the steps. `bootstrap` passes
    `next_values`, and `gamma_shape` a tensor of discounts.
    """
    keep = None if kept is None else make.flags(shape, kept)
    terminated = make.flags(shape, terminations)
    inputs: Inputs = {
        "rewards": make.floats(make.normal(shape) + 0.35, keep, reward_dtype),
        "values": make.floats(make.normal(shape, 2.0), keep).requires_grad_(requires_grad),
        "dim": dim,
        "gamma": gamma,
        "mask": make.mask(keep, flag_dtype),
    }
    if ratio_std is not None:
        inputs["log_ratios"] = make.floats(make.normal(shape, ratio_std), keep)
    if bootstrap:
        read = ~terminated if keep is None else keep & ~terminated
        inputs["next_values"] = make.floats(make.normal(shape, 2.0), read)
    if terminations:
        inputs["terminated"] = make.mask(terminated, flag_dtype)
    if truncations:
        inputs["truncated"] = make.mask(make.flags(shape, truncations), flag_dtype)
    if gamma_shape is not None:
        hidden = keep if tuple(gamma_shape) == tuple(shape) else None
        inputs["gamma"] = make.floats(make.uniform(gamma_shape, 0.5, 1.0), hidden)
    return inputs | options


GAE = Table("gae", partial(build, lam=0.85), Against(gae_oracle))
VTRACE = Table("vtrace", partial(build, ratio_std=0.6), Against(vtrace_oracle))

ENDS: Inputs = {"bootstrap": True, "terminations": 0.15, "truncations": 0.15}
EVERY_OPTION: Inputs = ENDS | {"kept": 0.75, "lam": 0.85}


def add(
    name: str,
    dtypes: Sequence[torch.dtype] = DTYPES,
    lanes: int = 11,
    steps: int = 19,
    per_step_gamma: bool = False,
    **options: Any,
) -> None:
    """Adds a case to both ops, as `[B, T]` and as `[T, B]`."""
    for table in (GAE, VTRACE):
        for order, shape, dim in (("bt", (lanes, steps), 1), ("tb", (steps, lanes), 0)):
            gamma: Inputs = {"gamma_shape": shape} if per_step_gamma else {}
            table.add(f"{name}_{order}", dtypes, shape=shape, dim=dim, **gamma, **options)


add("plain")
add("every_option", tag="quick", per_step_gamma=True, **EVERY_OPTION)
add("next_values", bootstrap=True)
add("terminated", terminations=0.2)
add("truncated", bootstrap=True, truncations=0.2)
add("both_flags", bootstrap=True, terminations=0.4, truncations=0.4)
add("gaps", kept=0.5)
add("gaps_and_ends", kept=0.5, terminations=0.2)
add("nothing_unmasked", kept=0.0)
add("undiscounted", DTYPES[:1], gamma=1.0, lam=1.0)
add("gamma_0", DTYPES[:1], gamma=0.0)
add("lam_0", DTYPES[:1], lam=0.0)
add("gamma_0_dim", gamma_shape=())
add("gamma_along_dim", gamma_shape=(19,), kept=0.75)
add("gamma_along_dim_square", DTYPES[:1], lanes=19, gamma_shape=(19,))
add("fp32_rewards", DTYPES[1:3], reward_dtype=torch.float32, **EVERY_OPTION)
add("values_require_grad", DTYPES[:1], requires_grad=True)
add("no_lanes", lanes=0, **EVERY_OPTION)
add("no_steps", steps=0, **EVERY_OPTION)
for size in (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33):
    add(f"lanes_{size}", DTYPES[:2], lanes=size, steps=9, **EVERY_OPTION)
    add(f"steps_{size}", DTYPES[:2], lanes=17, steps=size, kept=0.8, terminations=0.1)
for size in (1023, 1024, 1025, 2049):
    add(f"lanes_{size}", DTYPES[:1], lanes=size, steps=3, **ENDS)
    add(f"steps_{size}", DTYPES[:1], lanes=3, steps=size, gamma=0.99, lam=0.97)
add("long_gaps", DTYPES[:1], lanes=3, steps=2051, kept=0.01)
add("many_steps", DTYPES[:1], tag="heavy", lanes=131, steps=521, **EVERY_OPTION)
for flag_dtype in MASK_DTYPES:
    add(f"flags_{str(flag_dtype)[6:]}", DTYPES[:1], flag_dtype=flag_dtype, **EVERY_OPTION)
for layout in (*LAYOUTS, "expanded", "mixed"):
    add(layout, layout=layout, per_step_gamma=True, **EVERY_OPTION)
add("values_transposed", layout={"values": "transposed"}, **EVERY_OPTION)

for table in (GAE, VTRACE):
    table.add("one_dim", shape=(37,), dim=0, gamma_shape=(37,), **EVERY_OPTION)
    table.add("gamma_per_lane", gamma_shape=(5, 1))
    table.add("gamma_broadcast", shape=(3, 9, 5), dim=1, gamma_shape=(1, 9, 5))
    for shape in ((3, 9, 5), (2, 5, 3, 9)):
        for dim in range(-len(shape), len(shape)):
            table.add(
                f"{len(shape)}_dims_along_{dim}",
                DTYPES[:1],
                shape=shape,
                dim=dim,
                gamma_shape=(shape[dim],),
                layout="mixed" if dim < 0 else "contiguous",
                **EVERY_OPTION,
            )
VTRACE.add("rho_above_c", rho_clip=1.7, c_clip=0.8, **EVERY_OPTION)
VTRACE.add("c_above_rho", shape=(19, 11), dim=0, rho_clip=0.6, c_clip=1.3, **EVERY_OPTION)
VTRACE.add("ratios_overflow", ratio_std=100.0, exact_zeros=False)
