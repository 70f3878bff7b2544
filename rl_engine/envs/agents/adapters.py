"""One PettingZoo env of either API, behind the parallel one. Needs no torch."""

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


class Report(NamedTuple):
    """Each is a mapping by the env's own agent ids."""

    observations: Any
    rewards: Any
    terminations: Any
    truncations: Any
    infos: Any


class Parallel:
    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> Report:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        observations, infos = _mappings(result, ("observations", "infos"))
        return Report(observations, {}, {}, {}, infos)

    def step(self, actions: dict[Any, Any]) -> Report:
        return Report(*_mappings(self.env.step(actions), Report._fields))

    def acts(self, agent: Any) -> bool:
        return True

    def lingers(self, agent: Any) -> bool:
        return False


@dataclass
class _Account:
    """What a player has been paid."""

    since_turn: float = 0.0
    in_game: float = 0.0
    """Through the env's `rewards` alone."""
    begins_anew: bool = False
    """Whether the env was seen to replace the player's sum at its move, and not to add to it."""


class _Carried:
    """Marks a number, and every sum that is made from it."""

    def __add__(self, other: Any) -> Any:
        return _carried(self.real + other)  # type: ignore[attr-defined]

    __radd__ = __add__


class _CarriedInt(_Carried, int):
    pass


class _CarriedFloat(_Carried, float):
    pass


def _carried(value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return _CarriedInt(value)
    return _CarriedFloat(value) if isinstance(value, float | np.floating) else value


class TurnBased:
    """A step is one move, and then the empty moves by which finished agents leave.

    Each move pays the env's `rewards`. Where `last()` shows an agent another sum, the difference is
    paid too.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> Report:
        self.env.reset() if seed is None else self.env.reset(seed=seed)
        self._accounts: dict[Any, _Account] = defaultdict(_Account)
        self._shows_rewards = False
        self._owed: dict[Any, float] = {}  # What last() shows before any move is paid by the first.
        return self._settled(self._owed)

    def step(self, actions: dict[Any, Any]) -> Report:
        self._move(actions[self._turn])
        self._accounts[self._turn].since_turn = 0.0
        rewards, self._owed = self._owed, {}
        for agent, given in getattr(self.env, "rewards", {}).items():
            reward = _reward_of(agent, given)
            rewards[agent] = rewards.get(agent, 0.0) + reward
            account = self._accounts[agent]
            account.since_turn += reward
            account.in_game += reward
        return self._settled(rewards)

    def acts(self, agent: Any) -> bool:
        return agent == self._turn

    def lingers(self, agent: Any) -> bool:
        """Whether it has terminated, and only waits for the turn at which it leaves."""
        return bool(self.env.terminations.get(agent))

    def _move(self, action: Any) -> None:
        """Step the env, and see whether it clears the mover's sum. The values alone cannot say: a
        sum that stays at 1 was either left alone, or cleared and paid 1 again."""
        agent, account = self._turn, self._accounts[self._turn]
        watched = False
        if account.in_game and not account.begins_anew:
            sums = getattr(self.env, "_cumulative_rewards", {})
            if watched := isinstance(marked := _carried(sums.get(agent)), _Carried):
                sums[agent] = marked
        self.env.step(action)
        if watched:
            sums = self.env._cumulative_rewards
            if isinstance(after := sums.get(agent), _Carried):
                sums[agent] = after.real  # type: ignore[attr-defined]
            else:
                account.begins_anew = True

    def _settled(self, rewards: dict[Any, Any]) -> Report:
        env, report = self.env, Report({}, rewards, {}, {}, {})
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
        """The reward that `last()` gives, or None for an env that only keeps `rewards`."""
        try:
            return self.env.last(observe=False)[1]
        except (AttributeError, KeyError, TypeError):
            return None

    def _reconcile(self, rewards: dict[Any, float], agent: Any, shown: Any) -> None:
        """Make what `agent` has been paid since its last move equal what the env shows it."""
        rewards.setdefault(agent, 0.0)
        if shown is None:
            return
        account, shown = self._accounts[agent], _reward_of(agent, shown)
        # Some envs never add up their rewards for last(), and some never clear that sum.
        self._shows_rewards |= shown != 0
        sums = [account.since_turn]
        if account.in_game and (account.since_turn or not account.begins_anew):
            sums.append(account.in_game)
        agrees = any(math.isclose(shown, paid, rel_tol=1e-5, abs_tol=1e-6) for paid in sums)
        if self._shows_rewards and not agrees:
            rewards[agent] += shown - account.since_turn
            account.since_turn = shown

    def _note(self, report: Report, agent: Any, terminated: bool, truncated: bool) -> None:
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
    """Whether it has PettingZoo's form, in which each agent has spaces of its own."""
    return is_a(env, "AECEnv", "ParallelEnv") or hasattr(env, "possible_agents")


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "observe")


def own_state_space(env: Any, config: AgentEnvConfig) -> Box | None:
    """The space of the env's `state()`, if that is wanted and there is one."""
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
    """For an env whose state is not its own: what `state()` gave, if it was asked and answered."""
    return _first_state(env) if config.global_state == "env" and _has_state(env) else None


def _first_state(env: Any) -> Any:
    try:
        env.state()
    except Exception as error:
        if _means_no_state(error):
            return None
    env.reset()  # Before one, a state may be missing or of another shape.
    try:
        return env.state() if _has_state(env) else None
    except Exception as error:
        if _means_no_state(error):
            return None
        raise


def _means_no_state(error: Exception) -> bool:
    """PettingZoo's default words its refusal from `metadata`, which an env may lack."""
    unworded = isinstance(error, AttributeError) and error.name == "metadata"
    return unworded or isinstance(error, NotImplementedError)


def _has_state(env: Any) -> bool:
    """Some envs keep a variable under that name, which their wrappers would try to call."""
    inner = getattr(getattr(env, "unwrapped", env), "state", None)
    return callable(getattr(env, "state", None)) and callable(inner)


def spaces_of(name: str, env: Any, config: AgentEnvConfig) -> tuple[AgentSpaces, bool]:
    """Its spaces, and whether the global state is the env's own."""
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
