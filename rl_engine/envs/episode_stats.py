"""Counts the returns and lengths of episodes, for one agent or several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.envs.agents.teams import AgentSpaces
from rl_engine.envs.protocol import Step

WINDOW = 20

Scores = tuple[int, Tensor, Tensor]
"""A step's index in its rollout, with its `episode_ends` and `episode_returns`."""


def scores_of(step: Step) -> tuple[Tensor, Tensor]:
    """Return the step's `episode_ends` and `episode_returns`, filled in if the env gave none."""
    if step.episode_ends is not None and step.episode_returns is not None:
        return step.episode_ends, step.episode_returns
    unknown = torch.full_like(step.rewards, math.nan, dtype=torch.float64)
    return step.terminated | step.truncated, unknown


def advance(returns: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Add a step to the float64 `returns` so far. Return the sums, and which episodes ended."""
    returns = returns + (step.rewards if step.raw_rewards is None else step.raw_rewards)
    if step.episode_ends is None or step.episode_returns is None:
        return returns, step.terminated | step.truncated
    return returns.where(step.episode_returns.isnan(), step.episode_returns), step.episode_ends


class EpisodeTally:
    """Counts the episodes of `num_envs` envs across rollouts, a whole rollout at a time.

    It keeps the last 20 episodes in the order of their ends. `mean_return` and `mean_length` are
    over those 20, and `report` also covers any before them.
    """

    def __init__(self, num_envs: int) -> None:
        self.episodes = 0
        self.recent_returns: list[float] = []
        self.recent_lengths: list[int] = []
        self._running = np.zeros((2, num_envs))  # each row's return and length so far
        self._totals = [0.0, 0.0, 0.0]

    @property
    def mean_return(self) -> float | None:
        """The mean return of the last 20 episodes, or None before the first."""
        return sum(self.recent_returns) / len(self.recent_returns) if self.episodes else None

    @property
    def mean_length(self) -> float | None:
        """The mean length of the last 20 episodes, or None before the first."""
        return sum(self.recent_lengths) / len(self.recent_lengths) if self.episodes else None

    def report(self) -> tuple[float | None, float | None]:
        """Return the mean return and length of the episodes since the last call, or the last 20."""
        count, returns, lengths = self.take_totals()
        if count <= WINDOW:
            return self.mean_return, self.mean_length
        return returns / count, lengths / count

    def update(
        self,
        rewards: Tensor,
        ended: Tensor,
        valid: Tensor | None = None,
        scores: Sequence[Scores] = (),
    ) -> None:
        """Count a rollout of [T, B] tensors. Steps that are not `valid` are skipped.

        `scores` has `(t, step.episode_ends, step.episode_returns)` for each step that gave them.
        """
        gains, ends = rewards.numpy(force=True).T, ended.numpy(force=True).T.astype(bool)
        if gains.ndim != 2 or len(gains) != self._running.shape[1] or ends.shape != gains.shape:
            raise ValueError(
                f"rewards and ended must both be [T, {self._running.shape[1]}]; got "
                f"{list(rewards.shape)} and {list(ended.shape)}"
            )
        counted = None if valid is None else valid.numpy(force=True).T.astype(bool)
        if counted is not None:
            ends &= counted
        scored = np.full(gains.shape, np.nan) if scores else None
        if scored is not None:
            for t, over, returns in scores:
                ends[:, t], scored[:, t] = over.numpy(force=True), returns.numpy(force=True)
        if gains.shape[1] == 1 and counted is None:
            return self.add_step(gains[:, 0], ends[:, 0], None if scored is None else scored[:, 0])
        # Each row is laid out as: its total so far, the T steps, and a 0 for the episode to come.
        count, horizon = gains.shape
        line = np.zeros((2, count, horizon + 2))
        line[:, :, 0], line[0, :, 1:-1], line[1, :, 1:-1] = self._running, gains, 1
        if counted is not None:
            line[:, :, 1:-1][:, ~counted] = 0
        firsts = np.zeros((count, horizon + 2), bool)
        firsts[:, 0], firsts[:, 2:] = True, ends
        cuts = np.flatnonzero(firsts)
        totals = np.add.reduceat(line.reshape(2, -1), cuts, axis=1)
        # Where the next stretch begins says when this one ended: column 0, if it has not.
        columns = np.append(cuts[1:], 0) % (horizon + 2)
        self._running = totals[:, columns == 0]
        finished = totals[:, np.argsort(columns, kind="stable")[count:]]
        self._finish(finished, None if scored is None else scored.T[ends.T])

    def add_step(
        self, gains: np.ndarray, ends: np.ndarray, scored: np.ndarray | None = None
    ) -> None:
        """Count one step from [B] arrays of rewards and ends, at a tenth of `update`'s cost."""
        returns, lengths = self._running[0], self._running[1]
        returns += gains
        lengths += 1.0
        if 1 in ends.tobytes():
            self._finish(self._running[:, ends], None if scored is None else scored[ends])
            self._running[:, ends] = 0

    def _finish(self, finished: np.ndarray, scored: np.ndarray | None = None) -> None:
        """Count episodes from their `[2, N]` sums and lengths, and any returns from the env."""
        if scored is not None:
            finished[0] = np.where(np.isnan(scored), finished[0], scored)
        returns, lengths = finished[:, -WINDOW:].tolist()
        count = finished.shape[1]
        self.episodes += count
        self.add_ended(returns, [int(x) for x in lengths], [count, *finished.sum(1).tolist()])

    def add_ended(self, returns: list[float], lengths: list[int], totals: Sequence[float]) -> None:
        """Count episodes that ended elsewhere: the latest of them, and `take_totals` of all.

        The caller adds their number to `episodes`.
        """
        self.recent_returns = (self.recent_returns + returns)[-WINDOW:]
        self.recent_lengths = (self.recent_lengths + lengths)[-WINDOW:]
        self._totals = [a + b for a, b in zip(self._totals, totals, strict=True)]

    def take_totals(self) -> list[float]:
        """Return the count, summed returns and summed lengths of episodes since the last call."""
        totals, self._totals = self._totals, [0.0, 0.0, 0.0]
        return totals

    def restart(self) -> None:
        """Forget the episodes under way, as after a reset."""
        self._running = np.zeros_like(self._running)

    def state_dict(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "recent_lengths": list(self.recent_lengths),
            "running": self._running.copy(),
            "totals": list(self._totals),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.episodes = state["episodes"]
        self.recent_returns = list(state["recent_returns"])
        self.recent_lengths = list(state["recent_lengths"])
        self._running = np.array(state["running"], np.float64).reshape(self._running.shape)
        self._totals = list(state.get("totals", (0.0, 0.0, 0.0)))


class AgentEpisodeStats(EpisodeTally):
    """An `EpisodeTally` for several agents, which also reports each team's and player's return.

    An episode's return is the mean of the returns of the agents that took part.
    """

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
        """Count a rollout of `rewards` and `valid` [T, B, A], and `ended` [T, B]."""
        assert valid is not None
        gains, ends, counted = (x.numpy(force=True) for x in (rewards, ended, valid))
        (returns, steps), begin = self._running, 0
        for t in sorted({*np.flatnonzero(ends.any(1)).tolist(), len(ends) - 1}):
            stretch = slice(begin, begin := t + 1)
            returns[:, :-1] += gains[stretch].sum(0, np.float64, where=counted[stretch])
            steps[:, :-1] += counted[stretch].sum(0)
            steps[:, -1] += stretch.stop - stretch.start
            if ends[t].any():
                self._finish_games(self._running[:, ends[t]])
                self._running[:, ends[t]] = 0

    def metrics(self) -> dict[str, float]:
        """Return the mean return of each team, if there are several, and of each player.

        It covers every episode since the last call, and at least 20.
        """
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

    def _finish_games(self, totals: np.ndarray) -> None:
        games = totals[..., :-1].swapaxes(0, 1)
        self._recent = np.concatenate([self._recent, games])[-WINDOW:]
        for sums, columns in zip(self._unreported, self._groups.values(), strict=True):
            returns = mean_returns(games[..., columns])
            sums += len(returns), returns.sum()
        self._finish(np.stack([mean_returns(games), totals[1, :, -1]]))


def mean_returns(totals: np.ndarray) -> np.ndarray:
    """Average each episode's returns over the agents that made a step.

    `totals` holds the returns and steps `[episodes, 2, A]`. Episodes in which no agent made a step
    are left out.
    """
    counts = (totals[:, 1] > 0).sum(1)
    return totals[:, 0].sum(1)[counts > 0] / counts[counts > 0]
