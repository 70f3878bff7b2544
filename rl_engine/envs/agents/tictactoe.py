"""A native env for PettingZoo's tictactoe_v3, which steps a whole batch in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_engine.envs.agents.teams import AgentSpaces
from rl_engine.envs.config import AgentEnvConfig, keyword_arguments
from rl_engine.envs.source import EnvSource
from rl_engine.errors import UserError
from rl_engine.nested import Nested

_LOCATION = "pettingzoo.classic.tictactoe_v3:env"
_GRID = np.arange(9).reshape(3, 3)
_LINES = np.array([*_GRID, *_GRID.T, _GRID.diagonal(), _GRID[::-1].diagonal()])


class TicTacToe:
    """Replaces an `AgentEnvBatch`. Its marks are `[B, 9, 2]`: rows, squares and players."""

    def __init__(self, original: Any, arrays: dict[str, Nested], config: AgentEnvConfig) -> None:
        self._arrays, self._rows = arrays, np.arange(len(arrays["ended"]))
        (self._team,) = arrays["observations"]
        self._marks = np.zeros((len(self._rows), 9, 2), bool)

    @staticmethod
    def replaces(source: EnvSource, config: AgentEnvConfig, spaces: AgentSpaces) -> bool:
        """Return whether it gives the same results as the env that these arguments describe."""
        return (
            source.location == _LOCATION
            and not keyword_arguments(config)
            and config.action_masks
            and config.max_episode_steps is None
            and spaces.state_space is None
            and len(spaces.teams) == 1
        )

    def reset(self, seed: int | None) -> list[str]:
        for name in ("ended", "present", "valid"):
            self._arrays[name][:] = True
        return self.restart()

    def restart(self) -> list[str]:
        arrays = self._arrays
        self._marks[arrays["ended"]] = False
        arrays["starts"][:] = arrays["ended"][:, None]
        arrays["acting"][:] = self._turns()
        self._show("", arrays["acting"], arrays["acting"])
        return [f"actions.{self._team}"]

    def step(self, actions: Nested) -> None:
        arrays, rows, marks = self._arrays, self._rows, self._marks
        movers = self._turns()
        seats = movers[:, 1].astype(np.intp)
        squares = actions[self._team][rows, seats]
        if (outside := (squares < 0) | (squares > 8)).any():
            row = outside.argmax()
            raise UserError(
                f"env tictactoe (copy {row}): agent 'player_{seats[row] + 1}' got the action "
                f"{squares[row]}, which is not in Discrete(9)"
            )
        # A taken square ends the game with both flags, and costs the mover 1.
        taken = marks[rows, squares].any(1)
        marks[rows, squares, seats] |= ~taken
        won = np.any(np.all(marks[rows, :, seats][:, _LINES], 2), 1)
        over = (won | taken | np.all(np.any(marks, 2), 1))[:, None]
        arrays["rewards"][:] = won[:, None] * (2 * movers - 1) - (taken[:, None] & movers)
        arrays["ended"][:], arrays["terminated"][:] = over[:, 0], over
        arrays["truncated"][:] = taken[:, None]
        self._show("next_", ~movers | over, ~movers & ~over)
        self.restart()

    def state_dict(self) -> dict[str, Any]:
        return {"marks": self._marks.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["marks"].shape != self._marks.shape:
            raise UserError("the saved state of tictactoe has another number of envs")
        self._marks[...], self._arrays["ended"][:] = state["marks"], False
        self.restart()

    def close(self) -> None:
        """There is nothing to release."""

    def _turns(self) -> np.ndarray:
        return self._marks.sum((1, 2))[:, None] % 2 == np.arange(2)

    def _show(self, when: str, told: np.ndarray, bound: np.ndarray) -> None:
        """Write the observations and masks.

        `told` and `bound` are `[B, 2]`: the players who see the free squares, and those who must
        choose among them.
        """
        seen, boards = self._arrays[f"{when}observations"][self._team], self._marks
        free = ~np.any(boards, 2)[:, None]
        seen["observation"][:] = np.stack([boards, boards[..., ::-1]], 1).reshape(-1, 2, 3, 3, 2)
        seen["action_mask"][:] = free & told[..., None]
        self._arrays[f"{when}action_masks"][self._team][:] = free | ~bound[..., None]
