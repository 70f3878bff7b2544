"""Scores a policy on episodes with fixed seeds: alone, or against an opponent in a duel."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine import envs
from rl_engine.collect.players import RandomPlayer, ScriptedPlayer, Sides
from rl_engine.envs import Step
from rl_engine.envs.agents.teams import describe_mismatch
from rl_engine.envs.episode_stats import advance
from rl_engine.envs.seeding import seed_globals
from rl_engine.errors import UserError
from rl_engine.loops import policy_inputs
from rl_engine.loops.policy import AgentPolicy, Policy, fork, require_masks
from rl_engine.nested import Nested, apply
from rl_engine.runs.seeds import derive_seed, own_generators
from rl_engine.settings import Settings

FIRST_SEED = 1_000_000  # of an evaluation's episodes: far from the seeds that people train with


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayConfig(Settings):
    """The checked keyword arguments of `evaluate` and `duel`."""

    episodes: int
    seed: int
    deterministic: bool
    max_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "episodes", "max_steps")
        self._at_least(0, "seed")
        self._require("seed", self.seed < 2**62, "below 2**62")

    def rounds(self, num_envs: int) -> Iterator["PlayConfig"]:
        """Split the episodes into rounds of one episode in each env.

        Taking the first episodes to end instead would favour short ones.
        """
        for done in range(0, self.episodes, num_envs):
            yield dataclasses.replace(self, episodes=self.episodes - done, seed=self.seed + done)


class Evaluation(NamedTuple):
    """The undiscounted raw returns and the lengths of episodes, in the order of their seeds."""

    returns: list[float]
    lengths: list[int]
    cut_short: int = 0
    """How many of them had not ended at `max_steps`."""
    shares: dict[str, list[float]] | None = None
    """With several agents, `returns` holds their mean and this holds each one's own, under
    "agent_return/<agent>". Several teams have theirs under "team_return/<team>". A return is NaN in
    an episode that the agent was never in."""

    @property
    def mean(self) -> float:
        """The mean return."""
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """The standard deviation of the returns, and not of their mean."""
        return statistics.pstdev(self.returns)

    @property
    def metrics(self) -> dict[str, float]:
        """The summary that a run logs and `rl-engine eval` prints."""
        shares = {k: [x for x in xs if not math.isnan(x)] for k, xs in (self.shares or {}).items()}
        metrics = {
            "episode_return": self.mean,
            "episode_return_std": self.std,
            "episode_return_min": min(self.returns),
            "episode_return_max": max(self.returns),
            "episode_length": statistics.fmean(self.lengths),
            "episodes": len(self.returns),
            "cut_short": self.cut_short,
        }
        return metrics | {name: statistics.fmean(x) for name, x in shares.items() if x}


class Game(NamedTuple):
    """One game of a duel."""

    side: str
    """The agents that the policy played, joined by +."""
    score: float
    """1 for a win, 0.5 for a draw and 0 for a loss."""
    episode_return: float
    length: int
    illegal_moves: int
    cut_short: bool


class Duel(NamedTuple):
    """The games against one opponent, in the order of their seeds."""

    games: list[Game]
    masked: bool = True
    """False if the env's masks were ignored, so that illegal moves could not be counted."""

    @property
    def mean(self) -> float:
        """The win rate, with a half for each draw."""
        return statistics.fmean(game.score for game in self.games)

    @property
    def metrics(self) -> dict[str, float]:
        """The wins, draws and losses, overall and for each side, and those of `Evaluation`."""
        sides, scores, returns, lengths, illegal, cut = map(list, zip(*self.games, strict=True))
        kinds = {"wins": 1.0, "draws": 0.5, "losses": 0.0}
        metrics: dict[str, float] = {name: scores.count(score) for name, score in kinds.items()}
        metrics |= {"win_rate": self.mean, "loss_rate": metrics["losses"] / len(scores)}
        if self.masked:
            metrics["illegal_moves"] = sum(illegal)
        for side in dict.fromkeys(sides):
            own = [game.score for game in self.games if game.side == side]
            metrics |= {f"{name}/{side}": own.count(score) for name, score in kinds.items()}
        return metrics | Evaluation(returns, lengths, sum(cut)).metrics


