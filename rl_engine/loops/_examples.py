"""Made-up inputs of a policy, to trace it with and to check a copy of it on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from rl_engine.envs import masking, space_layout
from rl_engine.envs.spaces import to_tensors
from rl_engine.loops.policy import Policy
from rl_engine.nested import Nested

_REACH = 1000  # a bound further out than this is taken for none


def examples(policy: Policy, rows: int) -> Iterator[dict[str, Nested]]:
    """Endless steps of `observations`, `episode_starts` and, if it has them, `masks`."""
    random, starts = np.random.default_rng(rows), np.ones(rows, bool)
    while True:
        step = {"observations": _observations(policy, rows, random)}
        if masks := _allowed(policy, policy.action_space, "masks", rows, random):
            step |= masks
        yield step | {"episode_starts": torch.from_numpy(starts)}
        starts = random.random(rows) < 0.3


def _observations(policy: Policy, rows: int, random: np.random.Generator) -> Nested:
    statistics: Iterator[Any] = iter(policy.pipeline.statistics)

    def draw(leaf: Any) -> np.ndarray:
        shape = (rows, *leaf.shape)
        if not isinstance(leaf, Box):
            sizes = np.reshape(masking.choices(leaf), leaf.shape)
            return random.integers(sizes, size=shape) + getattr(leaf, "start", 0)
        # Near the normaliser's mean, or its clip would make every observation the same.
        if space_layout.dtype_name(leaf) == "float32" and (seen := next(statistics, None)):
            return random.normal(seen.mean.numpy(), seen.var.sqrt().numpy(), shape)
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        near = (abs(low) <= _REACH) & (abs(high) <= _REACH)
        within = random.uniform(np.where(near, low, 0), np.where(near, high, 0), shape)
        values = np.where(near, within, random.normal(size=shape).clip(low, high))
        return values if np.issubdtype(leaf.dtype, np.floating) else values.round()

    space = policy.observation_space
    return to_tensors(space, space_layout.per_leaf(draw, space))


def _allowed(
    policy: Policy, space: Any, path: str, rows: int, random: np.random.Generator
) -> dict[str, Nested]:
    """The masks under `path` by its last name, each with an option left in every choice."""
    name = path.rpartition(".")[2]
    if (parts := space_layout.parts(space)) is not None:
        found = {
            key: mask
            for key, part in parts.items()
            for mask in _allowed(policy, part, f"{path}.{key}", rows, random).values()
        }
        return {name: found} if found else {}
    if path not in policy.masked:
        return {}
    draws = [random.random((rows, size)) for size in masking.choices(space)]
    masks = [x >= x.max(1, keepdims=True) / 2 for x in draws]
    return {name: torch.from_numpy(np.concatenate(masks, 1))}
