"""A native env for mpe2's simple_spread_v4, which steps a whole batch in NumPy.

Agents are discs that accelerate in a plane and push each other apart. All are rewarded for being
near the landmarks, and each is penalised for its own collisions. It gives the same episodes from
the same seeds: the arithmetic is mpe2's, in its order and in float64, since a collision magnifies
any rounding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.utils.seeding import np_random

from rl_engine.envs import seeding
from rl_engine.envs.agents.teams import AgentSpaces
from rl_engine.envs.config import AgentEnvConfig, keyword_arguments
from rl_engine.envs.source import EnvSource
from rl_engine.errors import UserError
from rl_engine.nested import Nested

_LOCATION = "mpe2.simple_spread_v4:parallel_env"
_KEYWORDS = {"N", "local_ratio", "max_cycles", "continuous_actions"}
_DT, _DAMPING, _PUSH, _DIAMETER = 0.1, 0.25, 5.0, 0.3
_STIFFNESS, _MARGIN = 1e2, 1e-3
_MOVES = np.array([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]]) * _PUSH


class Spread:
    """Replaces an `AgentEnvBatch`. Its own arrays are `[2, N, B]`: x and y, agents and rows."""

    def __init__(self, original: Any, arrays: dict[str, Nested], config: AgentEnvConfig) -> None:
        env = original.unwrapped
        self._arrays, self._local = arrays, env.local_ratio
        self._limit = min(env.max_cycles, config.max_episode_steps or env.max_cycles)
        rows, count = arrays["rewards"].shape
        self._world = np.zeros((3, 2, count, rows))
        self._positions, self._landmarks, self._velocities = self._world
        self._ages = np.zeros(rows, np.int64)
        self._randoms = [np_random()[0] for _ in range(rows)]
        self._others = np.array([np.delete(np.arange(count), i) for i in range(count)])
        self._seen = np.zeros((count, 3 * count, 2, rows), np.float32)
        """Each agent's (x, y) pairs: velocity, position, landmarks, others, and 0 for messages."""

    @staticmethod
    def replaces(source: EnvSource, config: AgentEnvConfig, spaces: AgentSpaces) -> bool:
        """Return whether it gives the same results as the env that these arguments describe."""
        return (
            source.location == _LOCATION
            and keyword_arguments(config).keys() <= _KEYWORDS
            and len(spaces.teams) == 1
        )

    def reset(self, seed: int | None) -> list[str]:
        if seed is not None:
            self._randoms = [np_random(seed + row)[0] for row in range(len(self._ages))]
        self._arrays["ended"][:] = True
        for name in ("present", "acting", "valid"):
            self._arrays[name][:] = True
        return self.restart()

    def restart(self) -> list[str]:
        ended = self._arrays["ended"]
        self._arrays["starts"][:] = ended[:, None]
        if len(rows := np.flatnonzero(ended)):
            shape = 2, len(self._others), 2
            drawn = np.array([self._randoms[row].uniform(-1, 1, shape) for row in rows.tolist()])
            self._world[:2, ..., rows] = drawn.transpose(1, 3, 2, 0)
            self._velocities[..., rows] = self._ages[rows] = 0
        self._observe("")
        return []

    def step(self, actions: Nested) -> None:
        arrays = self._arrays
        forces = self._pushes(*actions.values())
        apart, distances = self._apart, self._distances
        # Beyond this a contact's force is exactly 0, and logaddexp is the slowest part.
        near = distances < _DIAMETER + 750 * _MARGIN
        depths = np.zeros_like(distances)
        depths[near] = np.logaddexp(0, -(distances[near] - _DIAMETER) / _MARGIN) * _MARGIN
        contacts = _STIFFNESS * apart / distances * depths
        for other in range(contacts.shape[2]):
            forces -= contacts[:, :, other]
        self._positions += self._velocities * _DT
        self._velocities *= 1 - _DAMPING
        self._velocities += forces * _DT
        self._observe("next_")

        shared = -np.sqrt(np.square(self._offsets).sum(0).min(0)).sum(0)
        collisions = (self._distances < _DIAMETER).sum(1)
        arrays["rewards"][:] = (shared * (1 - self._local) - collisions * self._local).T
        self._ages += 1
        ended = np.greater_equal(self._ages, self._limit, out=arrays["ended"])
        arrays["truncated"][:] = arrays["starts"][:] = ended[:, None]
        if ended.any():
            self.restart()
        else:
            self._publish("")

    def state_dict(self) -> dict[str, Any]:
        randoms = seeding.pcg_words(each.bit_generator for each in self._randoms)
        return {"world": self._world.copy(), "ages": self._ages.copy(), "randoms": randoms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["world"].shape != self._world.shape:
            raise UserError("the saved state of simple_spread has other numbers of envs or agents")
        self._world[...], self._ages[...] = state["world"], state["ages"]
        for each, (a, b, c, d) in zip(self._randoms, state["randoms"].tolist(), strict=True):
            words = {"state": a << 64 | b, "inc": c << 64 | d}
            each.bit_generator.state = dict(each.bit_generator.state, state=words)
        self._arrays["ended"][:] = False
        self.restart()

    def close(self) -> None:
        """There is nothing to release."""

    def _pushes(self, actions: np.ndarray) -> np.ndarray:
        if actions.dtype.kind == "f":
            pressed = actions.clip(0, 1).T
            return (pressed[2::2] - pressed[1::2]).astype(np.float64) * _PUSH
        if (illegal := actions.view(np.uint64) >= _MOVES.shape[1]).any():
            row, index = np.argwhere(illegal)[0]
            raise UserError(
                f"env simple_spread (copy {row}): agent 'agent_{index}' got the action "
                f"{actions[row, index]}, which is not in Discrete(5)"
            )
        return _MOVES.take(actions.T, axis=1)

    def _observe(self, when: str) -> None:
        positions, seen, count = self._positions, self._seen, len(self._others)
        self._offsets = self._landmarks[:, None] - positions[:, :, None]
        self._apart = positions[:, self._others.astype(np.intp)] - positions[:, :, None]
        self._distances = np.sqrt(np.square(self._apart).sum(0))
        pairs = seen.transpose(2, 0, 1, 3)
        pairs[:, :, 0], pairs[:, :, 1] = self._velocities, positions
        pairs[:, :, 2 : 2 + count], pairs[:, :, 2 + count : 1 + 2 * count] = (
            self._offsets,
            self._apart,
        )
        self._publish(when)

    def _publish(self, when: str) -> None:
        (observations,) = self._arrays[f"{when}observations"].values()
        rows = observations.reshape(len(observations), -1)
        rows[:] = self._seen.reshape(-1, len(rows)).T
        if (states := self._arrays.get(f"{when}global_states")) is not None:
            states[:] = rows