def evaluate(
    policy: Policy,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = FIRST_SEED,
    deterministic: bool = True,
    max_steps: int = 10_000,
) -> Evaluation:
    """Play `episodes` episodes, of which number `i` begins with `reset(seed=seed + i)`.

    `env` is an id or a factory, which is made with the policy's env settings and never as a native
    env. Or it is an env from `envs.make`, which stays open. The policy, its normaliser and the
    global random generators are left unchanged.
    """
    config = PlayConfig(
        episodes=episodes, seed=seed, deterministic=deterministic, max_steps=max_steps
    )
    returns: list[float] = []
    lengths: list[int] = []
    shares: dict[str, list[float]] = {}
    cut_short = 0
    with open_env(env, policy, episodes, seed) as batch:
        for each in config.rounds(batch.num_envs):
            result = play_episodes(policy, batch, each)
            returns += result.returns
            lengths += result.lengths
            cut_short += result.cut_short
            for name, own in (result.shares or {}).items():
                shares.setdefault(name, []).extend(own)
    return Evaluation(returns, lengths, cut_short, shares or None)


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
    """Like `evaluate`, but the policy takes the two sides in turn and `opponent` the other.

    `opponent` is a policy, which samples its actions so that the games differ. Or it is
    `file.py:function` as in a curriculum, or None for a random player.

    `side` and `draw_margin` are those of `SelfPlayConfig`. A game that is cut short is judged by
    its returns so far.
    """
    config = PlayConfig(
        episodes=episodes, seed=seed, deterministic=deterministic, max_steps=max_steps
    )
    games: list[Game] = []
    with open_env(env, policy, episodes, seed) as batch:
        for each in config.rounds(batch.num_envs):
            games += play_games(
                policy, batch, each, side=side, draw_margin=draw_margin, opponent=opponent
            )
    return Duel(games, policy.env_config.action_masks)


def play_episodes(
    policy: Policy, env: Any, config: PlayConfig, watch: Callable[[], None] | None = None
) -> Evaluation:
    """Play one episode in each of the first `config.episodes` rows.

    `watch` is called before each step.
    """
    check_spaces(policy, env)
    step = env.reset(config.seed)
    require_masks(policy, step.action_masks, env.name)
    act = _as_act(policy, derive_seed(config.seed, "evaluation"), config.deterministic)
    returns, lengths, unfinished = _play(env, step, lambda step, _: act(step), config, watch)
    returns, shares = returns[: config.episodes], None
    if isinstance(policy, AgentPolicy):
        teams = env.spaces.columns if len(env.teams) > 1 else {}
        shares = {f"team_return/{t}": returns[:, x].nanmean(1).tolist() for t, x in teams.items()}
        for agent, own in zip(env.spaces.agents, returns.T, strict=True):
            shares[f"agent_return/{agent}"] = own.tolist()
        returns = returns.nanmean(1)
    lengths = lengths[: config.episodes]
    return Evaluation(returns.tolist(), lengths.tolist(), int(unfinished.sum()), shares)


