"""The players of a self-play run, their results, and when each joins or leaves the pool."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from rl_engine.algorithms.league.curriculum import Curriculum, as_text, parse_stages
from rl_engine.algorithms.league.ratings import WinTable
from rl_engine.settings import MayHoldSecret, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class LeagueConfig(Settings):
    """The settings that decide who plays whom."""

    scheme: Literal["pool", "pfsp", "league"] = "pfsp"
    """Meet past policies evenly (pool), by how hard they are (pfsp), or add exploiters (league)."""
    weighting: Annotated[
        Literal["squared", "linear", "linear-capped", "variance"], Needs("scheme", "pfsp", "league")
    ] = "squared"
    """A past policy's weight at a win rate p: (1-p)^2, 1-p, min(0.5, 1-p) or p(1-p)."""
    latest_share: float = 0.35
    """The share of a main agent's games that are against the current main agents."""
    random_share: float = 0.05
    """The share of a main agent's games against a random player, who anchors the ratings at 0."""
    snapshot_every: int = 10_000
    """Env steps between the copies of a main agent that join the pool."""
    pool_size: int = 20
    """The most policies in the pool. The easiest leaves first, or with --scheme pool the oldest."""
    table_games: int = 100
    """How many of each pair's latest games the win rates and the ratings come from."""

    main_agents: Annotated[int, Needs("scheme", "league")] = 1
    """In a league, the number of learners that are never reset. The first is the run's policy."""
    main_exploiters: Annotated[int, Needs("scheme", "league")] = 1
    """In a league, the number of learners that look for the main agents' weaknesses."""
    league_exploiters: Annotated[int, Needs("scheme", "league")] = 1
    """In a league, the number of learners that look for the weaknesses of the whole pool."""
    exploiter_share: Annotated[float, Needs("scheme", "league")] = 0.4
    """In a league, the share of all games that the exploiters learn from."""
    forgotten_share: Annotated[float, Needs("scheme", "league")] = 0.15
    """In a league, the share of a main agent's games against past policies that trouble it."""
    exploiter_win_rate: Annotated[float, Needs("scheme", "league")] = 0.7
    """An exploiter with this win rate against all its targets joins the pool early."""
    exploiter_reset: Annotated[float, Needs("scheme", "league")] = 0.25
    """The chance that a league exploiter is reset on joining the pool. A main one always is."""

    side: tuple[str, ...] = ()
    """The agents of one side; the rest are the other. Two agents or two teams need none."""
    draw_margin: float = 0.0
    """A game is a draw when the sides' mean returns differ by no more than this."""
    stages: MayHoldSecret[str] = "[]"
    """A curriculum, as a JSON list such as [{"opponent": "random", "win_rate": 0.8}]."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", as_text(self.stages))
        super().__post_init__()
        stages = [stage.to_json() for stage in parse_stages(self.stages)]
        object.__setattr__(self, "stages", json.dumps(stages))
        self._at_least(1, "snapshot_every", "pool_size", "table_games", "main_agents")
        self._at_least(0, "main_exploiters", "league_exploiters", "draw_margin")
        self._fraction("latest_share", "random_share", "forgotten_share")
        self._fraction("exploiter_win_rate", "exploiter_reset")
        self._require("exploiter_share", 0 < self.exploiter_share < 1, "above 0 and below 1")
        others = ["random_share"]
        if self.scheme == "league":
            others.append("forgotten_share")
        left = 1 - sum(getattr(self, name) for name in others)
        rule = f"at most what is left by {' and '.join(others)} ({left:g})"
        self._require("latest_share", self.latest_share <= left + 1e-9, rule)
        judged = self.latest_share < 1 or all(stage["opponent"] != "scheme" for stage in stages)
        self._require("latest_share", judged, "below 1, or no game counts towards a stage")
        self._require("side", len(set(self.side)) == len(self.side), "a list with no agent twice")


MAIN, RANDOM = "main_0", "random"
_LEAST_GAMES = 10  # against each target, before an exploiter's win rate is believed


@dataclass
class LearnerRecord:
    """A player that is being trained. Its `role` is "main" or a kind of exploiter."""

    role: str
    since: int = 0
    """The env steps at which its wait for the next snapshot began."""
    resets: int = 0


class NewSnapshot(NamedTuple):
    """A copy of the learner `parent` that has just joined the pool."""

    name: str
    parent: str
    reset: bool
    """Whether the parent is then reset to untrained weights."""


class PlayerPool:
    """Keeps the players' names, roles and results, and the curriculum. It holds no networks.

    `past` is the pool: it maps each past policy to its learner, oldest first.
    """

    def __init__(self, config: LeagueConfig) -> None:
        self.config = c = config
        counts = {"main": 1}
        if c.scheme == "league":
            counts = {
                "main": c.main_agents,
                "main_exploiter": c.main_exploiters,
                "league_exploiter": c.league_exploiters,
            }
        self.learners = {
            f"{r}_{i}": LearnerRecord(r) for r, count in counts.items() for i in range(count)
        }
        self.past = {f"{MAIN}@0": MAIN}
        self.table = WinTable(c.table_games)
        self.curriculum = Curriculum(parse_stages(c.stages))
        scripts = [stage.script for stage in self.curriculum.stages if stage.script]
        self.fixed = list(dict.fromkeys([RANDOM, *scripts]))
        """The opponents that have no network."""

    @property
    def exploiters_wait(self) -> bool:
        """Whether the stage names its opponent, and so is for the main agents alone."""
        return self.curriculum.stage.opponent != "scheme"

    def with_role(self, role: str) -> list[str]:
        return [name for name, learner in self.learners.items() if learner.role == role]

    def snapshots_of(self, learner: str) -> list[str]:
        return [name for name, parent in self.past.items() if parent == learner]

    def win_rate(self, learner: str, opponent: str) -> float:
        """Return the win rate with one draw added, so that a lucky game rules no opponent out."""
        return self.table.win_rate(learner, opponent, prior=1.0)

    def record(self, learner: str, opponent: str, score: float, passed: int) -> None:
        """Record a game that began after `passed` stages. Its opponent may have left the pool."""
        if opponent in self.past or opponent in self.learners or opponent in self.fixed:
            self.table.record(learner, opponent, score)
        # Main agents score a half among themselves, however good they are.
        if self.learners[learner].role == "main" and opponent not in self.learners:
            self.curriculum.record(score, passed)

    def advance(self) -> None:
        """Leave a stage that is mastered, and clear the results if the env then changes."""
        kwargs = self.curriculum.stage.kwargs
        if self.curriculum.advance() and self.curriculum.stage.kwargs != kwargs:
            self.table = WinTable(self.config.table_games)

    def take_snapshots(self, steps: int, random: np.random.Generator) -> list[NewSnapshot]:
        """Add each learner that is due to the pool, and keep the pool within its size."""
        c, taken = self.config, []
        for learner in self.learners.values():
            if learner.role != "main" and self.exploiters_wait:
                learner.since = steps
        for name in [name for name in self.learners if self._is_due(name, steps)]:
            learner = self.learners[name]
            chance = {"main": 0, "main_exploiter": 1}.get(learner.role, c.exploiter_reset)
            snapshot = NewSnapshot(f"{name}@{steps}", name, bool(random.random() < chance))
            self.past[snapshot.name], learner.since = name, steps
            self.table.copy(name, snapshot.name)
            if snapshot.reset:
                learner.resets += 1
                self.table.forget(name)
            taken.append(snapshot)
        while len(self.past) > c.pool_size:
            older = [name for name in self.past if name not in {new.name for new in taken}]
            leaving = next(iter(self.past))
            if older and c.scheme != "pool":
                leaving = max(older, key=self._lowest_win_rate)
            del self.past[leaving]
            self.table.forget(leaving)
        return taken

    def ratings(self) -> dict[str, float | None]:
        """Return each player's Elo rating, or None where no games determine it."""
        return self.table.ratings([*self.fixed, *self.past, *self.learners])

    def standings(self) -> dict[str, Any]:
        """Return what `league.json` holds, with the players in order of rating."""
        ratings, players = self.ratings(), []
        shown = {name: Path(name).name for name in ratings}  # a script's name has its folder
        for name in sorted(ratings, key=lambda x: (ratings[x] is None, -(ratings[x] or 0))):
            against = {
                shown[other]: dict(zip(("wins", "draws", "losses"), results, strict=True))
                | {"win_rate": self.table.win_rate(name, other)}
                for other in ratings
                if any(results := self.table.results(name, other))
            }
            role = "past" if name in self.past else "fixed"
            role = self.learners[name].role if name in self.learners else role
            rating = ratings[name]
            players.append(
                {"name": shown[name], "role": role, "rating": rating, "against": against}
            )
        stages = {"stages": len(self.curriculum.stages), "stages_passed": self.curriculum.passed}
        return {"scheme": self.config.scheme, **stages, "players": players}

    def state_dict(self) -> dict[str, Any]:
        return {
            "learners": {name: [x.since, x.resets] for name, x in self.learners.items()},
            "pool": dict(self.past),
            "table": self.table.state_dict(),
            "curriculum": self.curriculum.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, learner in self.learners.items():
            learner.since, learner.resets = state["learners"][name]
        self.past = dict(state["pool"])
        self.table.load_state_dict(state["table"])
        self.curriculum.load_state_dict(state["curriculum"])

    def _is_due(self, name: str, steps: int) -> bool:
        c, learner = self.config, self.learners[name]
        waited = (steps - learner.since) / c.snapshot_every
        if learner.role == "main" or not 1 <= waited < 2:
            return waited >= 1
        targets = self.with_role("main") if learner.role == "main_exploiter" else self.past
        return all(
            sum(self.table.results(name, target)) >= min(_LEAST_GAMES, c.table_games)
            and self.table.win_rate(name, target) >= c.exploiter_win_rate
            for target in targets
        )

    def _lowest_win_rate(self, name: str) -> float:
        """Return the lowest win rate that a main agent has against this player."""
        return min(self.win_rate(main, name) for main in self.with_role("main"))
