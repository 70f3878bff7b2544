"""The arguments of the actor-critic loss's back ends, in the order that the kernel takes them."""

import math
from typing import NamedTuple

from torch import Tensor

from rl_engine.ops import checks as check

STATS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


class Targets(NamedTuple):
    """The tensors that get no gradient, each with a row per sample."""

    draws: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None
    returns: Tensor | None
    old_values: Tensor | None
    mask: Tensor | None


class Coefficients(NamedTuple):
    """The loss's weights and clip ranges. An infinite range turns that clip off."""

    normalize_advantages: bool
    clip: float
    dual_clip: float
    kl_coef: float
    value_clip: float
    value_coef: float
    entropy_coef: float


def make_coefficients(
    normalize_advantages: bool = False,
    clip: float | None = 0.2,
    dual_clip: float | None = None,
    kl_coef: float = 0.0,
    value_clip: float | None = None,
    value_coef: float = 0.5,
    entropy_coef: float = 0.0,
) -> Coefficients:
    return Coefficients(
        bool(normalize_advantages),
        math.inf if clip is None else check.number("clip", clip, 0.0),
        math.inf if dual_clip is None else check.number("dual_clip", dual_clip, 1.0, above=True),
        check.number("kl_coef", kl_coef, 0.0),
        math.inf if value_clip is None else check.number("value_clip", value_clip, 0.0),
        check.number("value_coef", value_coef, 0.0),
        check.number("entropy_coef", entropy_coef),
    )