def play_games(
    policy: Policy,
    env: Any,
    config: PlayConfig,
    watch: Callable[[], None] | None = None,
    *,
    side: Sequence[str],
    draw_margin: float = 0.0,
    opponent: Any = None,
) -> list[Game]:
    """Like `play_episodes`, against `opponent`. An even seed gives the policy the first side."""
    check_spaces(policy, env)
    if not isinstance(policy, AgentPolicy):
        raise UserError(f"a duel needs a game of two sides, and {env.name} is not a PettingZoo env")
    sides = Sides(env.teams, side, draw_margin)
    seats = (config.seed % 2 + np.arange(env.num_envs)) % 2
    ours = sides.seats == seats[:, None]
    own_act = _as_act(policy, derive_seed(config.seed, "evaluation"), config.deterministic)
    other = _Opponent(opponent, env, config.seed)
    step = env.reset(config.seed)
    for player in (policy, opponent):
        if isinstance(player, Policy):
            require_masks(player, step.action_masks, env.name)
    illegal = np.zeros(env.num_envs, np.int64)

    def act(step: Step, playing: Tensor) -> Nested:
        assert step.acting is not None
        actions, acting = own_act(step), step.acting.numpy()
        replies = other.reply(step, acting & ~ours)
        for team, columns in env.spaces.columns.items():
            chosen, own = apply(_rows, actions[team]), ours[:, columns]
            wrong = other.random[team].forbidden(chosen, _masks_of(step, team)).reshape(own.shape)
            illegal[:] += (wrong & own & acting[:, columns]).sum(1) * playing.numpy()
            actions[team] = apply(partial(_join, torch.from_numpy(own)), chosen, replies[team])
        return actions

    returns, lengths, unfinished = (x.numpy() for x in _play(env, step, act, config, watch))
    scores, own_returns = sides.outcome(returns, ~np.isnan(returns), seats)
    columns = (x.tolist() for x in (scores, own_returns, lengths, illegal, unfinished))
    return list(map(Game, [sides.names[seat] for seat in seats], *columns))[: config.episodes]


def _play(
    env: Any,
    step: Any,
    act: Callable[[Step, Tensor], Nested],
    config: PlayConfig,
    watch: Callable[[], None] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Go on from the reset `step` until each of the first `config.episodes` rows has ended once.

    `act` also gets the `[B]` bool of the rows that still play. The results are the returns, the
    lengths `[B]`, and the `[B]` bool of the rows that were cut short. The returns are `[B]`, or
    `[B, A]` with NaN for an agent that never took part.
    """
    several = hasattr(env, "teams")
    playing = torch.arange(env.num_envs, device=env.device) < config.episodes
    lengths = torch.zeros_like(playing, dtype=torch.int64)
    returns = torch.zeros_like(step.starts, dtype=torch.float64)
    took_part = torch.zeros_like(step.starts)
    for _ in range(config.max_steps):
        if watch:
            watch()
        step = env.step(apply(lambda x: x.to(env.device), act(step, playing)))
        so_far, ended = advance(returns, step)
        if several:
            counted, ended = step.valid & playing[:, None], step.ended
            took_part |= counted
            lengths += playing
        else:
            counted = playing
            lengths += playing if step.valid is None else playing & step.valid
        returns = so_far.where(counted, returns)
        playing &= ~ended
        if not playing.any():
            break
    else:
        # Some envs know the return of an unfinished game only as they restart it.
        if step.episode_returns is not None and hasattr(env, "restart"):
            scores = env.restart(playing).episode_returns
            if scores is not None:
                returns = scores.where(playing & ~scores.isnan(), returns)
    return returns.where(took_part, math.nan) if several else returns, lengths, playing


def _as_act(policy: Policy, seed: int, deterministic: bool) -> Callable[[Step], Nested]:
    """Return a function from a `Step` to actions, which leaves the policy's own memory alone."""
    decide = fork(policy, seed).decide
    if isinstance(policy, AgentPolicy):
        return lambda x: decide(x.observations, deterministic, x.action_masks, x.starts, x.acting)
    return lambda x: decide(x.observations, deterministic, x.action_masks, x.starts)


class _Opponent:
    """The other side of a duel: a policy, a user's function or a random player."""

    def __init__(self, opponent: Any, env: Any, seed: int) -> None:
        random = np.random.default_rng(derive_seed(seed, "random player"))
        self.random = {team: RandomPlayer(env.action_space[team], random) for team in env.teams}
        self._spaces = env.spaces
        self._script: Any = None
        self._act: Any = None
        if isinstance(opponent, str):
            self._script = ScriptedPlayer(opponent)
        elif isinstance(opponent, Policy):
            try:
                check_spaces(opponent, env)
            except UserError as error:
                raise UserError(f"the opponent does not fit: {error}") from None
            self._act = _as_act(opponent, derive_seed(seed, "opponent"), deterministic=False)
        elif opponent is not None:
            raise UserError(
                f"opponent must be a policy, file.py:function or None; got {opponent!r:.100}"
            )

    def reply(self, step: Step, moving: np.ndarray) -> dict[str, Nested]:
        """Return each team's actions `[B * agents, ...]`. Only those of `moving [B, A]` matter."""
        if self._act is not None:
            return apply(_rows, self._act(step))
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


def _join(ours: Tensor, own: Tensor, theirs: Tensor) -> Tensor:
    """Join rows of actions into `[B, agents, ...]`: `own` where `ours`, and else `theirs`."""
    return own.where(ours.reshape(-1, *[1] * (own.ndim - 1)), theirs).unflatten(0, ours.shape)


def _masks_of(step: Step, team: str) -> Nested | None:
    masks = step.action_masks.get(team) if step.action_masks else None
    return None if masks is None else apply(_rows, masks)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1).cpu()


