"""Self-play's curriculum: stages that each end once the main agents win often enough."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from rl_engine.envs.config import EnvConfig
from rl_engine.errors import UserError
from rl_engine.settings import Settings
from rl_engine.user_code import absolute_spec, is_spec

_KINDS = ("scheme", "random", "pool")
_EXAMPLE = '[{"opponent": "random", "win_rate": 0.8}]'


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Settings):
    """One stage: an opponent and an env, and the win rate that ends it."""

    opponent: str = "scheme"
    """One of `_KINDS`, or `file.py:function`."""
    env_kwargs: str = "{}"
    """Keyword arguments for the env, which override the run's own."""
    win_rate: float = 0.7
    games: int = 200
    """The number of the stage's latest games over which `win_rate` is measured."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "env_kwargs", EnvConfig(env_kwargs=self.env_kwargs).env_kwargs)
        super().__post_init__()
        known = self.opponent in _KINDS or is_spec(self.opponent)
        self._require("opponent", known, f"{', '.join(_KINDS)} or file.py:function")
        object.__setattr__(self, "opponent", absolute_spec(self.opponent))
        self._fraction("win_rate")
        self._at_least(1, "games")

    @property
    def script(self) -> str | None:
        return None if self.opponent in _KINDS else self.opponent

    @property
    def kwargs(self) -> dict[str, Any]:
        return json.loads(self.env_kwargs)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"env_kwargs": self.kwargs}


def as_text(stages: Any) -> str:
    """Return the stages as JSON text. Python and config files give them as a list."""
    try:
        return stages if isinstance(stages, str) else json.dumps(stages)
    except (TypeError, ValueError) as error:
        raise UserError(f"stages must hold only JSON values: {error}") from None


def parse_stages(text: str) -> list[Stage]:
    """Read and check a JSON list of stages."""
    try:
        tables = json.loads(text)
    except (ValueError, RecursionError):
        tables = None
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UserError(f"stages must be a JSON list of objects, such as {_EXAMPLE}; got {text!r}")
    known, stages = [field.name for field in dataclasses.fields(Stage)], []
    for number, table in enumerate(tables, 1):
        given = {key.replace("-", "_"): value for key, value in table.items()}
        try:
            if unknown := [key for key in given if key not in known]:
                raise UserError(f"{unknown[0]!r} is none of {', '.join(known)}")
            stages.append(Stage(**given))
        except UserError as error:
            raise UserError(f"stages has a fault in stage {number}: {error}") from None
    return stages


class Curriculum:
    """Tracks progress through the stages. After the last, the scheme runs in the run's own env."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages, self.passed = stages, 0
        self._scores: list[float] = []

    @property
    def stage(self) -> Stage:
        return self.stages[self.passed] if self.passed < len(self.stages) else Stage()

    @property
    def win_rate(self) -> float | None:
        return sum(self._scores) / len(self._scores) if self._scores else None

    def record(self, score: float, passed: int) -> None:
        """Record a main agent's game, which began after `passed` stages."""
        if passed == self.passed < len(self.stages):
            self._scores.append(score)
            del self._scores[: -self.stage.games]

    def advance(self) -> bool:
        """Go on to the next stage if this one is mastered, and return whether it was."""
        stage, rate = self.stage, self.win_rate
        if rate is None or len(self._scores) < stage.games or rate < stage.win_rate:
            return False
        self.passed, self._scores = self.passed + 1, []
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "scores": list(self._scores)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.passed, self._scores = state["passed"], list(state["scores"])
