"""Gives PettingZoo's two APIs one interface, and reads an env's spaces. It imports no torch."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, flatdim

from rl_engine.envs import space_layout
from rl_engine.envs.agents.teams import AgentSpaces, Pair, by_team, form_teams
from rl_engine.envs.config import AgentEnvConfig
from rl_engine.envs.space_layout import EnvError
from rl_engine.envs.wrappers import is_a
from rl_engine.errors import UserError
from rl_engine.user_code import describe


class AgentResults(NamedTuple):
    """The results of a reset or a step. Each is a mapping by the env's own agent ids."""

    observations: Any
    rewards: Any
    terminations: Any
    truncations: Any
    infos: Any


class ParallelAdapter:
    """Steps an env with PettingZoo's parallel API, in which all agents act at once."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> AgentResults:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        observations, infos = _mappings(result, ("observations", "infos"))
        return AgentResults(observations, {}, {}, {}, infos)

    def step(self, actions: dict[Any, Any]) -> AgentResults:
        return AgentResults(*_mappings(self.env.step(actions), AgentResults._fields))

    def acts(self, agent: Any) -> bool:
        return True

    def has_terminated(self, agent: Any) -> bool:
        return False


@dataclass
class _RewardSums:
    """The rewards that one player has been given."""

    since_turn: float = 0.0
    in_game: float = 0.0
    """The sum over the whole game, from the env's `rewards` alone."""
    is_cleared: bool = False
    """Whether the env was seen to replace the player's sum at its move, and not to add to it."""


class _Marked:
    """A number whose type carries over to every sum that is made from it."""

    def __add__(self, other: Any) -> Any:
        return _mark(self.real + other)  # type: ignore[attr-defined]

    __radd__ = __add__


class _MarkedInt(_Marked, int):
    pass


class _MarkedFloat(_Marked, float):
    pass


def _mark(value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return _MarkedInt(value)
    return _MarkedFloat(value) if isinstance(value, float | np.floating) else value


class TurnBasedAdapter:
    """Steps an env with PettingZoo's turn-based (AEC) API.

    A step is one move, and then the empty moves by which finished agents leave. Each move pays the
    env's `rewards`. Where `last()` shows an agent another sum, the difference is paid too.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> AgentResults:
        self.env.reset() if seed is None else self.env.reset(seed=seed)
        self._sums: dict[Any, _RewardSums] = defaultdict(_RewardSums)
        self._shows_rewards = False
        self._pending: dict[
            Any, float
        ] = {}  # What last() shows before any move is paid by the first.
        return self._advance_to_next_turn(self._pending)

    def step(self, actions: dict[Any, Any]) -> AgentResults:
        self._move(actions[self._turn])
        self._sums[self._turn].since_turn = 0.0
        rewards, self._pending = self._pending, {}
        for agent, given in getattr(self.env, "rewards", {}).items():
            reward = _reward_of(agent, given)
            rewards[agent] = rewards.get(agent, 0.0) + reward
            paid = self._sums[agent]
            paid.since_turn += reward
            paid.in_game += reward
        return self._advance_to_next_turn(rewards)

    def acts(self, agent: Any) -> bool:
        """Return whether it is this agent's turn."""
        return agent == self._turn

    def has_terminated(self, agent: Any) -> bool:
        """Return whether the agent has terminated, and only waits for its turn to leave."""
        return bool(self.env.terminations.get(agent))

    def _move(self, action: Any) -> None:
        """Step the env, and see whether it clears the mover's sum of rewards.

        The values alone cannot say: a sum that stays at 1 was either left alone, or cleared and
        paid 1 again.
        """
        agent, paid = self._turn, self._sums[self._turn]
        watched = False
        if paid.in_game and not paid.is_cleared:
            sums = getattr(self.env, "_cumulative_rewards", {})
            if watched := isinstance(marked := _mark(sums.get(agent)), _Marked):
                sums[agent] = marked
        self.env.step(action)
        if watched:
            sums = self.env._cumulative_rewards
            if isinstance(after := sums.get(agent), _Marked):
                sums[agent] = after.real  # type: ignore[attr-defined]
            else:
                paid.is_cleared = True

    def _advance_to_next_turn(self, rewards: dict[Any, Any]) -> AgentResults:
        """Let finished agents leave until a live one has the turn, and return the results."""
        env, report = self.env, AgentResults({}, rewards, {}, {}, {})
        while agents := env.agents:
            agent = self._turn = env.agent_selection
            if agent not in agents:
                raise EnvError(f"the turn to agent {agent!r}, which is not among its agents")
            flags = env.terminations[agent], env.truncations[agent]
            self._reconcile(rewards, agent, self._shown())
            if not any(flags):
                break
            if agent in report.observations:
                raise EnvError(f"the turn again to agent {agent!r}, which step(None) should remove")
            self._note(report, agent, *flags)
            env.step(None)
        sums = getattr(env, "_cumulative_rewards", {})
        for agent in agents:  # One that has ended stays until its turn, and may still be paid.
            self._note(report, agent, False, False)
            if not self.acts(agent):  # A step limit may end the game before its turn.
                self._reconcile(rewards, agent, sums.get(agent) or None)
        return report

    def _shown(self) -> Any:
        """Return the reward that `last()` gives, or None for an env that only keeps `rewards`."""
        try:
            return self.env.last(observe=False)[1]
        except (AttributeError, KeyError, TypeError):
            return None

    def _reconcile(self, rewards: dict[Any, float], agent: Any, shown: Any) -> None:
        """Make what `agent` has been paid since its last move equal what the env shows it."""
        rewards.setdefault(agent, 0.0)
        if shown is None:
            return
        paid, shown = self._sums[agent], _reward_of(agent, shown)
        # Some envs never add up their rewards for last(), and some never clear that sum.
        self._shows_rewards |= shown != 0
        sums = [paid.since_turn]
        if paid.in_game and (paid.since_turn or not paid.is_cleared):
            sums.append(paid.in_game)
        agrees = any(math.isclose(shown, x, rel_tol=1e-5, abs_tol=1e-6) for x in sums)
        if self._shows_rewards and not agrees:
            rewards[agent] += shown - paid.since_turn
            paid.since_turn = shown

    def _note(self, report: AgentResults, agent: Any, terminated: bool, truncated: bool) -> None:
        report.observations[agent] = self.env.observe(agent)
        report.terminations[agent], report.truncations[agent] = terminated, truncated
        report.infos[agent] = self.env.infos.get(agent)


def _reward_of(agent: Any, value: Any) -> float:
    return space_layout.number(value, f"agent {str(agent)!r} a reward")


def _mappings(result: Any, names: tuple[str, ...]) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        many = isinstance(result, tuple | list)
        got = f"{len(result)} values" if many else f"a {type(result).__name__}"
        raise EnvError(f"{got}, where PettingZoo's parallel API has ({', '.join(names)})")
    for name, value in zip(names, result, strict=True):
        if not isinstance(value, Mapping):
            raise EnvError(f"{name} as a {type(value).__name__}, and not a dict by agent")
    return result


def is_pettingzoo(env: Any) -> bool:
    """Return whether `env` has PettingZoo's form, in which each agent has spaces of its own."""
    return is_a(env, "AECEnv", "ParallelEnv") or hasattr(env, "possible_agents")


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "observe")