@contextmanager
def open_env(env: Any, policy: Policy, episodes: int, seed: int) -> Iterator[envs.Env]:
    """Yield the batch of envs to play in. Meanwhile the global generators follow `seed`."""
    with own_generators():
        seed_globals(seed)
        if not hasattr(env, "load_state_dict") or isinstance(env, type):
            config = play_env_config(policy.env_config, episodes, native_env=False)
            with closing(envs.make(env, config)) as made:
                yield made
        elif envs.pipeline_state(env):
            raise UserError(
                f"{env.name} normalises its observations, which the policy does for itself. "
                "Evaluate in an env from envs.make, without envs.wrap"
            )
        else:
            yield env


def play_env_config(config: envs.EnvConfig, rows: int, **changes: Any) -> envs.EnvConfig:
    """Return `config` for playing in at most `rows` envs, with any other `changes`."""
    rows = min(config.num_envs, rows)
    limits: dict[str, Any] = {"num_envs": rows, "workers": min(config.workers, rows)}
    if isinstance(config, envs.AgentEnvConfig):
        limits["global_state"] = "none"  # Only a critic needs it.
    return dataclasses.replace(config, **(limits | changes))


def check_spaces(policy: Policy, env: Any) -> None:
    """Raise `UserError` unless the policy can act in `env`."""
    if isinstance(policy, AgentPolicy):
        if not hasattr(env, "teams"):
            raise UserError(
                f"the policy plays several agents, and {env.name} is not a PettingZoo env"
            )
        if mismatch := describe_mismatch(policy.spaces, env.spaces):
            raise UserError(f"the policy cannot play in {env.name}, which {mismatch}")
        return
    if hasattr(env, "teams"):
        raise UserError(f"the policy is a single agent's, and {env.name} is a PettingZoo env")
    sides = policy_inputs.spaces_in(policy, env)
    for kind, ours, theirs in zip(("observation", "action"), *sides, strict=True):
        # Observations may range differently in a variant of the task; actions must be legal.
        same = ours == theirs if kind == "action" else _shapes(ours) == _shapes(theirs)
        if not same:
            raise UserError(
                f"the policy was trained with the {kind} space {ours}, and {env.name} has {theirs}"
            )


def _shapes(space: Any) -> Any:
    """Return what a network depends on in a space: all but the bounds of its Boxes."""
    parts = getattr(space, "spaces", None)
    if parts is not None:
        named = parts.items() if hasattr(parts, "items") else enumerate(parts)
        return {name: _shapes(part) for name, part in named}
    return (space.shape, space.dtype.kind) if hasattr(space, "low") else space
