"""Applies transforms to a multi-agent env, by treating each agent of each env as a row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine.envs.agents.teams import AgentSpaces, by_team
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms.transform import Transform, where_rows
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply


class _FedEnv:
    """An env for transforms to wrap, which returns whatever was last put in `latest`."""

    latest: Step

    def __init__(self, env: Env, rows: int, space: Space[Any]) -> None:
        self.name, self.device, self.num_envs = env.name, env.device, rows
        self.observation_space = self.action_space = space

    def reset(self, _: Any = None) -> Step:
        return self.latest

    step = load_state_dict = reset

    def state_dict(self) -> dict[str, Any]:
        return {}


class TeamTransforms(Transform):
    """Applies `wrap`'s transforms to each team, with statistics of its own.

    The global state is only normalised. Under these transforms, the observation of an agent that is
    not in the game is no longer 0.
    """

    def __init__(self, env: Any, config: EnvConfig, wrap: Callable[[Any, EnvConfig], Any]) -> None:
        super().__init__(env)
        spaces: AgentSpaces = env.spaces
        if spaces.turn_based and config.frame_stack > 1:
            raise UserError(f"--frame-stack must be 1 in {env.name}, which is turn-based")
        self._inputs = {
            team: _FedEnv(env, env.num_envs * len(agents), spaces.observation_space[team])
            for team, agents in spaces.teams.items()
        }
        self.chains = {team: wrap(fed, config) for team, fed in self._inputs.items()}
        self._state: Any = None
        if config.normalize_observations and spaces.state_space is not None:
            self._state_input = _FedEnv(env, env.num_envs, spaces.state_space)
            only = EnvConfig(normalize_observations=True, observation_clip=config.observation_clip)
            self._state = wrap(self._state_input, only)
            self.state_space = self._state.observation_space
        seen = by_team({team: chain.observation_space for team, chain in self.chains.items()})
        self.observation_space = seen
        self.spaces = dataclasses.replace(
            spaces, observation_space=seen, state_space=self.state_space
        )
        self._observes = config.normalize_observations or config.frame_stack > 1

    def step(self, actions: Nested) -> Step:
        return self._transform(self.env.step(actions), lambda chain, _: chain.step(None))

    def begin(self, step: Step) -> Step:
        return self._transform(step, lambda chain, _: chain.reset())

    def save(self) -> dict[str, Any]:
        chains = list(self.chains.values())
        if self._state:
            chains.append(self._state)
        return {str(i): chain.state_dict() for i, chain in enumerate(chains)}

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        saved, step = state[type(self).__name__], self.env.load_state_dict(state["env"])
        return self._transform(step, lambda chain, i: chain.load_state_dict(saved[str(i)]))

    def _transform(self, step: Step, run: Callable[[Any, int], Step]) -> Step:
        """Pass each team's part of `step` through its transforms, with `run(chain, index)`."""
        parts = {}
        for i, (team, chain) in enumerate(self.chains.items()):
            self._inputs[team].latest = self._rows_of(step, team)
            parts[team] = run(chain, i)
        lead, changes = (self.num_envs, -1), dict[str, Any]()
        for name in ("observations", "next_observations") if self._observes else ():
            changes[name] = {
                team: apply(lambda x: x.unflatten(0, lead), getattr(part, name))
                for team, part in parts.items()
            }
        if any(part.raw_rewards is not None for part in parts.values()):
            changes["rewards"] = torch.cat([x.rewards.view(lead) for x in parts.values()], 1)
            changes["raw_rewards"] = step.rewards if step.raw_rewards is None else step.raw_rewards
        if self._state:
            # It is counted wherever an agent's observation is.
            assert step.valid is not None
            valid, states = step.valid.any(1), (step.global_states, step.next_global_states)
            self._state_input.latest = Step(
                states[0], step.starts.any(1), valid, valid, valid, states[1], valid=valid
            )
            seen = run(self._state, len(parts))
            changes["global_states"] = seen.observations
            changes["next_global_states"] = seen.next_observations
        return step._replace(**changes)

    def _rows_of(self, step: Step, team: str) -> Step:
        """Return a team's part of `step`, with a row for each agent of each env."""
        columns = self.spaces.columns[team]
        flags: list[Any] = [step.starts, step.rewards, step.terminated, step.truncated, step.valid]
        starts, rewards, terminated, truncated, valid = (x[:, columns].reshape(-1) for x in flags)
        current, following = (
            apply(_rows, x[team]) for x in (step.observations, step.next_observations)
        )
        if self._observes and (left := (terminated | truncated) & ~starts).any():
            current = where_rows(
                left, following, current
            )  # Their 0 must not count in the statistics.
        return Step(current, starts, rewards, terminated, truncated, following, valid=valid)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1)
