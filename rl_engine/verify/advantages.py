"""`group_advantages`: its oracle, inputs and cases."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import Table


def oracle(
    rewards: Tensor, *, baseline: str = "mean", scale: str = "group", eps: float = 1e-6
) -> dict[str, Tensor]:
    groups = [
        {i: reward for i, reward in enumerate(group) if not math.isnan(reward)}
        for group in rewards.tolist()
    ]
    batch = [reward for group in groups for reward in group.values()]
    advantages = torch.zeros(rewards.shape, dtype=torch.float64)
    for g, group in enumerate(groups):
        if len(set(group.values())) < 2:
            continue
        spread = statistics.stdev(batch if scale == "batch" else group.values()) + eps
        for i, reward in group.items():
            peers = [x for j, x in group.items() if baseline == "mean" or j != i]
            advantages[g, i] = (reward - statistics.mean(peers)) / (scale == "none" or spread)
    return {"out": advantages}


def build(
    make: Maker,
    shape: Sequence[int] = (7, 9),
    *,
    scored: float = 1.0,
    degenerate: bool = False,
    **options: Any,
) -> Inputs:
    """Builds the inputs. With `degenerate`, the first groups are all equal, equal but for a NaN, of
    one score, and of none."""
    rewards = make.normal(shape) + make.normal((shape[0], 1), 2.0)
    keep = make.flags(shape, scored)
    if degenerate:
        rewards[:2] = 0.35
        keep[:2], keep[2:4] = True, False
        keep[1, 0], keep[2, -1] = False, True
    return {"rewards": make.floats(rewards, keep), **options}


GROUP_ADVANTAGES = Table("group_advantages", build, Against(oracle), kernels_on=())
add = GROUP_ADVANTAGES.add

add("defaults", tag="quick")
for baseline in ("mean", "leave_one_out"):
    for scale in ("group", "batch", "none"):
        options: Inputs = {"baseline": baseline, "scale": scale}
        add(f"{baseline}_{scale}", eps=0.1, **options)
        add(f"{baseline}_{scale}_unscored", scored=0.7, degenerate=True, **options)
        add(f"{baseline}_{scale}_eps_0", [torch.float32], degenerate=True, eps=0.0, **options)
        add(f"{baseline}_{scale}_lone_samples", [torch.float32], shape=(3, 1), **options)
add("pairs", shape=(5, 2), baseline="leave_one_out")
add("nothing_scored", scored=0.0, scale="batch")
add("no_groups", shape=(0, 4), scale="batch")
add("no_samples", shape=(3, 0))
for layout in (*LAYOUTS, "expanded"):
    add(layout, layout=layout, scored=0.8)
