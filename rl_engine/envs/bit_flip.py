"""A goal env with sparse rewards. Importing this registers it with Gymnasium as BitFlip-v0."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary

Observation = dict[str, np.ndarray]


class BitFlip(gymnasium.Env[Observation, int]):
    """Turn `n_bits` random bits into a random goal, by one flip a step, within `n_bits` steps.

    Each step gives -1, but the one that reaches the goal gives 0 (Andrychowicz et al., 2017).
    """

    def __init__(self, n_bits: int = 15) -> None:
        if isinstance(n_bits, bool) or not isinstance(n_bits, int) or n_bits < 1:
            raise ValueError(f"n_bits must be a whole number of at least 1, got {n_bits!r}")
        parts = ("observation", "achieved_goal", "desired_goal")
        self.observation_space: Any = Dict({name: MultiBinary(n_bits) for name in parts})
        self.action_space: Any = Discrete(n_bits)
        self._bits, self._goal = np.zeros((2, n_bits), np.int8)
        self._age = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._age = 0
        while True:
            self._bits, self._goal = self.np_random.integers(2, size=(2, len(self._bits)))
            if (self._bits != self._goal).any():
                return self._observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self._bits):
            raise ValueError(f"the action must be from 0 to {len(self._bits) - 1}, got {action}")
        self._bits[action] ^= 1
        self._age += 1
        arrived = bool(self.compute_terminated(self._bits, self._goal))
        late = not arrived and self._age >= len(self._bits)
        return self._observation(), arrived - 1.0, arrived, late, {}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any = None) -> Any:
        """Return the rewards `[...]` of goals `[..., n_bits]`."""
        return self.compute_terminated(achieved, desired).astype(np.float32) - 1

    def compute_terminated(
        self, achieved: np.ndarray, desired: np.ndarray, info: Any = None
    ) -> Any:
        return (achieved == desired).all(-1)

    def _observation(self) -> Observation:
        parts = {"observation": self._bits, "achieved_goal": self._bits, "desired_goal": self._goal}
        return {name: x.astype(np.int8) for name, x in parts.items()}


if "BitFlip-v0" not in gymnasium.registry:  # a user's own of that name stays
    gymnasium.register("BitFlip-v0", f"{__name__}:BitFlip")
