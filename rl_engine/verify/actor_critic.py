"""`actor_critic_loss` and `value_loss`: their oracles, inputs and cases."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.ops import ActionLayout
from rl_engine.verify import actions
from rl_engine.verify.compare import Against, in_fp64
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Table


def _mean(x: Tensor) -> Tensor:
    return x.sum() / max(x.numel(), 1)


def value_oracle(
    values: Tensor,
    returns: Tensor,
    *,
    old_values: Tensor | None = None,
    clip: float | None = None,
    mask: Tensor | None = None,
) -> dict[str, Tensor]:
    keep = torch.ones_like(values, dtype=torch.bool) if mask is None else mask != 0
    values, returns = values[keep], returns.detach()[keep]
    errors = (values - returns) ** 2
    if clip is not None and old_values is not None:
        old = old_values.detach()[keep]
        errors = errors.maximum((values.clamp(old - clip, old + clip) - returns) ** 2)
    return {"out": _mean(errors)}


def oracle(
    outputs: Tensor,
    draws: Tensor,
    advantages: Tensor,
    layout: ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    values: Tensor | None = None,
    returns: Tensor | None = None,
    old_values: Tensor | None = None,
    mask: Tensor | None = None,
    normalize_advantages: bool = False,
    clip: float | None = 0.2,
    dual_clip: float | None = None,
    kl_coef: float = 0.0,
    value_clip: float | None = None,
    value_coef: float = 0.5,
    entropy_coef: float = 0.0,
) -> dict[str, Tensor]:
    keep = torch.ones(len(outputs), dtype=torch.bool) if mask is None else mask != 0
    allowed = None if allowed is None else allowed[keep]
    policy = actions.oracle(outputs[keep], draws[keep], layout, log_std=log_std, allowed=allowed)
    a = advantages.detach()[keep]
    if normalize_advantages and len(a) > 1:
        a = (a - a.mean()) / (a.std() + 1e-8)

    gain = a * policy["logprobs"]
    kl = clipped = value = torch.zeros((), dtype=torch.float64)
    if old_logprobs is not None:
        log_ratio = (policy["logprobs"] - old_logprobs.detach()[keep]).clamp(-20, 20)
        ratio, width = log_ratio.exp(), math.inf if clip is None else clip
        gain = (a * ratio).minimum(a * ratio.clamp(1 - width, 1 + width))
        if dual_clip is not None:
            gain = gain.where(a >= 0, gain.maximum(dual_clip * a))
        kl, clipped = _mean(ratio - 1 - log_ratio), _mean((gain != a * ratio).double())
    if values is not None and returns is not None:
        errors = value_oracle(values, returns, old_values=old_values, clip=value_clip, mask=mask)
        value = errors["out"]
    stats = {
        "policy_loss": -_mean(gain),
        "value_loss": value,
        "entropy": _mean(policy["entropy"]),
        "approx_kl": kl,
        "clip_fraction": clipped,
    }
    loss = -_mean(gain) + value_coef * value + kl_coef * kl - entropy_coef * stats["entropy"]
    return {"loss": loss} | {f"stats.{name}": x.detach() for name, x in stats.items()}


def build_values(
    make: Maker,
    shape: Sequence[int] = (21,),
    *,
    kept: float | None = None,
    mask_dtype: torch.dtype = torch.bool,
    **options: Any,
) -> Inputs:
    """Builds the inputs of `value_loss`. A mask keeps the share `kept`; the rest is NaN."""
    keep = None if kept is None else make.flags(shape, kept)
    values = make.normal(shape, 2.0)
    return {
        "values": make.floats(values.clone(), keep).requires_grad_(),
        "returns": make.floats(values + make.normal(shape), keep),
        "old_values": make.floats(values + make.normal(shape, 0.5), keep),
        "mask": make.mask(keep, mask_dtype),
        **options,
    }


def build(
    make: Maker,
    rows: int = 45,
    *,
    drift: float | None = 0.4,
    advantage: tuple[float, float] = (0.35, 1.0),
    without: Sequence[str] = (),
    frozen: Sequence[str] = (),
    **options: Any,
) -> Inputs:
    """Builds the inputs of `actor_critic_loss`.

    `drift` is the std of the log-ratios, and `advantage` the mean and std of the advantages.
    """
    names = ("actions", "own_std", "spread", "allowed", "allowed_dtype", "banned")
    policy = actions.build_scored(make, rows, **{x: options.pop(x) for x in names if x in options})
    inputs = policy | build_values(make, (rows,), **options)
    keep = None if inputs["mask"] is None else inputs["mask"].cpu() != 0
    inputs["advantages"] = make.floats(advantage[0] + advantage[1] * make.normal((rows,)), keep)
    if drift is not None:
        old = actions.oracle(**in_fp64(policy))["logprobs"].detach() + make.normal((rows,), drift)
        inputs["old_logprobs"] = make.floats(old, keep, torch.float32)
    inputs["outputs"] = make.floats(policy["outputs"].detach().cpu(), keep).requires_grad_()
    inputs["draws"] = make.floats(policy["draws"].cpu(), keep, torch.float32)
    if keep is not None and "allowed" in inputs:
        inputs["allowed"][~keep] = 0
    for name in frozen:
        inputs[name].requires_grad_(False)
    return {name: x for name, x in inputs.items() if name not in without}


EVERY_OPTION: Inputs = {
    "kept": 0.8,
    "normalize_advantages": True,
    "clip": 0.15,
    "dual_clip": 1.3,
    "kl_coef": 0.3,
    "value_clip": 0.35,
    "value_coef": 0.7,
    "entropy_coef": 0.2,
}
NO_CRITIC: Inputs = {"without": ("values", "returns", "old_values")}
OPTIONS: dict[str, Inputs] = {
    "defaults": {},
    **{name: {name: value} for name, value in EVERY_OPTION.items()},
    "no_clip": {"clip": None, "kl_coef": 0.3},
    "dual_clip_alone": {"clip": None, "dual_clip": 1.3},
    "clip_0": {"clip": 0.0, "value_clip": 0.0},
    "clip_above_1": {"clip": 1.5, "drift": 1.5},
    "negative_entropy_coef": {"entropy_coef": -0.2},
    "a2c": {"drift": None, "entropy_coef": 0.2, "kept": 0.8},
    "reinforce": {"drift": None, "normalize_advantages": True, **NO_CRITIC},
    "ratios_past_the_clamp": {"drift": 30.0, "dual_clip": 3.0, "actions": actions.LAYOUT["choice"]},
    "equal_advantages": {"advantage": (0.35, 0.0), "normalize_advantages": True},
    "nothing_unmasked": EVERY_OPTION | {"kept": 0.0},
    "mask_of_floats": EVERY_OPTION | {"mask_dtype": torch.float32},
    "frozen_std": {"frozen": ["log_std"], "entropy_coef": 0.2},
    "frozen_policy": {"frozen": ["outputs", "log_std"]},
    "frozen_critic": {"frozen": ["values"]},
}

ACTOR_CRITIC_LOSS = Table("actor_critic_loss", build, Against(oracle), kernels_on=("cpu",))
actions.add_policies(ACTOR_CRITIC_LOSS, **EVERY_OPTION)
for name, options in OPTIONS.items():
    ACTOR_CRITIC_LOSS.add(name, DTYPES[::3], **options)

VALUE_LOSS = Table("value_loss", build_values, Against(value_oracle), kernels_on=())
add = VALUE_LOSS.add

add("defaults")
add("every_option", tag="quick", shape=(5, 7), clip=0.35, kept=0.8)
add("clip_0", DTYPES[::3], clip=0.0)
add("nothing_unmasked", clip=0.35, kept=0.0)
add("mask_of_integers", kept=0.5, mask_dtype=torch.int64)
add("scalar", shape=(), clip=0.35)
add("empty", shape=(0, 3))
for layout in (*LAYOUTS, "expanded"):
    add(layout, DTYPES[:1], shape=(5, 7), layout=layout, clip=0.35, kept=0.8)
