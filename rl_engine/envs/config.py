"""The settings of an env and its transforms. Env workers import this, so it loads no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.settings import MayChange, MayHoldSecret, Settings
from rl_engine.user_code import with_variables


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Settings):
    """How the env is run, and what is done to its observations and rewards."""

    num_envs: int = 8
    """Copies of the env that step together. A factory that returns a batch sets its own."""
    workers: MayChange[int] = 0
    """Processes that share the Gymnasium envs between them; 0 steps them in this one."""
    native_env: bool = True
    """Use the native implementation of the Gymnasium env, where there is one."""
    env_kwargs: MayHoldSecret[str] = "{}"
    """Keyword arguments of the env or its factory, as JSON; ${NAME} reads the environment."""
    action_masks: bool = True
    """Obey the env's action masks, if it gives any."""
    max_episode_steps: int | None = None
    """Truncate episodes after this many of the env's own steps, in place of an id's limit."""
    frame_skip: int = 1
    """Repeat each action for this many of the env's own steps, and add up their rewards."""

    frame_stack: int = 1
    """Show the policy this many of the latest observations."""
    normalize_observations: bool = False
    """Standardise Box observations, other than uint8, by their running mean and variance."""
    observation_clip: float = 10.0
    """Largest magnitude of a standardised observation."""
    normalize_rewards: bool = False
    """Divide rewards by the running standard deviation of the discounted return."""
    reward_scale: float = 1.0
    """Multiply rewards by this, after any normalising."""
    reward_clip: float | None = None
    """Largest magnitude of a reward, after any scaling."""

    def __post_init__(self) -> None:
        if isinstance(self.env_kwargs, Mapping):  # from Python, or a table in a config file
            try:
                object.__setattr__(self, "env_kwargs", json.dumps(dict(self.env_kwargs)))
            except (TypeError, ValueError) as error:
                raise UserError(f"env_kwargs must hold only JSON values: {error}") from None
        super().__post_init__()
        self._at_least(1, "num_envs", "max_episode_steps", "frame_skip", "frame_stack")
        self._at_least(0, "workers")
        self._above(0, "observation_clip", "reward_scale", "reward_clip")
        self._require(
            "workers", self.workers <= self.num_envs, f"at most num_envs ({self.num_envs})"
        )
        try:
            is_object = isinstance(json.loads(self.env_kwargs), dict)
        except (ValueError, RecursionError):
            is_object = False
        self._require("env_kwargs", is_object, 'a JSON object, such as {"g": 9.81}')
        secrets.remember(self.env_kwargs)


def keyword_arguments(config: EnvConfig) -> dict[str, Any]:
    """Parse `config.env_kwargs`, with each ${NAME} read from the environment."""
    return with_variables(json.loads(config.env_kwargs))


@dataclass(frozen=True, kw_only=True)
class AgentEnvConfig(EnvConfig):
    """How a PettingZoo env is run, and what is done to its observations and rewards."""

    workers: MayChange[int] = 0
    """Processes that share the envs between them; 0 steps them in this one."""
    native_env: bool = True
    """Use the vectorised implementation of the env, where there is one."""
    frame_skip: int = 1
    """Must be 1 with several agents."""
    teams: tuple[str, ...] = ()
    """The teams, such as red=red_0,red_1 blue=blue_*, or `each` for a team per agent. Other agents
    share a team if their spaces are equal and their names differ only in a final number."""
    global_state: Literal["env", "observations", "none"] = "env"
    """What a central critic sees: the env's state() if it has one, or all observations joined."""

    def __post_init__(self) -> None:
        if isinstance(self.teams, Mapping):  # from Python, or a table in a config file
            lists = {k: [x] if isinstance(x, str) else x for k, x in self.teams.items()}
            if all(isinstance(x, list | tuple) for x in lists.values()):
                texts = [f"{team}={','.join(map(str, x))}" for team, x in lists.items()]
                object.__setattr__(self, "teams", texts)
        elif isinstance(self.teams, str):
            object.__setattr__(self, "teams", [self.teams])
        super().__post_init__()
        self._require("frame_skip", self.frame_skip == 1, "1 with several agents")
        rules = [rule.partition("=") for rule in self.teams if self.teams != ("each",)]
        self._require("teams", all(map(all, rules)), "team=agent,agent for each team, or each")
        self._require("teams", len({x[0] for x in rules}) == len(rules), "named once each")
