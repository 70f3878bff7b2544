"""One episode in each row of an env with several agents."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.envs.agents.teams import describe_mismatch
from rl_engine.errors import UserError
from rl_engine.loops.agent_policy import AgentPolicy
from rl_engine.loops.config import Trial
from rl_engine.runs.seeds import derive_seed


class Played(NamedTuple):
    returns: list[float]
    lengths: list[int]
    cut_short: int
    shares: dict[str, list[float]]


def check_agents(policy: Any, env: Any) -> None:
    if not hasattr(env, "teams"):
        raise UserError(f"the policy plays several agents, and {env.name} is not a PettingZoo env")
    if not isinstance(policy, AgentPolicy):
        raise UserError(f"the policy is a single agent's, and {env.name} is a PettingZoo env")
    if differs := describe_mismatch(policy.spaces, env.spaces):
        raise UserError(f"the policy cannot play in {env.name}, which {differs}")


def play_agents(policy: Any, env: Any, trial: Trial, watch: Callable[[], None] | None) -> Played:
    check_agents(policy, env)
    actor, spaces = policy._fork(derive_seed(trial.seed, "evaluation")), env.spaces
    step = env.reset(trial.seed)
    policy._require_masks(step.action_masks, env.name)
    playing = torch.arange(env.num_envs) < trial.episodes
    returns = torch.zeros(step.starts.shape, dtype=torch.float64)
    took_part, lengths = torch.zeros_like(step.starts), torch.zeros_like(playing, dtype=torch.int64)
    for _ in range(trial.max_steps):
        if watch:
            watch()
        step = env.step(
            actor.decide(
                step.observations, trial.deterministic, step.action_masks, step.starts, step.acting
            )
        )
        counted = step.valid & playing[:, None]
        returns += (step.rewards if step.raw_rewards is None else step.raw_rewards).where(
            counted, 0
        )
        took_part |= counted
        lengths += playing
        playing &= ~step.ended
        if not playing.any():
            break
    returns = returns.where(took_part, math.nan)[: trial.episodes]
    shares: dict[str, Tensor] = {}
    if len(spaces.teams) > 1:
        shares = {f"team_return/{t}": returns[:, x].nanmean(1) for t, x in spaces.columns.items()}
    shares |= {f"agent_return/{agent}": returns[:, i] for i, agent in enumerate(spaces.agents)}
    return Played(
        returns.nanmean(1).tolist(),
        lengths[: trial.episodes].tolist(),
        int(playing.sum()),
        {name: x.tolist() for name, x in shares.items()},
    )
