"""Settings of self-play. Nothing here loads torch."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.algorithms.config import PPOConfig
from rl_engine.algorithms.league._curriculum import as_text, parse_stages
from rl_engine.settings import MayHoldSecret, Needs


@dataclass(frozen=True, kw_only=True)
class SelfPlayConfig(PPOConfig):
    """Who plays whom, and the settings of each learner's PPO."""

    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    epochs: int = 4
    """Passes over each rollout."""

    scheme: Literal["pool", "pfsp", "league"] = "pfsp"
    """Meet past policies evenly, or by how hard they are, or that with exploiters as well."""
    weighting: Annotated[
        Literal["squared", "linear", "linear-capped", "variance"], Needs("scheme", "pfsp", "league")
    ] = "squared"
    """A past policy's weight at a win rate p: (1-p)^2, 1-p, min(0.5, 1-p) or p(1-p)."""
    latest_share: float = 0.35
    """The share of a main agent's games that are against the main agents as they now are."""
    random_share: float = 0.05
    """The share that are against a random player, who anchors the ratings at 0."""
    snapshot_every: int = 10_000
    """Env steps between the copies of a main agent that join the pool."""
    pool_size: int = 20
    """The most policies in the pool. Beyond it the easiest leaves, or with pool the oldest."""
    table_games: int = 100
    """How many of each pair's latest games the win rates and the ratings come from."""

    main_agents: Annotated[int, Needs("scheme", "league")] = 1
    """In a league, the learners that are never reset. The first is the run's policy."""
    main_exploiters: Annotated[int, Needs("scheme", "league")] = 1
    """In a league, the learners that look for the main agents' weaknesses."""
    league_exploiters: Annotated[int, Needs("scheme", "league")] = 1
    """In a league, the learners that look for the weaknesses of the whole pool."""
    exploiter_share: Annotated[float, Needs("scheme", "league")] = 0.4
    """In a league, the share of all games that the exploiters learn from."""
    forgotten_share: Annotated[float, Needs("scheme", "league")] = 0.15
    """In a league, the share of a main agent's games against past policies that trouble it."""
    exploiter_win_rate: Annotated[float, Needs("scheme", "league")] = 0.7
    """An exploiter with this win rate against all its targets joins the pool early."""
    exploiter_reset: Annotated[float, Needs("scheme", "league")] = 0.25
    """The chance that a league exploiter then starts again. A main exploiter always does."""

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
        others = ["random_share", *["forgotten_share"] * (self.scheme == "league")]
        left = 1 - sum(getattr(self, name) for name in others)
        rule = f"at most what is left by {' and '.join(others)} ({left:g})"
        self._require("latest_share", self.latest_share <= left + 1e-9, rule)
        judged = self.latest_share < 1 or all(stage["opponent"] != "scheme" for stage in stages)
        self._require("latest_share", judged, "below 1, or no game counts towards a stage")
        self._require("side", len(set(self.side)) == len(self.side), "a list with no agent twice")
