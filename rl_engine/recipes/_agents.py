"""What a run with several agents needs beyond any other run in an env. torch loads on use."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rl_engine import envs
from rl_engine.errors import UserError
from rl_engine.recipes import FAMILIES, MULTI_AGENT
from rl_engine.recipes._setup import Setup

if TYPE_CHECKING:
    from rl_engine.loops import AgentPolicy


def env_config(setup: Setup) -> envs.EnvConfig:
    """The run's, less a global state that its algorithm would never read."""
    config = setup.env
    if isinstance(config, envs.AgentEnvConfig) and not getattr(
        setup.algorithm_class, "uses_global_state", True
    ):
        return dataclasses.replace(config, global_state="none")
    return config


def check_kind(setup: Setup, env: Any) -> None:
    from rl_engine.envs.agents.teams import list_agents

    if hasattr(env, "teams") and setup.family not in MULTI_AGENT:
        names = [x for family, own in FAMILIES.items() if family in MULTI_AGENT for x in own]
        raise UserError(
            f"{setup.name} trains a single agent, and {env.name} is a PettingZoo env with the "
            f"agents {list_agents(env.agents)}. Train those with one of {', '.join(names)}"
        )
    if setup.family in MULTI_AGENT and not hasattr(env, "teams"):
        raise UserError(
            f"{setup.name} trains several agents, and {env.name} has a single one. Give a "
            "PettingZoo env, such as mpe2.simple_spread_v4, or train this one with ppo"
        )


def check_resumable(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Takes the run's `config.json` as it was, and as it would now be."""
    from rl_engine.envs.agents.teams import describe_mismatch

    was, now = (envs.AgentSpaces.from_json(x.get("agents", {})) for x in (old, new))
    differs = describe_mismatch(was, now)
    if not differs and getattr(was.state_space, "shape", 0) != getattr(now.state_space, "shape", 0):
        differs = f"has the global state {now.state_space}, where the run had {was.state_space}"
    if differs:
        raise UserError(f"cannot resume in {new['env_name']}, which {differs}")


def roster(spaces: "envs.AgentSpaces") -> str:
    from rl_engine.envs.agents.teams import list_agents

    teams = "; ".join(f"{team} ({list_agents(agents)})" for team, agents in spaces.teams.items())
    return f"{'turn-based' if spaces.turn_based else 'parallel'}, with the teams: {teams}"


def blank_policy(setup: Setup, saved: Mapping[str, Any], module: Any) -> "AgentPolicy":
    """A policy that the run's weights can be put into."""
    from rl_engine.loops import AgentPolicy

    spaces = envs.AgentSpaces.from_json(saved.get("agents", {}))
    observed: Any = envs.ObservationPipeline(spaces.observation_space, setup.env).observation_space
    seen = dataclasses.replace(spaces, observation_space=observed)
    own = {} if module is None else {"module": module}
    actor = setup.algorithm_class.blank_actor(seen, setup.algorithm, **own)
    return AgentPolicy(actor, spaces, setup.env, masked=tuple(saved["masked"]))
