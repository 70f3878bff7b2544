"""A task for a pointer policy: pick the unit that is nearest to a goal.

rl-engine train ppo --env examples/pick_entity.py:PickNearest --entities units --pointer actions \\
    --entity-size 32 --num-envs 64 --rollout-steps 8 --epochs 2 --lr 2e-3 --schedule linear \\
    --steps 15000 --out runs/pick
rl-engine eval runs/pick --env examples/pick_entity.py:crowded
"""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]


class PickNearest(gymnasium.Env[Observation, int]):
    """Units stand at different points of a ring, and the goal is beside one of them.

    An episode is one step. The reward is 1 for picking that unit.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(
        self, slots: int = 5, least: int = 2, posts: int = 12, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Dict(
            goal=spaces.Box(-1, 1, (2,)),
            units=spaces.Box(-1, 1, (slots, 2)),
            units_mask=spaces.MultiBinary(slots),
        )
        self.action_space = spaces.Discrete(slots)
        self._slots, self._least, self._posts = slots, least, posts

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        random, slots = self.np_random, self._slots
        mask = random.permutation(slots) < random.integers(self._least, slots + 1)
        self._nearest = random.choice(np.flatnonzero(mask))
        posts = random.permutation(self._posts)[:slots] + random.random()
        goal = posts[self._nearest] + random.uniform(-0.2, 0.2)
        units = self._place(posts) * mask[:, None]
        self._seen = {"goal": self._place(goal), "units": units, "units_mask": mask.astype(np.int8)}
        return self._seen, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict]:
        return self._seen, float(action == self._nearest), True, False, {}

    def render(self) -> np.ndarray:
        """Draw the units in white, and the goal in red."""
        frame, seen = np.zeros((128, 128, 3), np.uint8), self._seen
        marks = [(unit, 5, 255) for unit in seen["units"][seen["units_mask"] != 0]]
        for place, size, color in [*marks, (seen["goal"], 3, (255, 0, 0))]:
            x, y = (64 + 54 * place).astype(int)
            frame[y - size : y + size, x - size : x + size] = color
        return frame

    def _place(self, posts: Any) -> np.ndarray:
        angles = 2 * np.pi * posts / self._posts
        return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


def crowded(render_mode: str | None = None) -> PickNearest:
    """Make the env with at least twice as many units as in training."""
    return PickNearest(slots=12, least=10, render_mode=render_mode)
