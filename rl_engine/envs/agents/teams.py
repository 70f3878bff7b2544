"""The agents of a multi-agent env, and how they form teams. It imports no torch."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box, Dict

from rl_engine.envs import space_layout
from rl_engine.errors import UserError

Pair = tuple[Space[Any], Space[Any]]
"""An agent's observation space and action space."""


@dataclass(frozen=True)
class AgentSpaces:
    """The teams of a multi-agent env, with the observation and action space of each."""

    teams: dict[str, tuple[str, ...]]
    observation_space: Dict
    """One agent's space under each team's name, as is `action_space`."""
    action_space: Dict
    state_space: Box | None = None
    turn_based: bool = False

    @cached_property
    def agents(self) -> tuple[str, ...]:
        """The agents in the order of the agent axis: team after team."""
        return tuple(itertools.chain.from_iterable(self.teams.values()))

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Each team's slice of the agent axis."""
        edges = itertools.accumulate(map(len, self.teams.values()), initial=0)
        return {t: slice(*x) for t, x in zip(self.teams, itertools.pairwise(edges), strict=True)}

    @cached_property
    def places(self) -> dict[str, tuple[str, int]]:
        """Each agent's team, and its index there."""
        return {x: (team, i) for team, agents in self.teams.items() for i, x in enumerate(agents)}

    def to_json(self) -> dict[str, Any]:
        """Describe these spaces in JSON values."""
        from rl_engine.envs.spaces import to_json  # which imports torch

        return {
            "teams": [[team, list(agents)] for team, agents in self.teams.items()],
            "observation_space": to_json(self.observation_space),
            "action_space": to_json(self.action_space),
            "state_space": None if self.state_space is None else to_json(self.state_space),
            "turn_based": self.turn_based,
        }

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "AgentSpaces":
        """Make the spaces that `to_json` described."""
        from rl_engine.envs.spaces import from_json  # which imports torch

        try:
            teams = {team: tuple(agents) for team, agents in saved["teams"]}
            sides = saved["observation_space"], saved["action_space"], saved["state_space"]
            spaces: list[Any] = [side and from_json(side) for side in sides]
            return AgentSpaces(teams, spaces[0], spaces[1], spaces[2], saved["turn_based"])
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{saved!r:.200} does not describe agents: {error!r}") from None


def by_team(spaces: Mapping[str, Space[Any]]) -> Dict:
    """Join the teams' spaces into a Dict, in their order."""
    return Dict(list(spaces.items()))  # from a mapping, Gymnasium may sort the keys


def form_teams(pairs: Mapping[str, Pair], rules: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Form the teams that `rules` name, and group the other agents by name stem and spaces."""
    if list(rules) == ["each"]:
        return {agent: (agent,) for agent in pairs}
    teams: dict[str, list[str]] = {}
    for team, _, patterns in (rule.partition("=") for rule in rules):
        members = _matching(team, patterns.split(","), pairs)
        for other, taken in teams.items():
            if twice := [agent for agent in members if agent in taken]:
                raise UserError(f"--teams: agent {twice[0]!r} is in both {other!r} and {team!r}")
        for agent in members:
            if differs := _difference(pairs[agent], pairs[members[0]]):
                raise UserError(
                    f"--teams: agent {agent!r} cannot be in team {team!r}, since it has "
                    f"{differs[0]} and {members[0]!r} has {differs[1]}"
                )
        teams[team] = members
    placed = set(itertools.chain.from_iterable(teams.values()))
    for stem, groups in _alike([x for x in pairs if x not in placed], pairs).items():
        for members in groups:
            team = stem if len(groups) == 1 and stem not in teams else members[0]
            if team in teams:
                raise UserError(f"--teams: agent {members[0]!r} needs a team; {team!r} is taken")
            teams[team] = members
    order = list(pairs)
    return {t: tuple(x) for t, x in sorted(teams.items(), key=lambda x: order.index(x[1][0]))}


def _matching(team: str, patterns: list[str], agents: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for pattern in map(str.strip, patterns):
        if not (hits := {x for x in agents if x == pattern or fnmatchcase(x, pattern)}):
            raise UserError(
                f"--teams: {team!r} lists agent {pattern!r}, and the env has only "
                f"{list_agents(agents)}"
            )
        found |= hits
    return [agent for agent in agents if agent in found]


def _alike(agents: list[str], pairs: Mapping[str, Pair]) -> dict[str, list[list[str]]]:
    stems: dict[str, list[list[str]]] = {}
    for agent in agents:
        groups = stems.setdefault(re.sub(r"[_\- ]?\d+$", "", agent) or "agent", [])
        if same := [x for x in groups if not _difference(pairs[x[0]], pairs[agent])]:
            same[0].append(agent)
        else:
            groups.append([agent])
    return stems


def describe_mismatch(ours: AgentSpaces, theirs: AgentSpaces) -> str | None:
    """Say why a policy for `ours` cannot play in `theirs`, in words that follow the env's name."""
    for agent in ours.agents:
        if agent not in theirs.places:
            return f"has no agent {agent!r}, only {list_agents(theirs.agents)}"
    for agent in theirs.agents:
        if agent not in ours.places:
            return f"has an agent {agent!r}, and the run only {list_agents(ours.agents)}"
    for agent in ours.agents:
        if differs := _difference(_pair(theirs, agent), _pair(ours, agent)):
            return f"gives agent {agent!r} {differs[0]}, where the run had {differs[1]}"
    for agent, other in zip(ours.agents, theirs.agents, strict=True):
        if agent != other or ours.places[agent] != theirs.places[agent]:
            return f"puts agent {agent!r} elsewhere: its teams are {theirs.teams}, not {ours.teams}"
    if ours.turn_based != theirs.turn_based:
        kinds = ("parallel", "turn-based")
        return f"is {kinds[theirs.turn_based]}, and the run's env was {kinds[ours.turn_based]}"
    return None


def _pair(spaces: AgentSpaces, agent: str) -> Pair:
    team = spaces.places[agent][0]
    return spaces.observation_space[team], spaces.action_space[team]


def _difference(a: Pair, b: Pair) -> tuple[str, str] | None:
    """Describe how two agents' spaces differ, if they do.

    Observations may have other bounds, since no network depends on those. Actions may not.
    """
    if _shapes(a[0]) != _shapes(b[0]):
        return f"the observation space {a[0]}", str(b[0])
    return (f"the action space {a[1]}", str(b[1])) if a[1] != b[1] else None


def _shapes(space: Space[Any]) -> Any:
    return space_layout.per_leaf(
        lambda x: (x.shape, space_layout.dtype_name(x)) if isinstance(x, Box) else x, space
    )


def list_agents(agents: Iterable[str]) -> str:
    """List agents for a message, leaving out the middle of a long list."""
    names = list(agents)
    return ", ".join(names if len(names) <= 12 else [*names[:10], "...", names[-1]])
