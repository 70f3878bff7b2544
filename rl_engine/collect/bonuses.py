"""Exploration bonuses: rewards for reaching observations that are new."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine import nn
from rl_engine.envs import space_layout
from rl_engine.envs.transforms.moments import Moments
from rl_engine.envs.transforms.normalization import standardized
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves
from rl_engine.nn.spaces import at, leaf_spaces
from rl_engine.runs.seeds import derive_seed, restore_generator
from rl_engine.settings import ChangeIsReported, Needs, Settings

_TABLE_BITS = 22
_DIRECTIONS = 8  # A grid with more axes would put every observation in a cell of its own.
_DEFAULT_BOUND = 5.0  # stands in for a bound that is missing, or so far out as to mean the same
_LARGEST_BOUND = 1000.0
_BATCH = 64  # observations in each of the predictor's steps
_CHUNK = 1024  # the most observations in each pass without a gradient
_HIDDEN, _OUTPUTS = 128, 32
_CLIP = 5.0  # of standardised observations, and of the novelty


@dataclass(frozen=True, kw_only=True)
class BonusConfig(Settings):
    """A reward for novelty, which is learned from but never counts in `episode_return`."""

    bonus: Literal["none", "count", "rnd"] = "none"
    """Novelty is 1 / sqrt(visits), or the error of random network distillation over its mean."""
    bonus_coef: Annotated[float, Needs("bonus")] = 0.1
    """The bonus is this times the novelty. It is added after any scaling of the rewards."""
    final_bonus_coef: Annotated[float | None, Needs("bonus")] = None
    """The bonus's weight at the end of the run; by default it stays at bonus_coef."""
    bonus_bins: Annotated[int, Needs("bonus", "count")] = 20
    """For counts, the cells that each real number's range is cut into."""
    bonus_lr: Annotated[ChangeIsReported[float], Needs("bonus", "rnd")] = 1e-3
    """For distillation, the predictor's learning rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "bonus_coef", "final_bonus_coef", "bonus_lr")
        self._require("bonus_bins", 1 <= self.bonus_bins <= 10**6, "between 1 and 1,000,000")


class Bonus:
    """Computes a bonus for each step of a `Collector`'s batches, and learns what has been seen.

    `horizon` is the number of env steps over which the weight moves to `final_bonus_coef`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        config: BonusConfig,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        if config.bonus == "none":
            raise UserError("a Bonus needs bonus to be 'count' or 'rnd'; got 'none'")
        if horizon is None and config.final_bonus_coef is not None:
            raise UserError("final_bonus_coef needs a horizon, in env steps")
        seed = derive_seed(seed, "bonus")
        self._novelty = (
            VisitCounts(observation_space, config.bonus_bins, seed)
            if config.bonus == "count"
            else RandomNetworkDistillation(
                observation_space, config.bonus_lr, seed, torch.device(device)
            )
        )
        self._config, self._horizon = config, horizon or 1
        self._steps = 0
        self._unreported, self._total = 0, 0.0

    def __call__(self, batch: Mapping[str, Nested]) -> Tensor:
        """Return the bonuses `[T, B]` for "next_observations"; 0 where a step is not "valid"."""
        rewards = batch["rewards"]
        reached = apply(lambda x: x.flatten(0, 1), batch["next_observations"])
        bonuses = np.zeros(rewards.numel(), np.float32)
        counted, count = slice(None), len(bonuses)
        if (valid := batch.get("valid", None)) is not None:
            reached = apply(lambda x: x[valid.flatten()], reached)
            counted, count = valid.flatten().numpy(force=True), int(valid.sum())
        if count:
            bonuses[counted] = self._weight() * self._novelty(reached)
        self._steps += count
        self._unreported, self._total = self._unreported + count, self._total + float(bonuses.sum())
        return torch.from_numpy(bonuses.reshape(rewards.shape)).to(rewards.device)

    def metrics(self) -> dict[str, float]:
        """Return the mean bonus of the steps since the last call."""
        count, total, self._unreported, self._total = self._unreported, self._total, 0, 0.0
        return {"bonus": total / count} if count else {}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "novelty": self._novelty.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]
        self._novelty.load_state_dict(state["novelty"])

    def _weight(self) -> float:
        first, final = self._config.bonus_coef, self._config.final_bonus_coef
        if final is None:
            return first
        return first + (final - first) * min(self._steps / self._horizon, 1)


