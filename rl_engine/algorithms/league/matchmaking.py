"""Matchmaking: the chance that a learner meets each opponent, by the rules of AlphaStar."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from rl_engine.algorithms.league.pool import RANDOM, PlayerPool

Chances = dict[str, float]

_WEIGHTINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "squared": lambda p: (1 - p) ** 2,
    "linear": lambda p: 1 - p,
    "linear-capped": lambda p: np.minimum(0.5, 1 - p),
    "variance": lambda p: p * (1 - p),
}
# Win rates. Below the first two, a learner meets a main agent's past policies instead.
_MAIN_OUTMATCHED, _EXPLOITER_OUTMATCHED = 0.3, 0.1
_EXPLOITED, _FORGOTTEN = 0.3, 0.7


def pfsp(win_rates: ArrayLike, weighting: str = "squared") -> np.ndarray:
    """Return the chances `[N]` of meeting opponents in prioritised fictitious self-play.

    `win_rates [N]` are the learner's against them. The chances are equal if no opponent has any
    weight.
    """
    if weighting not in _WEIGHTINGS:
        raise ValueError(f"weighting must be one of {', '.join(_WEIGHTINGS)}; got {weighting!r}")
    rates = np.asarray(win_rates, np.float64)
    if rates.ndim != 1 or not len(rates) or not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError(f"win_rates must be one or more numbers from 0 to 1; got {win_rates!r}")
    weights = _WEIGHTINGS[weighting](rates)
    return weights / weights.sum() if weights.any() else np.full(len(rates), 1 / len(rates))


def learner_chances(pool: PlayerPool) -> Chances:
    """Return each learner's chance of being the one that learns from a game."""
    mains = pool.with_role("main")
    exploiters = [name for name in pool.learners if name not in mains]
    if not exploiters or pool.exploiters_wait:
        return _even(mains)
    share = pool.config.exploiter_share
    return _mix((1 - share, _even(mains)), (share, _even(exploiters)))


def opponent_chances(pool: PlayerPool, learner: str) -> Chances:
    """Return each opponent's chance of being the one that this learner meets."""
    c, role, names = pool.config, pool.learners[learner].role, list(pool.past)
    if role == "main_exploiter":
        return _main_agents(pool, learner, _EXPLOITER_OUTMATCHED)
    if role == "league_exploiter":
        return _weighted(pool, learner, names, "linear-capped")
    if (staged := pool.curriculum.stage.opponent) != "scheme":
        return _even(names) if staged == "pool" else {staged: 1.0}
    latest = _main_agents(pool, learner, _MAIN_OUTMATCHED)
    past = _even(names) if c.scheme == "pool" else _weighted(pool, learner, names, c.weighting)
    parts = [(c.random_share, {RANDOM: 1.0}), (c.latest_share, latest)]
    if c.scheme == "league":
        troubling = _troubling(pool, learner)
        again = _weighted(pool, learner, troubling, "squared") if troubling else latest
        parts.append((c.forgotten_share, again))
    return _mix(*parts, (1 - sum(share for share, _ in parts), past))


def _main_agents(pool: PlayerPool, learner: str, outmatched: float) -> Chances:
    """Meet each current main agent, or its past policies if it is too strong to learn from."""
    mains, parts = pool.with_role("main"), []
    for main in mains:
        past = pool.snapshots_of(main)
        strong = past and pool.win_rate(learner, main) <= outmatched
        parts.append(_weighted(pool, learner, past, "variance") if strong else {main: 1.0})
    return _mix(*((1 / len(mains), part) for part in parts))


def _troubling(pool: PlayerPool, learner: str) -> list[str]:
    """Return the past main exploiters that beat the learner.

    If there are none, return the past main agents that it has forgotten how to beat: those against
    which it does worse than against a later one.
    """
    exploiters = [x for name in pool.with_role("main_exploiter") for x in pool.snapshots_of(name)]
    if beaten_by := [x for x in exploiters if pool.win_rate(learner, x) < _EXPLOITED]:
        return beaten_by
    forgotten = []
    for main in pool.with_role("main"):
        best_later = 0.0
        for name in reversed(pool.snapshots_of(main)):
            if (rate := pool.win_rate(learner, name)) < min(best_later, _FORGOTTEN):
                forgotten.append(name)
            best_later = max(best_later, rate)
    return forgotten


def _weighted(pool: PlayerPool, learner: str, names: list[str], weighting: str) -> Chances:
    chances = pfsp([pool.win_rate(learner, name) for name in names], weighting)
    return dict(zip(names, chances.tolist(), strict=True))


def _even(names: list[str]) -> Chances:
    return dict.fromkeys(names, 1 / len(names))


def _mix(*parts: tuple[float, Chances]) -> Chances:
    mixed: Chances = {}
    for share, chances in parts:
        for name, chance in chances.items() if share > 1e-12 else ():
            mixed[name] = mixed.get(name, 0.0) + share * chance
    return mixed


class PairingSampler:
    """Draws pairings with the chances that the pool gave when this was made."""

    def __init__(self, pool: PlayerPool) -> None:
        numbers = {name: i for i, name in enumerate(pool.learners)}
        chances = {
            (numbers[learner], opponent): share * chance
            for learner, share in learner_chances(pool).items()
            for opponent, chance in opponent_chances(pool, learner).items()
        }
        self._pairs, self._bounds = list(chances), np.cumsum(list(chances.values()))

    def __call__(self, count: int, random: np.random.Generator) -> Iterator[tuple[int, str, int]]:
        """Yield a learner's number, its opponent's name and its seat, `count` times."""
        points, seats = random.random((2, count))
        picks = np.searchsorted(self._bounds[:-1], points * self._bounds[-1], "right")
        for pick, seat in zip(picks.tolist(), (seats < 0.5).tolist(), strict=True):
            learner, opponent = self._pairs[pick]
            yield learner, opponent, int(seat)