def own_state_space(env: Any, config: AgentEnvConfig) -> Box | None:
    """Return the space of the env's `state()`, if that is wanted and there is one."""
    if config.global_state != "env" or not _has_state(env):
        return None
    space = getattr(env, "state_space", None)
    if isinstance(space, Box):
        return space
    state = np.asarray(_first_state(env))  # Many envs have a state and declare no space for it.
    if state.dtype.kind not in "biuf" or not state.size:
        return None
    if state.dtype == np.uint8:
        return Box(0, 255, state.shape, np.uint8)
    return Box(-math.inf, math.inf, state.shape, np.float32)


def unused_state(env: Any, config: AgentEnvConfig) -> Any:
    """Return what `state()` gives, if anything, for an env whose state cannot be used."""
    return _first_state(env) if config.global_state == "env" and _has_state(env) else None


def _first_state(env: Any) -> Any:
    try:
        env.state()
    except Exception as error:
        if _means_no_state(error):
            return None
    env.reset()  # Before a reset, a state may be missing or of another shape.
    try:
        return env.state() if _has_state(env) else None
    except Exception as error:
        if _means_no_state(error):
            return None
        raise


def _means_no_state(error: Exception) -> bool:
    """Return whether `state()` raised this because it is not implemented.

    PettingZoo's default builds its message from `metadata`, which an env may lack.
    """
    unworded = isinstance(error, AttributeError) and error.name == "metadata"
    return unworded or isinstance(error, NotImplementedError)


def _has_state(env: Any) -> bool:
    """Return whether `state` is a method. Some envs keep a variable of that name."""
    inner = getattr(getattr(env, "unwrapped", env), "state", None)
    return callable(getattr(env, "state", None)) and callable(inner)


def spaces_of(name: str, env: Any, config: AgentEnvConfig) -> tuple[AgentSpaces, bool]:
    """Return the env's spaces, and whether the global state is its own `state()`."""
    ids = list(getattr(env, "possible_agents", None) or ())
    if not ids:
        raise UserError(f"env {name} must list all agents that can appear, in possible_agents")
    names = [str(agent) for agent in ids]
    if twice := [agent for agent in names if names.count(agent) > 1]:
        raise UserError(f"env {name} has the agent {twice[0]!r} twice in possible_agents")
    pairs = {str(agent): _pair(name, env, agent) for agent in ids}
    teams = form_teams(pairs, config.teams)
    observed, actions = (by_team({t: pairs[x[0]][i] for t, x in teams.items()}) for i in (0, 1))
    try:
        state = own = own_state_space(env, config)
    except Exception as error:
        raise UserError(f"env {name}: reading its state raised {describe(error)}") from error
    if own is None and config.global_state != "none":
        size = sum(len(agents) * flatdim(observed[team]) for team, agents in teams.items())
        state = Box(-math.inf, math.inf, (size,), np.float32)
    return AgentSpaces(teams, observed, actions, state, is_turn_based(env)), own is not None


def _pair(name: str, env: Any, agent: Any) -> Pair:
    found = []
    for kind in ("observation", "action"):
        try:
            found.append(getattr(env, f"{kind}_space")(agent))
        except Exception as error:
            raise UserError(
                f"env {name}: {kind}_space({agent!r}) raised {describe(error)}"
            ) from error
        space_layout.check_supported(found[-1], f"env {name}: agent {agent!r}'s {kind} space")
    return found[0], found[1]