class VisitCounts:
    """Novelty as 1 / sqrt(visits), with similar observations counted together (Tang et al., 2017).

    Choices and bits are told apart exactly, and each Box by a grid of `bins` cells a side. Cells
    are hashed into one table, so its memory is fixed and, rarely, two share a count.
    """

    def __init__(self, space: Space[Any], bins: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._parts = []
        for path, leaf in leaf_spaces(space):
            cells, width = _grid(leaf, bins, random)
            self._parts.append((path, cells, random.integers(2**64, size=width, dtype=np.uint64)))
        self._visits = np.zeros(2**_TABLE_BITS, np.int64)

    def __call__(self, observations: Nested) -> np.ndarray:
        """Count `[N, ...]` observations, and then return the novelty `[N]` of each."""
        keys: Any = np.uint64(0)
        for path, cells, salt in self._parts:
            x = at(observations, path).numpy(force=True)
            keys = keys + cells(x.reshape(len(x), -1)).astype(np.int64).view(np.uint64) @ salt
        slots = keys >> np.uint64(64 - _TABLE_BITS)
        np.add.at(self._visits, slots, 1)
        return self._visits[slots] ** -0.5

    def state_dict(self) -> dict[str, Any]:
        slots = self._visits.nonzero()[0]
        return {"slots": slots, "visits": self._visits[slots]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._visits[:] = 0
        self._visits[state["slots"]] = state["visits"]


def _grid(
    leaf: Space[Any], bins: int, random: np.random.Generator
) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """Return a function from `[N, size]` values to `[N, width]` cell numbers, and that width."""
    size = math.prod(leaf.shape or ())
    if not isinstance(leaf, Box):
        return (lambda x: x), size
    low, high = (x.astype(np.float64).ravel() for x in (leaf.low, leaf.high))
    bounded = np.maximum(-low, high) <= _LARGEST_BOUND
    low, high = np.where(bounded, low, -_DEFAULT_BOUND), np.where(bounded, high, _DEFAULT_BOUND)
    per_unit = bins / np.where(high > low, high - low, 1)
    if size <= _DIRECTIONS:
        return (lambda x: np.floor((x - low) * per_unit)), size
    directions = random.standard_normal((size, _DIRECTIONS)) * (per_unit / math.sqrt(size))[:, None]
    offsets = random.random(_DIRECTIONS)
    return (lambda x: np.floor(x @ directions + offsets)), _DIRECTIONS


class RandomNetworkDistillation:
    """Novelty as the error in predicting a random network's output (Burda et al., 2019).

    Boxes are standardised by their running moments, and errors by their running mean. The predictor
    learns from each observation once, after it has been scored.
    """

    def __init__(self, space: Space[Any], lr: float, seed: int, device: torch.device) -> None:
        self._device = device
        self._moments = space_layout.per_leaf(
            lambda x: Moments(x.shape, device) if isinstance(x, Box) else None, space
        )
        space = space_layout.with_leaves(_unscaled, space)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights"))
            self._target, self._predictor = (_network(space).to(device) for _ in range(2))
        self._target.requires_grad_(False)
        schedule = nn.Schedule(peak=lr, horizon=1)
        self._optimizer = nn.Optimizer(self._predictor.named_parameters(), schedule)
        self._shuffling = torch.Generator().manual_seed(derive_seed(seed, "order"))
        self._waiting: list[Nested] = []
        self._seen, self._errors = 0, 0.0

    @torch.no_grad()
    def __call__(self, observations: Nested) -> np.ndarray:
        """Return the novelty `[N]` of `[N, ...]` observations."""
        x = apply(self._standardized, self._moments, observations)
        count = len(leaves(x)[0])
        parts = [self._error(_rows(x, slice(i, i + _CHUNK))) for i in range(0, count, _CHUNK)]
        errors = torch.cat(parts).numpy(force=True)
        self._waiting.append(x)
        self._seen, self._errors = self._seen + count, self._errors + float(errors.sum())
        if (self._seen - count) % _BATCH + count >= _BATCH:
            self._learn()
        return np.minimum(errors / max(self._errors / self._seen, 1e-12), _CLIP)

    def state_dict(self) -> dict[str, Any]:
        return {
            "moments": [x.state_dict() for x in leaves(self._moments) if x],
            "target": self._target.state_dict(),
            "predictor": self._predictor.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "shuffling": self._shuffling.get_state(),
            "waiting": list(self._waiting),
            "seen": self._seen,
            "errors": self._errors,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for own, saved in zip(filter(None, leaves(self._moments)), state["moments"], strict=True):
            own.load_state_dict(saved)
        self._target.load_state_dict(state["target"])
        self._predictor.load_state_dict(state["predictor"])
        moments = apply(torch.clone, state["optimizer"]["moments"])  # Loading makes no copy.
        self._optimizer.load_state_dict(dict(state["optimizer"], moments=moments))
        restore_generator(self._shuffling, state["shuffling"])
        self._waiting = [apply(lambda x: x.to(self._device), rows) for rows in state["waiting"]]
        self._seen, self._errors = state["seen"], state["errors"]

    def _standardized(self, moments: Moments | None, x: Tensor) -> Tensor:
        if moments is None:
            return x.to(self._device, copy=True)
        x = x.to(self._device, torch.float32)
        moments.update(x)
        return standardized(x, moments.mean, moments.var, _CLIP)

    def _error(self, x: Nested) -> Tensor:
        return (self._predictor(x) - self._target(x)).square().mean(1)

    @torch.enable_grad()
    def _learn(self) -> None:
        x, self._waiting = apply(lambda *parts: torch.cat(parts), *self._waiting), []
        order = torch.randperm(len(leaves(x)[0]), generator=self._shuffling)
        for rows in order.to(self._device).tensor_split(math.ceil(len(order) / _BATCH)):
            self._optimizer.minimize(self._error(_rows(x, rows)).mean())


def _unscaled(leaf: Space[Any]) -> Space[Any]:
    if not isinstance(leaf, Box):
        return leaf
    # The encoder takes two axes for a picture only if they are bytes, which it divides by `high`.
    if leaf.dtype == np.uint8:
        return Box(0, 1, leaf.shape, np.uint8)
    return Box(-_CLIP, _CLIP, leaf.shape, np.float32)


def _network(space: Space[Any]) -> torch.nn.Module:
    encoder = nn.Encoder(space)
    mlp = nn.MLP([encoder.features, _HIDDEN, _HIDDEN, _OUTPUTS], activation="relu")
    network = torch.nn.Sequential(encoder, mlp).float()
    nn.orthogonal_init(network)
    return network


def _rows(x: Nested, rows: slice | Tensor) -> Nested:
    return apply(lambda leaf: leaf[rows], x)
