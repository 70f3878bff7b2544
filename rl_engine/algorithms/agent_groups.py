"""Groups of agents that share a network, and the conversion of their tensors to plain rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl_engine import nn
from rl_engine.envs import AgentSpaces, space_layout
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves
from rl_engine.nn.encoder import is_vector


class AgentGroup(NamedTuple):
    """Agents that share a network: a whole team, or a single agent if parameters are not shared."""

    name: str
    team: str
    size: int
    members: slice
    """Their places within the team."""
    columns: slice
    """Their places on the agent axis."""

    def rows(self, x: Nested, axis: int = 0) -> Nested:
        """Return the group's part of `x` as `[B * size, ...]`, or None if its team has no entry.

        `x` is `[B, A, ...]` or `{team: [B, A_team, ...]}`, with B at `axis`.
        """
        part, chosen = (x.get(self.team), self.members) if hasattr(x, "get") else (x, self.columns)
        if part is None:
            return None

        def select(leaf: Tensor) -> Tensor:
            if leaf.shape[axis + 1] != self.size:
                leaf = leaf.narrow(axis + 1, chosen.start, self.size)
            return leaf.flatten(axis, axis + 1)

        return apply(select, part)

    def by_agent(self, rows: Nested) -> Nested:
        """Reshape `[B * size, ...]` to `[B, size, ...]`."""
        return apply(lambda x: x.view(-1, self.size, *x.shape[1:]), rows)


def agent_groups(agents: AgentSpaces, *, shared: bool) -> list[AgentGroup]:
    """Return a group for each team if parameters are `shared`, and otherwise for each agent."""
    groups = []
    for team, names in agents.teams.items():
        size, first = len(names) if shared else 1, agents.columns[team].start
        for i in range(0, len(names), size):
            members, columns = slice(i, i + size), slice(first + i, first + i + size)
            groups.append(AgentGroup(team if shared else names[i], team, size, members, columns))
    return groups


def by_team(groups: Sequence[AgentGroup], parts: Sequence[Nested]) -> dict[str, Nested]:
    """Join the groups' `[B, size, ...]` values into `{team: [B, A_team, ...]}`."""
    teams: dict[str, list[Nested]] = {}
    for group, part in zip(groups, parts, strict=True):
        teams.setdefault(group.team, []).append(part)
    return {
        team: own[0] if len(own) == 1 else apply(lambda *x: torch.cat(x, 1), *own)
        for team, own in teams.items()
    }


def team_spaces(agents: Any) -> tuple[Space[Any], Space[Any]]:
    """Return the observation and action spaces of a multi-agent env's `spaces`, by team."""
    if not isinstance(agents, AgentSpaces):
        raise UserError(f"spaces must be the `spaces` of a multi-agent env; got {agents!r:.200}")
    return agents.observation_space, agents.action_space


class GroupInputs:
    """Makes the input of a group's network from an agent's observation.

    It adds the global state if there is a `state` space, and a one-hot agent id if `ids` is set.
    Vectors are concatenated, so that a plain MLP can take them.
    """

    def __init__(
        self, observed: Space[Any], size: int, *, ids: bool, state: Space[Any] | None = None
    ) -> None:
        extras = {} if state is None else {"global_state": state}
        if ids and size > 1:
            extras["agent_id"] = spaces.Box(0, 1, (size,), np.float32)
        self._size, self._extras = size, tuple(extras)
        self._ids = torch.empty(0)
        self._joined = all(map(is_vector, [observed, *extras.values()]))
        # A Dict keeps its keys, which settings may name, unless they clash with the extras'.
        named = space_layout.parts(observed)
        self._own_keys = named is not None and not extras.keys() & named.keys()
        self.space: Space[Any] = observed
        if extras and self._joined:
            width = sum(math.prod(x.shape or ()) for x in (observed, *extras.values()))
            self.space = spaces.Box(-math.inf, math.inf, (width,), np.float32)
        elif extras:
            own: Any = named if self._own_keys else {"observations": observed}
            self.space = spaces.Dict([*own.items(), *extras.items()])

    def __call__(
        self,
        observations: Nested,
        shape: torch.Size,
        device: torch.device,
        states: Tensor | None = None,
    ) -> Nested:
        """Extend `observations` on `device`, whose leading axes have the `shape` `[..., B * size]`.

        The global `states` are `[..., B, ...]`.
        """
        if not self._extras:
            return observations
        extras = {}
        if "global_state" in self._extras:
            assert states is not None
            extras["global_state"] = states.repeat_interleave(self._size, len(shape) - 1)
        if "agent_id" in self._extras:
            if self._ids.shape[0] != shape[-1] or self._ids.device != device:
                eye = torch.eye(self._size, dtype=torch.float32, device=device)
                self._ids = eye.repeat(shape[-1] // self._size, 1)
            extras["agent_id"] = self._ids if len(shape) == 1 else self._ids.expand(*shape, -1)
        if self._joined:
            return torch.cat([observations, *extras.values()], -1)
        return {**(observations if self._own_keys else {"observations": observations}), **extras}


class GroupActors(torch.nn.Module):
    """An `nn.Actor` for each group of agents. An agent's memory advances only when it acts.

    Without `inputs`, each actor sees its agents' observations as they are.
    """

    def __init__(
        self,
        groups: Sequence[AgentGroup],
        actors: Sequence[nn.Actor],
        inputs: Sequence[GroupInputs] = (),
    ) -> None:
        super().__init__()
        self._groups, self._inputs = groups, inputs
        self._index = {group.name: i for i, group in enumerate(groups)}
        self.actors = torch.nn.ModuleList(actors)

    def __getitem__(self, group: str) -> Any:
        """Return the actor of the group with this name."""
        return self.actors[self._index[group]]

    def initial_state(self, rows: int) -> Tensor | None:
        """Return zeros `[rows, A, S]`, or None if there is no memory."""
        first: Any = self.actors[0]
        state = first.initial_state(rows)
        return None if state is None else state[:, None].repeat(1, self._groups[-1].columns.stop, 1)

    def decide(
        self,
        observations: Mapping[str, Nested],
        masks: Mapping[str, Nested] | None = None,
        state: Tensor | None = None,
        *,
        acting: Tensor | None = None,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[dict[str, Nested], Tensor | None]:
        """Return every agent's actions, as `{team: [B, A_team, ...]}`, and the next state."""
        actions, states = [], []
        actor: Any
        for i, (group, actor) in enumerate(zip(self._groups, self.actors, strict=True)):
            seen = group.rows(observations)
            if self._inputs:
                first = leaves(seen)[0]
                seen = self._inputs[i](seen, first.shape[:1], first.device)
            chosen, after = actor.decide(
                seen,
                None if masks is None else group.rows(masks),
                None if state is None else group.rows(state),
                deterministic=deterministic,
                generator=generator,
            )
            actions.append(group.by_agent(chosen))
            if after is not None:
                states.append(group.by_agent(after))
        following = torch.cat(states, 1) if states else None
        if following is not None and acting is not None:
            following = following.where(acting[..., None], 0.0 if state is None else state)
        return by_team(self._groups, actions), following
