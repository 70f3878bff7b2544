"""Scoring a policy for a two-sided game against a random player or another, in both seats."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine.collect.players import RandomPlayer, ScriptedPlayer, Sides
from rl_engine.envs import Step
from rl_engine.errors import UserError
from rl_engine.loops._agent_play import check_agents
from rl_engine.loops.config import FIRST_SEED, Trial
from rl_engine.loops.evaluation import Evaluation, _opened
from rl_engine.loops.policy import Policy
from rl_engine.nested import Nested, apply
from rl_engine.runs.seeds import derive_seed


class Game(NamedTuple):
    side: str
    """The agents that the policy played, joined by +."""
    score: float
    """1, 0.5 or 0."""
    episode_return: float
    length: int
    illegal_moves: int
    cut_short: bool


class Duel(NamedTuple):
    """Games against one opponent, in the order of their seeds."""

    games: list[Game]
    masked: bool = True
    """False if the env's masks were ignored, so that nobody could tell an illegal move."""

    @property
    def mean(self) -> float:
        """The win rate, with a half for each draw."""
        return statistics.fmean(game.score for game in self.games)

    @property
    def metrics(self) -> dict[str, float]:
        sides, scores, returns, lengths, illegal, cut = map(list, zip(*self.games, strict=True))
        kinds = {"wins": 1.0, "draws": 0.5, "losses": 0.0}
        metrics: dict[str, float] = {name: scores.count(score) for name, score in kinds.items()}
        metrics |= {"win_rate": self.mean, "loss_rate": metrics["losses"] / len(scores)}
        metrics |= {"illegal_moves": sum(illegal)} if self.masked else {}
        for side in dict.fromkeys(sides):
            own = [game.score for game in self.games if game.side == side]
            metrics |= {f"{name}/{side}": own.count(score) for name, score in kinds.items()}
        return metrics | Evaluation(returns, lengths, sum(cut)).metrics


def duel(
    policy: Any,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = FIRST_SEED,
    deterministic: bool = True,
    max_steps: int = 10_000,
    side: Sequence[str] = (),
    draw_margin: float = 0.0,
    opponent: Any = None,
) -> Duel:
    """As `evaluate`, but the policy takes the two sides in turn and `opponent` the other.

    That is a policy, which draws its actions so that the games differ, or `file.py:function` as in
    a curriculum, or None for a random player.

    `side` and `draw_margin` are those of `SelfPlayConfig`. A game that is cut short is judged by
    its returns so far.
    """
    trial = Trial(episodes=episodes, seed=seed, deterministic=deterministic, max_steps=max_steps)
    rules: dict[str, Any] = {"side": side, "draw_margin": draw_margin, "opponent": opponent}
    games: list[Game] = []
    with _opened(env, policy, episodes, seed) as batch:
        for done in range(0, episodes, batch.num_envs):
            wave = dataclasses.replace(trial, episodes=episodes - done, seed=seed + done)
            games += play_games(policy, batch, wave, **rules)
    return Duel(games, policy.env_config.action_masks)


def play_games(
    policy: Any,
    env: Any,
    trial: Trial,
    watch: Callable[[], None] | None = None,
    *,
    side: Sequence[str],
    draw_margin: float = 0.0,
    opponent: Any = None,
) -> list[Game]:
    """One game in each of the first `trial.episodes` rows. An even seed gives the first side."""
    check_agents(policy, env)
    sides, rows = Sides(env.teams, side, draw_margin), env.num_envs
    seats = (trial.seed % 2 + np.arange(rows)) % 2
    ours = sides.seats == seats[:, None]
    actor = policy._fork(derive_seed(trial.seed, "evaluation"))
    rival = _Rival(opponent, env, trial.seed)
    step, playing = env.reset(trial.seed), np.arange(rows) < trial.episodes
    for player in (policy, opponent):
        if isinstance(player, Policy):
            player._require_masks(step.action_masks, env.name)
    returns, took_part = np.zeros(ours.shape), np.zeros_like(ours)
    lengths, illegal = np.zeros((2, rows), np.int64)
    for _ in range(trial.max_steps):
        if watch:
            watch()
        actions = actor.decide(
            step.observations, trial.deterministic, step.action_masks, step.starts, step.acting
        )
        acting = step.acting.numpy()
        replies = rival.reply(step, acting & ~ours)
        for team, columns in env.spaces.columns.items():
            chosen, own = apply(_rows, actions[team]), ours[:, columns]
            wrong = rival.random[team].forbidden(chosen, _masks_of(step, team)).reshape(own.shape)
            illegal += (wrong & own & acting[:, columns]).sum(1) * playing
            actions[team] = apply(partial(_shared, torch.from_numpy(own)), chosen, replies[team])
        step = env.step(actions)
        counted = step.valid.numpy() & playing[:, None]
        rewards = step.rewards if step.raw_rewards is None else step.raw_rewards
        returns += np.where(counted, rewards.numpy(), 0)
        took_part |= counted
        lengths += playing
        playing &= ~step.ended.numpy()
        if not playing.any():
            break
    columns = *sides.outcome(returns, took_part, seats), lengths, illegal, playing
    names = [sides.names[seat] for seat in seats]
    return list(map(Game, names, *(x.tolist() for x in columns)))[: trial.episodes]


class _Rival:
    """The other side of a duel."""

    def __init__(self, opponent: Any, env: Any, seed: int) -> None:
        random = np.random.default_rng(derive_seed(seed, "random player"))
        self.random = {team: RandomPlayer(env.action_space[team], random) for team in env.teams}
        self._spaces = env.spaces
        self._script: Any = None
        self._policy: Any = None
        if isinstance(opponent, str):
            self._script = ScriptedPlayer(opponent)
        elif isinstance(opponent, Policy):
            try:
                check_agents(opponent, env)
            except UserError as error:
                raise UserError(f"the opponent does not fit: {error}") from None
            self._policy = opponent._fork(derive_seed(seed, "opponent"))
        elif opponent is not None:
            raise UserError(
                f"opponent must be a policy, file.py:function or None; got {opponent!r:.100}"
            )

    def reply(self, step: Step, moving: np.ndarray) -> dict[str, Nested]:
        """Each team's actions `[B * agents, ...]`. Only those of `moving [B, A]` matter."""
        if self._policy is not None:
            turn = step.action_masks, step.starts, step.acting
            return apply(_rows, self._policy.decide(step.observations, False, *turn))
        replies = {}
        for team, columns in self._spaces.columns.items():
            asked, masks = torch.from_numpy(moving[:, columns].flatten()), _masks_of(step, team)
            replies[team] = self.random[team](len(asked), masks)
            if self._script is not None and asked.any():
                seen = apply(_rows, step.observations[team])
                shown = (None if x is None else apply(itemgetter(asked), x) for x in (seen, masks))
                given = self._script(
                    *shown, self._spaces.observation_space[team], self.random[team]
                )
                apply(partial(_put, asked), replies[team], given)
        return replies


def _put(rows: Tensor, whole: Tensor, part: Tensor) -> None:
    whole[rows] = part.to(whole.dtype)


def _shared(ours: Tensor, own: Tensor, theirs: Tensor) -> Tensor:
    """`[B, agents, ...]` from rows of actions: `own` for `ours [B, agents]`, else `theirs`."""
    return own.where(ours.reshape(-1, *[1] * (own.ndim - 1)), theirs).unflatten(0, ours.shape)


def _masks_of(step: Step, team: str) -> Nested | None:
    masks = step.action_masks.get(team) if step.action_masks else None
    return None if masks is None else apply(_rows, masks)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1).cpu()
