"""The game that each env is playing: who learns, against whom and on which side."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_engine.algorithms.league._roster import Roster
from rl_engine.algorithms.league.matchmaking import learner_chances, opponent_chances
from rl_engine.collect.players import Sides

LEARNER, OPPONENT, SEAT, PASSED = range(4)
"""The columns of a pairing. The last is how many stages were behind when the game began."""
VOID = -1
"""In that column: the learner has been reset since, so the result is nobody's."""


class Result(NamedTuple):
    pairing: list[int]
    score: float
    episode_return: float


class Draw:
    """Draws pairings, by the chances that the roster gives when it is made."""

    def __init__(self, roster: Roster) -> None:
        numbers = {name: i for i, name in enumerate(roster.learners)}
        chances = {
            (numbers[learner], opponent): share * chance
            for learner, share in learner_chances(roster).items()
            for opponent, chance in opponent_chances(roster, learner).items()
        }
        self._pairs, self._bounds = list(chances), np.cumsum(list(chances.values()))

    def __call__(self, count: int, random: np.random.Generator) -> Iterator[tuple[int, str, int]]:
        """A learner's number, its opponent's name and its seat, `count` times."""
        points, seats = random.random((2, count))
        picks = np.searchsorted(self._bounds[:-1], points * self._bounds[-1], "right")
        for pick, seat in zip(picks.tolist(), (seats < 0.5).tolist(), strict=True):
            learner, opponent = self._pairs[pick]
            yield learner, opponent, int(seat)


class Scores:
    """Adds up each agent's rewards from one rollout into the next."""

    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self._returns, self._took_part = np.zeros((0, 0)), np.zeros((0, 0), bool)

    def results(
        self,
        rewards: np.ndarray,
        valid: np.ndarray,
        begins: np.ndarray,
        ended: np.ndarray,
        pairings: np.ndarray,
    ) -> Iterator[Result]:
        """Of the games that ended in a rollout, from its `[T, B, ...]` arrays."""
        if self._returns.shape != rewards.shape[1:]:
            self._returns, self._took_part = np.zeros(valid[0].shape), np.zeros_like(valid[0])
        returns, took_part = np.empty(rewards.shape), np.empty_like(valid)
        for t, going_on in enumerate(~begins[..., None]):
            self._returns = returns[t] = np.where(going_on, self._returns, 0) + rewards[t]
            self._took_part = took_part[t] = self._took_part & going_on | valid[t]
        games = pairings[ended]
        scores, own = self._sides.outcome(returns[ended], took_part[ended], games[:, SEAT])
        return map(Result, games.tolist(), scores.tolist(), own.tolist())

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns, "took_part": self._took_part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns, self._took_part = np.array(state["returns"]), np.array(state["took_part"])
