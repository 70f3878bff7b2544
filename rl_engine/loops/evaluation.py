"""Scoring a policy on episodes with fixed seeds."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import torch

from rl_engine import envs
from rl_engine.envs.episode_stats import advance
from rl_engine.envs.seeding import seed_globals
from rl_engine.errors import UserError
from rl_engine.loops import _fit
from rl_engine.loops._agent_play import play_agents
from rl_engine.loops.agent_policy import AgentPolicy
from rl_engine.loops.config import FIRST_SEED, Trial
from rl_engine.loops.policy import Policy
from rl_engine.nested import apply
from rl_engine.runs.seeds import derive_seed, own_generators


class Evaluation(NamedTuple):
    """The undiscounted raw returns and the lengths of episodes, in the order of their seeds."""

    returns: list[float]
    lengths: list[int]
    cut_short: int = 0
    """How many of them had not ended at `max_steps`."""
    shares: dict[str, list[float]] | None = None
    """With several agents, whose mean `returns` holds: those of each "agent_return/<agent>", and
    with several teams of each "team_return/<team>". NaN in an episode that it was never in."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """Of the returns themselves, not of their mean."""
        return statistics.pstdev(self.returns)

    @property
    def metrics(self) -> dict[str, float]:
        shares = {k: [x for x in xs if not math.isnan(x)] for k, xs in (self.shares or {}).items()}
        return {
            "episode_return": self.mean,
            "episode_return_std": self.std,
            "episode_return_min": min(self.returns),
            "episode_return_max": max(self.returns),
            "episode_length": statistics.fmean(self.lengths),
            "episodes": len(self.returns),
            "cut_short": self.cut_short,
            **{name: statistics.fmean(returns) for name, returns in shares.items() if returns},
        }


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

    `env` is an id or a factory, made with the policy's env settings and never as a native twin; or
    an env from `envs.make`, which stays open. The policy, its normaliser included, is unchanged,
    and so are the global random generators.
    """
    trial = Trial(episodes=episodes, seed=seed, deterministic=deterministic, max_steps=max_steps)
    returns: list[float] = []
    lengths: list[int] = []
    shares: dict[str, list[float]] = {}
    cut_short = 0
    with _opened(env, policy, episodes, seed) as batch:
        # Only each row's first episode counts: taking the first to end would favour short ones.
        for done in range(0, episodes, batch.num_envs):
            wave = dataclasses.replace(trial, episodes=episodes - done, seed=seed + done)
            result = play(policy, batch, wave)
            returns += result.returns
            lengths += result.lengths
            cut_short += result.cut_short
            for name, own in (result.shares or {}).items():
                shares.setdefault(name, []).extend(own)
    return Evaluation(returns, lengths, cut_short, shares or None)


def play(
    policy: Policy, env: envs.Env, trial: Trial, watch: Callable[[], None] | None = None
) -> Evaluation:
    """One episode in each of the first `trial.episodes` rows. `watch` runs before every step."""
    if hasattr(env, "teams") or isinstance(policy, AgentPolicy):
        return Evaluation(*play_agents(policy, env, trial, watch))
    _check_spaces(policy, env)
    actor = policy._fork(derive_seed(trial.seed, "evaluation"))
    step = env.reset(trial.seed)
    policy._require_masks(step.action_masks, env.name)
    playing = torch.arange(env.num_envs, device=env.device) < trial.episodes
    returns = torch.zeros(env.num_envs, dtype=torch.float64, device=env.device)
    lengths = torch.zeros(env.num_envs, dtype=torch.int64, device=env.device)
    for _ in range(trial.max_steps):
        if watch:
            watch()
        actions = actor.decide(
            step.observations, trial.deterministic, step.action_masks, step.starts
        )
        step = env.step(apply(lambda x: x.to(env.device), actions))
        so_far, ended = advance(returns, step)
        returns = so_far.where(playing, returns)
        lengths += playing if step.valid is None else playing & step.valid
        playing &= ~ended
        if not playing.any():
            break
    else:
        returns = _abandoned(env, step, playing, returns)
    count = trial.episodes
    return Evaluation(returns[:count].tolist(), lengths[:count].tolist(), int(playing.sum()))


def _abandoned(
    env: Any, step: envs.Step, rows: torch.Tensor, returns: torch.Tensor
) -> torch.Tensor:
    """The `returns`, once `rows` are cut short. Some envs know a game's only as they restart it."""
    if step.episode_returns is None or not hasattr(env, "restart"):
        return returns
    scores = env.restart(rows).episode_returns
    return returns if scores is None else scores.where(rows & ~scores.isnan(), returns)


@contextmanager
def _opened(env: Any, policy: Policy, episodes: int, seed: int) -> Iterator[envs.Env]:
    """The batch to play in. Meanwhile the global generators follow `seed`, not the caller."""
    with own_generators():
        seed_globals(seed)
        if not hasattr(env, "load_state_dict") or isinstance(env, type):
            config = at_most(policy.env_config, episodes, native_env=False)
            with closing(envs.make(env, config)) as made:
                yield made
        elif envs.pipeline_state(env):
            raise UserError(
                f"{env.name} normalises its observations, which the policy does for itself. "
                "Evaluate in an env from envs.make, without envs.wrap"
            )
        else:
            yield env


def at_most(config: envs.EnvConfig, rows: int, **changes: Any) -> envs.EnvConfig:
    """`config` for playing in no more than `rows` envs."""
    rows = min(config.num_envs, rows)
    if isinstance(config, envs.AgentEnvConfig):  # Playing needs no global state.
        changes = {"global_state": "none", **changes}
    changes = {"num_envs": rows, "workers": min(config.workers, rows), **changes}
    return dataclasses.replace(config, **changes)


def _check_spaces(policy: Policy, env: envs.Env) -> None:
    if isinstance(policy, AgentPolicy):
        raise UserError("the policy plays several agents, and a single agent's is needed here")
    if hasattr(env, "teams"):
        raise UserError(f"the policy is a single agent's, and {env.name} is a PettingZoo env")
    sides = _fit.spaces_in(policy, env)
    for kind, ours, theirs in zip(("observation", "action"), *sides, strict=True):
        # Observations may range differently in a variant of the task; actions must be legal.
        same = ours == theirs if kind == "action" else _layout(ours) == _layout(theirs)
        if not same:
            raise UserError(
                f"the policy was trained with the {kind} space {ours}, and {env.name} has {theirs}"
            )


def _layout(space: Any) -> Any:
    parts = getattr(space, "spaces", None)
    if parts is not None:
        named = parts.items() if hasattr(parts, "items") else enumerate(parts)
        return {name: _layout(part) for name, part in named}
    return (space.shape, space.dtype.kind) if hasattr(space, "low") else space
