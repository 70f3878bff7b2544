"""How a network's outputs are read as a distribution over actions."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rl_engine.ops import checks as check

_UNBOUNDED = 1e30  # Envs often write float32's largest number for "no bound".


@dataclass(frozen=True, kw_only=True)
class ActionLayout:
    """An action of independent parts: choices, then bits, then reals.

    A row of outputs holds each choice's logits, a logit for each bit and a mean for each real;
    then, unless `log_std` is passed apart, a log std for each real, which is clamped to [-20, 2].
    """

    categories: tuple[int, ...] = ()
    """The number of categories of each choice."""
    bits: int = 0
    reals: int = 0
    squash: bool = False
    """Whether each Gaussian draw goes through tanh."""
    low: tuple[float, ...] | None = None
    """With `high`, the bounds of the reals. Where both are finite, [-1, 1] is mapped onto them."""
    high: tuple[float, ...] | None = None

    discrete: int = field(init=False, repr=False, compare=False)
    """The number of choices and bits."""
    logits: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("categories", "low", "high"):
            given = getattr(self, name)
            if not isinstance(given, Iterable) and (given is not None or name == "categories"):
                raise TypeError(f"{name} must be a sequence; got {type(given).__name__}")
        categories = tuple(check.integer("categories", n, 1, 2**24) for n in self.categories)
        bits, reals = check.integer("bits", self.bits, 0), check.integer("reals", self.reals, 0)
        if not (categories or bits or reals):
            raise ValueError("a layout needs categories, bits or reals; got none")
        tidy: dict[str, object] = {"categories": categories, "bits": bits, "reals": reals}
        tidy |= {"discrete": len(categories) + bits, "logits": sum(categories) + bits}
        if self.low is not None or self.high is not None:
            low, high = (() if x is None else tuple(map(float, x)) for x in (self.low, self.high))
            if not len(low) == len(high) == reals or not all(map(float.__le__, low, high)):
                raise ValueError(
                    f"low and high must hold {reals} numbers each, in order; got {low} and {high}"
                )
            tidy |= {"low": low, "high": high}
        for name, value in tidy.items():
            object.__setattr__(self, name, value)

    def width(self, *, state_dependent_std: bool = False) -> int:
        """The number of outputs in a row."""
        return self.logits + self.reals * (2 if state_dependent_std else 1)


def is_bounded(low: float, high: float) -> bool:
    return max(-low, high) < _UNBOUNDED


def bounds(layout: ActionLayout, like: Tensor) -> Tensor | None:
    """The bounds of real actions as `[4, reals]`: centre, half-width, low and high."""
    if layout.low is None or layout.high is None or not layout.reals:
        return None
    make = _bounds if torch.compiler.is_compiling() else _kept_bounds
    return make(layout.low, layout.high, like.dtype, like.device)


def _bounds(
    low: tuple[float, ...], high: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    columns = [
        ((a + b) / 2, (b - a) / 2, a, b)
        if is_bounded(a, b)
        else (0.0, 1.0, a if a > -_UNBOUNDED else -math.inf, b if b < _UNBOUNDED else math.inf)
        for a, b in zip(low, high, strict=True)
    ]
    return torch.tensor(list(zip(*columns, strict=True)), dtype=dtype, device=device)


_kept_bounds = functools.lru_cache(64)(_bounds)


def check_policy(
    outputs: Tensor,
    layout: ActionLayout,
    log_std: Tensor | None,
    allowed: Tensor | None,
) -> Tensor | None:
    """Checks what defines a batch of distributions, and returns `allowed` as bool."""
    if not isinstance(layout, ActionLayout):
        raise TypeError(f"layout must be an ActionLayout; got {type(layout).__name__}")
    check.floating("outputs", outputs)
    width = layout.width(state_dependent_std=log_std is None)
    if outputs.ndim != 2 or outputs.shape[1] != width:
        hint = ""
        if width > layout.width():
            hint = " (with no log_std, a mean and a log std for each real)"
        raise ValueError(f"outputs must have shape [N, {width}]{hint}; got {list(outputs.shape)}")
    if log_std is not None:
        check.floating("log_std", log_std, (layout.reals,), outputs.device)
    if allowed is None:
        return None
    shape = outputs.shape[0], layout.logits + layout.bits
    return check.flags("allowed", allowed, shape, outputs.device)


def check_draws(draws: Tensor, layout: ActionLayout, mask: Tensor | None = None) -> None:
    """Raises for a choice or a bit that is not one of its categories, where values can be read."""
    if not check.readable(draws) or not layout.discrete:
        return
    picks = draws[:, : layout.discrete]
    sizes = torch.tensor([*layout.categories, *[2] * layout.bits], device="cpu")
    wrong = ~((picks >= 0) & (picks < sizes) & (picks == picks.floor()))
    wrong = wrong if mask is None else wrong & mask[:, None]
    if wrong.any():
        row, part = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"draws[{row}, {part}] must be a whole number in [0, {sizes[part]}); "
            f"got {picks[row, part].item():g}"
        )
