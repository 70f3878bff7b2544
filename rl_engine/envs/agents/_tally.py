"""The returns of episodes in which several agents take part."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rl_engine.envs._tally import WINDOW, EpisodeTally, Scores
from rl_engine.envs.agents._teams import AgentSpaces


class AgentTally(EpisodeTally):
    """An episode's return is the mean, over the agents that took part, of each one's own."""

    def __init__(self, num_envs: int, spaces: AgentSpaces) -> None:
        super().__init__(num_envs)
        # Each agent's return and steps so far, and in a last column the episode's steps.
        self._running = np.zeros((2, num_envs, len(spaces.agents) + 1))
        self._recent = np.zeros((0, 2, len(spaces.agents)))
        teams = spaces.columns if len(spaces.teams) > 1 else {}
        self._groups = {f"team_return/{team}": columns for team, columns in teams.items()}
        if spaces.turn_based:
            players = enumerate(spaces.agents)
            self._groups |= {f"agent_return/{x}": slice(i, i + 1) for i, x in players}
        # Since `metrics` was last called: each group's episodes, and the sum of its returns.
        self._unreported = np.zeros((len(self._groups), 2))

    def update(
        self,
        rewards: Tensor,
        ended: Tensor,
        valid: Tensor | None = None,
        scores: Sequence[Scores] = (),
    ) -> None:
        """Takes `rewards` and `valid` [T, B, A], and `ended` [T, B]."""
        assert valid is not None
        gains, ends, counted = (x.numpy(force=True) for x in (rewards, ended, valid))
        (returns, steps), begin = self._running, 0
        for t in sorted({*np.flatnonzero(ends.any(1)).tolist(), len(ends) - 1}):
            stretch = slice(begin, begin := t + 1)
            returns[:, :-1] += gains[stretch].sum(0, np.float64, where=counted[stretch])
            steps[:, :-1] += counted[stretch].sum(0)
            steps[:, -1] += stretch.stop - stretch.start
            if ends[t].any():
                self._close_games(self._running[:, ends[t]])
                self._running[:, ends[t]] = 0

    def metrics(self) -> dict[str, float]:
        """The mean return of each team, where there are several, and of each player. It covers
        every episode since the last call, and at least 20."""
        means = {}
        for (name, columns), (count, total) in zip(
            self._groups.items(), self._unreported, strict=True
        ):
            recent = mean_returns(self._recent[..., columns])
            if count > len(recent):
                means[name] = float(total / count)
            elif len(recent):
                means[name] = float(recent.mean())
        self._unreported[:] = 0
        return means

    def state_dict(self) -> dict[str, Any]:
        own = {"recent": self._recent.copy(), "unreported": self._unreported.tolist()}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._recent = np.array(state["recent"], np.float64)
        self._unreported[:] = state.get("unreported") or 0

    def _close_games(self, totals: np.ndarray) -> None:
        games = totals[..., :-1].swapaxes(0, 1)
        self._recent = np.concatenate([self._recent, games])[-WINDOW:]
        for sums, columns in zip(self._unreported, self._groups.values(), strict=True):
            returns = mean_returns(games[..., columns])
            sums += len(returns), returns.sum()
        self._close(np.stack([mean_returns(games), totals[1, :, -1]]))


def mean_returns(totals: np.ndarray) -> np.ndarray:
    """From the returns and steps `[episodes, 2, A]`, the mean return of the agents that made a
    step. Episodes in which none did are left out."""
    counts = (totals[:, 1] > 0).sum(1)
    return totals[:, 0].sum(1)[counts > 0] / counts[counts > 0]
