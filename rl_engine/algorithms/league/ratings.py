"""A table of the players' recent results, and the Elo ratings that fit it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_ELO = 400 / math.log(10)
_LETTERS = {1.0: "w", 0.5: "d", 0.0: "l"}
_OTHER_SIDE = str.maketrans("wl", "lw")


def elo_ratings(points: ArrayLike, *, anchor: int = 0, prior: float = 1.0) -> np.ndarray:
    """Fit Bradley-Terry ratings `[N]` to `points [N, N]`. A gap of 400 means odds of 10 to 1.

    `points[i, j]` is what i has scored against j, with a half for a draw. Each pair that has met
    gets `prior` further draws, which keep an unbeaten player's rating finite. Player `anchor` has
    rating 0, and a player that no chain of games links to it has NaN.
    """
    scored = np.array(points, np.float64)
    if scored.ndim != 2 or scored.shape != scored.T.shape or not 0 <= anchor < len(scored):
        raise ValueError(f"points must be [N, N] with N above {anchor=}; got {list(scored.shape)}")
    if not np.isfinite(scored).all() or (scored < 0).any() or not 0 < prior < math.inf:
        raise ValueError(f"points must be finite and at least 0, and prior above 0; got {prior=}")
    np.fill_diagonal(scored, 0)
    met = scored + scored.T > 0
    scored += prior / 2 * met
    linked = np.arange(len(scored)) == anchor
    while (more := met[linked].any(0) & ~linked).any():
        linked |= more
    free = np.flatnonzero(linked & (np.arange(len(scored)) != anchor))
    games, strengths = scored + scored.T, np.zeros(len(scored))
    for _ in range(200 if len(free) else 0):
        expected = 0.5 + 0.5 * np.tanh((strengths[:, None] - strengths) / 2)
        curvature = games * expected * expected.T
        hessian = np.diag(curvature.sum(1)) - curvature
        step = np.linalg.solve(
            hessian[np.ix_(free, free)], (scored - games * expected).sum(1)[free]
        )
        # Far from the fit, Newton's full step can overshoot.
        size = np.abs(step).max()
        strengths[free] += step / max(size, 1.0)
        if size < 1e-9:
            break
    return np.where(linked, strengths * _ELO, np.nan)


class WinTable:
    """Keeps the latest `games` results of each pair of players."""

    def __init__(self, games: int = 100) -> None:
        if games < 1:
            raise ValueError(f"games must be at least 1, got {games}")
        self._games = games
        self._rows: dict[str, dict[str, str]] = {}  # a letter a game, oldest first

    def record(self, player: str, opponent: str, score: float) -> None:
        """Record a game with the player's `score`: 1, 0.5 or 0. One against itself is ignored."""
        if score not in _LETTERS:
            raise ValueError(f"score must be 1, 0.5 or 0, got {score!r}")
        if player != opponent:
            self._put(player, opponent, self._letters(player, opponent) + _LETTERS[score])

    def results(self, player: str, opponent: str) -> tuple[int, int, int]:
        """Return the player's wins, draws and losses."""
        letters = self._letters(player, opponent)
        return letters.count("w"), letters.count("d"), letters.count("l")

    def win_rate(self, player: str, opponent: str, *, prior: float = 0.0) -> float:
        """Return the player's mean score, with `prior` draws added, or 0.5 if they have not met."""
        wins, draws, losses = self.results(player, opponent)
        games = wins + draws + losses + prior
        return (wins + (draws + prior) / 2) / games if games else 0.5

    def ratings(self, players: list[str]) -> dict[str, float | None]:
        """Return `elo_ratings`, with 0 for the first of `players` that has played another."""
        index = {name: i for i, name in enumerate(players)}
        points = np.zeros((len(players), len(players)))
        for name, i in index.items():
            for other, letters in self._rows.get(name, {}).items():
                if other in index:
                    points[i, index[other]] = letters.count("w") + letters.count("d") / 2
        if not (played := (points + points.T).any(1)).any():
            return dict.fromkeys(players)
        fitted = elo_ratings(points, anchor=int(played.argmax())).tolist()
        return {n: None if math.isnan(x) else x for n, x in zip(players, fitted, strict=True)}

    def copy(self, player: str, twin: str) -> None:
        """Give `twin` the results of `player`."""
        for opponent, letters in list(self._rows.get(player, {}).items()):
            self._put(twin, opponent, letters)

    def forget(self, player: str) -> None:
        """Remove all of the player's results."""
        for opponent in self._rows.pop(player, {}):
            del self._rows[opponent][player]

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(row) for name, row in self._rows.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows = {name: dict(row) for name, row in state.items()}

    def _letters(self, player: str, opponent: str) -> str:
        return self._rows.get(player, {}).get(opponent, "")

    def _put(self, player: str, opponent: str, letters: str) -> None:
        letters = letters[-self._games :]
        self._rows.setdefault(player, {})[opponent] = letters
        self._rows.setdefault(opponent, {})[player] = letters.translate(_OTHER_SIDE)
