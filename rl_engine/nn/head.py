"""Converts between an action space and the flat layout that `rl_engine.ops` works on."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.errors import UserError
from rl_engine.nested import Nested, is_branch, named_leaves
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.spaces import Path, at, leaf_spaces, nest
from rl_engine.ops.actions.layout import bounds, is_bounded


class _Part(NamedTuple):
    """One leaf of the action space."""

    path: Path
    shape: tuple[int, ...]
    columns: slice
    """Its columns among the choices and bits, or among the reals."""
    mask_size: int
    """The width of its mask, which is 0 for reals."""


@fast_paths_skip("condition", "sample", "logprob_entropy", "actions", "allowed")
class ActionHead(nn.Module):
    """The distribution over the actions of `space`: categorical, Bernoulli, Gaussian or a mix.

    It reads `[N, width]` outputs: the logits of every Discrete and MultiDiscrete part, those of
    every MultiBinary, the means of every Box and, with `state_dependent_std`, their log stds.
    """

    _first: Tensor | None
    _whole: Tensor | None

    def __init__(
        self,
        space: Space[Any],
        *,
        state_dependent_std: bool = False,
        log_std_init: float = 0.0,
        squash: bool = False,
    ) -> None:
        super().__init__()
        leaves = leaf_spaces(space)
        categories: list[int] = []
        first: list[int] = []
        low: list[float] = []
        high: list[float] = []
        whole: list[bool] = []
        self._parts: list[_Part] = []
        for path, leaf in sorted(leaves, key=lambda pair: _rank(pair[1])):
            shape = tuple(leaf.shape or ())
            count, begin = math.prod(shape), len(low if isinstance(leaf, spaces.Box) else first)
            if isinstance(leaf, spaces.Box):
                low += leaf.low.ravel().tolist()
                high += leaf.high.ravel().tolist()
                whole += [not np.issubdtype(leaf.dtype, np.floating)] * count
                mask_size = 0
            elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                sizes = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
                categories += sizes.tolist()
                first += np.ravel(leaf.start).tolist()
                mask_size = int(sizes.sum())
            else:
                first += [0] * count
                mask_size = 2 * count
            self._parts.append(_Part(path, shape, slice(begin, begin + count), mask_size))
        if not first and not low:
            raise UserError(f"the action space {space} holds nothing to choose")
        if squash and not all(map(is_bounded, low, high)):
            raise UserError(f"squash needs finite action bounds, but the space is {space}")

        self.layout = ops.ActionLayout(
            categories=tuple(categories),
            bits=len(first) - len(categories),
            reals=len(low),
            squash=squash,
            low=tuple(low),
            high=tuple(high),
        )
        self.width = self.layout.width(state_dependent_std=state_dependent_std)
        self.mask_sizes: Nested = nest((p.path, p.mask_size) for p in self._parts if p.mask_size)
        """The width of each part's mask, nested as the space is."""
        self._in_order = sorted(
            self._parts, key=lambda p: [path for path, _ in leaves].index(p.path)
        )
        self.register_buffer("_first", torch.tensor(first) if any(first) else None, False)
        self.register_buffer("_whole", torch.tensor(whole) if any(whole) else None, False)
        self.gives_views = not any(first) and not any(whole)
        """Whether the result of `actions` shares the memory of what was sampled."""
        learned = low and not state_dependent_std
        log_std = torch.full((len(low),), log_std_init, dtype=torch.float32)
        self.log_std = nn.Parameter(log_std) if learned else None

    def condition(self, outputs: Tensor, draws: Tensor) -> Tensor:
        """Return what the ops take with `layout` to score `draws`: here, the outputs unchanged."""
        return outputs

    def sample(
        self,
        outputs: Tensor,
        masks: Nested | None = None,
        *,
        deterministic: bool = False,
        generator: torch.Generator | None = None,
    ) -> ops.SampledActions:
        """Draw allowed actions, or with `deterministic` take the most likely ones."""
        return ops.sample_actions(
            outputs,
            self.layout,
            log_std=self.log_std,
            allowed=self.allowed(masks),
            deterministic=deterministic,
            generator=generator,
        )

    def logprob_entropy(
        self, outputs: Tensor, draws: Tensor, masks: Nested | None = None
    ) -> ops.LogprobEntropy:
        """Return the log-probs `[N]` of `draws`, and the distributions' entropies `[N]`."""
        outputs, allowed = self.condition(outputs, draws), self.allowed(masks)
        return ops.action_logprob_entropy(
            outputs, draws, self.layout, log_std=self.log_std, allowed=allowed
        )

    def actions(self, sampled: ops.SampledActions) -> Nested:
        """Return sampled actions as an env takes them. Those of a Box of integers are rounded."""
        choices = sampled.choices if self._first is None else sampled.choices + self._first
        reals = sampled.controls
        reals = reals if self._whole is None else reals.round().where(self._whole, reals)
        return nest(
            (p.path, (choices if p.mask_size else reals)[:, p.columns].view(-1, *p.shape))
            for p in self._in_order
        )

    def draws(self, actions: Nested) -> Tensor:
        """Convert an env's actions back to draws. A real that was clipped stays at its bound."""
        flat = [at(actions, p.path).reshape(-1, math.prod(p.shape)).float() for p in self._parts]
        draws = flat[0] if len(flat) == 1 else torch.cat(flat, 1)
        if self._first is None and not self.layout.reals:
            return draws
        choices, reals = draws.split([self.layout.discrete, self.layout.reals], 1)
        if (table := bounds(self.layout, draws)) is not None:
            reals = ((reals - table[0]) / table[1]).where(table[1] > 0, 0.0)
            reals = reals.clamp(-1 + 1e-6, 1 - 1e-6).atanh() if self.layout.squash else reals
        return torch.cat([choices if self._first is None else choices - self._first, reals], 1)

    def _unit_actions(self, actions: Nested) -> Tensor:
        """Return an env's bounded real actions as `[N, reals]`, on a scale of -1 to 1."""
        parts = [p for p in self._parts if not p.mask_size]
        flat = [at(actions, p.path).reshape(-1, math.prod(p.shape)).float() for p in parts]
        reals = flat[0] if len(flat) == 1 else torch.cat(flat, 1)
        table: Any = bounds(self.layout, reals)
        return (reals - table[0]) / table[1].clamp(min=1e-30)

    def allowed(self, masks: Nested | None) -> Tensor | None:
        """Join nested masks `[N, size]` into one matrix. A part with no mask allows everything."""
        if masks is None:
            return None
        given = named_leaves(masks, "masks")
        if not given:
            return None
        some = next(iter(given.values()))
        columns = []
        for part in self._parts:
            if not part.mask_size:
                continue
            name = ".".join(("masks", *map(str, part.path)))
            mask, shape = given.pop(name, None), (some.shape[0], part.mask_size)
            if mask is not None and mask.shape != shape:
                raise UserError(f"{name} must have shape {list(shape)}; got {list(mask.shape)}")
            columns.append(some.new_ones(shape, dtype=torch.bool) if mask is None else mask.bool())
        if given:
            nested = "nested as the action space is, and " if is_branch(self.mask_sizes) else ""
            raise UserError(f"{min(given)} fits no action: masks are {nested}for discrete parts")
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


def _rank(space: Space[Any]) -> int:
    """Return a space's place in the layout: choices first, then bits, then reals."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return 0
    if isinstance(space, spaces.MultiBinary):
        return 1
    if isinstance(space, spaces.Box):
        return 2
    raise UserError(f"no built-in policy gives actions of {space}")
