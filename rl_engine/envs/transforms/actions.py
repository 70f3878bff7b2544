"""Rescales Box actions to a range of the user's choice."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import space_layout
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms.transform import Transform
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves


class RescaleActions(Transform):
    """Takes each Box action between `low` and `high`, and maps it onto the env's own bounds.

    An action beyond the range gives the bound. The other parts of a Dict or Tuple are unchanged.
    """

    def __init__(self, env: Env, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__(env)
        if not -math.inf < low < high < math.inf:
            raise UserError(f"low and high must be finite and in order, got {low!r} and {high!r}")

        def mapping(leaf: Any) -> tuple[Tensor, ...] | None:
            if not isinstance(leaf, Box):
                return None
            if not leaf.is_bounded():
                raise UserError(f"cannot rescale the actions of {self.name}: {leaf} is unbounded")
            least, most = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
            gain = (most - least) / (high - low)
            terms = least - gain * low, gain, least, most
            return tuple(torch.tensor(x, dtype=torch.float32, device=self.device) for x in terms)

        self._maps = space_layout.per_leaf(mapping, env.action_space)
        if not any(leaves(self._maps)):
            raise UserError(
                f"cannot rescale the actions of {self.name}: {env.action_space} has no Box"
            )
        self.action_space = space_layout.with_leaves(
            lambda x: Box(low, high, x.shape, np.float32) if isinstance(x, Box) else x,
            env.action_space,
        )

    def step(self, actions: Nested) -> Step:
        return self.env.step(apply(_mapped, self._maps, actions))


def _mapped(terms: tuple[Tensor, ...] | None, actions: Tensor) -> Tensor:
    if terms is None:
        return actions
    offset, gain, least, most = terms
    return torch.addcmul(offset, gain, actions).clamp_(least, most)
