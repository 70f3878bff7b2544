"""Self-play's loop, in the env that its curriculum asks for, and its files in the run folder."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar

import torch

from rl_engine import envs
from rl_engine.algorithms.league.curriculum import parse_stages
from rl_engine.envs.agents.teams import describe_mismatch
from rl_engine.envs.config import keyword_arguments
from rl_engine.envs.transforms import Transform
from rl_engine.errors import UserError
from rl_engine.loops import Duel, OnPolicy, Policy, duel, policy_file
from rl_engine.loops.loop import RunSettings
from rl_engine.nested import Nested, named_leaves

TABLE, PLAYERS = "league.json", "pool.safetensors"


class SelfPlayLoop(OnPolicy):
    """The on-policy loop, which follows the curriculum's stages and evaluates by duels."""

    sections: ClassVar[Mapping[str, type]] = {}
    collects_remotely = False

    def build(self) -> None:
        staged = _Staged(self.task, self.source, self.settings)
        self._staged = self.stack.enter_context(closing(staged))
        self.env = envs.wrap(staged, self.settings.env, gamma=self.settings["gamma"])
        self.algorithm = self.make_algorithm()
        self.algorithm.behavior.opponents.show_scripts(
            staged.spaces, lambda: staged.latest.observations
        )
        staged.enter(self.algorithm.env_kwargs)

    def iterate(self, algorithm: Any) -> Iterator[dict[str, Any]]:
        self._follow_curriculum()
        for metrics in super().iterate(algorithm):
            self._follow_curriculum()
            yield metrics

    def evaluate(self, policy: Policy, env: Any) -> Duel:
        settings: Any = self.settings
        limits = {"episodes": settings["eval_episodes"], "max_steps": settings["eval_max_steps"]}
        return duel(
            policy, env, side=settings["side"], draw_margin=settings["draw_margin"], **limits
        )

    def files(self) -> dict[str, bytes]:
        standings = self.algorithm._standings()
        tensors = {
            f"{name}/actor.{key}": x.cpu().clone(memory_format=torch.contiguous_format)
            for name, player in self.algorithm._players().items()
            for key, x in player.state_dict().items()
        }
        for name, player in self.algorithm._players().items():
            for key, x in policy_file.attribute_tensors(player, self.device).items():
                tensors[f"{name}/{key}"] = x
        return {
            PLAYERS: policy_file.encode(tensors, {"env_steps": standings["env_steps"]}),
            TABLE: json.dumps(standings, indent=1).encode(),
        }

    def _follow_curriculum(self) -> None:
        if self._staged.enter(self.algorithm.env_kwargs):
            self.collector.latest = self.env.reset(self.env_seed(self.collector.env_steps))
            self.collector.episodes.restart()


class _Staged(Transform):
    """The run's task, or one made with a stage's keywords. The class's name is a stored key."""

    latest: envs.Step

    def __init__(self, task: envs.Env, source: Any, settings: RunSettings) -> None:
        super().__init__(task)
        self._task, self._source, self._config = task, source, settings.task_config
        self._kwargs: dict[str, Any] = {}
        # A fault in a late stage should not wait for hours to be found.
        for number, stage in enumerate(parse_stages(settings.algorithm.stages), 1):
            try:
                self._check(stage.kwargs)
            except UserError as error:
                raise UserError(f"stage {number}, with {stage.env_kwargs}: {error}") from error

    def enter(self, kwargs: dict[str, Any]) -> bool:
        """Switch to the env with these keywords. Returns whether it changed, and needs a reset."""
        if kwargs == self._kwargs:
            return False
        self.close()
        if kwargs:
            self.env, self._kwargs = self._make(kwargs), kwargs
        return True

    def begin(self, step: envs.Step) -> envs.Step:
        self.latest = step
        return step

    def step(self, actions: Nested) -> envs.Step:
        self.latest = self.env.step(actions)
        return self.latest

    def save(self) -> dict[str, Any]:
        return {"kwargs": dict(self._kwargs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> envs.Step:
        self.enter(state[type(self).__name__]["kwargs"])
        return super().load_state_dict(state)

    def close(self) -> None:
        """Close a stage's env. The run closes the task itself."""
        own, self.env, self._kwargs = self.env, self._task, {}
        if own is not self._task:
            own.close()

    def _make(self, kwargs: dict[str, Any], **changes: Any) -> Any:
        merged = json.dumps(keyword_arguments(self._config) | kwargs)
        return envs.make(
            self._source, dataclasses.replace(self._config, env_kwargs=merged, **changes)
        )

    def _check(self, kwargs: dict[str, Any]) -> None:
        if not kwargs:
            return
        with closing(self._make(kwargs, num_envs=1, workers=0)) as env:
            if differs := describe_mismatch(self.spaces, env.spaces):
                raise UserError(f"env {self.name} {differs}")
            ours, its = (named_leaves(x.reset(0).action_masks or {}, "") for x in (self._task, env))
            if ours.keys() != its.keys():
                raise UserError(f"env {self.name} masks other actions than with its own keywords")


def player_weights(run: Path, player: str) -> dict[str, Any]:
    """Return a player's actor, under the keys that a policy's file has for its own."""
    players: dict[str, dict[str, Any]] = {}
    for name, x in policy_file.read(run.expanduser() / PLAYERS)[0].items():
        owner, _, key = name.partition("/")
        players.setdefault(owner, {})[key] = x
    if player not in players:
        names = sorted(players, key=lambda x: (x.partition("@")[0], len(x), x))
        raise UserError(f"{run} has no player {player!r}. It has {', '.join(names)}")
    return players[player]


def read_standings(run: Path) -> tuple[dict[str, Any], str]:
    """Return the table as JSON and as text. Both are empty until the first save has written it."""
    file = run.expanduser() / TABLE
    try:
        standings = json.loads(file.read_bytes())
        return {"league": standings}, _as_text(standings)
    except FileNotFoundError:
        return {}, ""
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"cannot read {file}: {error!r}. Resuming the run writes it again from its checkpoint"
        ) from None


def _as_text(standings: dict[str, Any]) -> str:
    """Format the table with a row for each player and a column for each learner."""
    players = standings["players"]
    learners = sorted(x["name"] for x in players if x["role"] not in ("past", "fixed"))
    rows = [["player", "rating", *(f"against {name}" for name in learners)]]
    for player in players:
        met = [player["against"].get(name) for name in learners]
        cells = ["{win_rate:.2f} {wins}-{draws}-{losses}".format(**x) if x else "-" for x in met]
        rating = "-" if player["rating"] is None else str(round(player["rating"]))
        rows.append([player["name"], rating, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = f"training games up to {standings['env_steps']:,} steps"
    if standings["stages"]:
        title += f", with {standings['stages_passed']} of {standings['stages']} stages passed"
    return "\n".join([f"{title}: win rate and wins-draws-losses", *lines])
