"""The agents that share a network, and how their part of the agent axis becomes plain rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl_engine import nn
from rl_engine.envs import AgentSpaces, space_layout
from rl_engine.nested import Nested, apply
from rl_engine.nn.encoder import is_vector


class AgentGroup(NamedTuple):
    """A whole team, or with separate parameters one of its agents."""

    name: str
    team: str
    size: int
    members: slice
    """Within the team."""
    columns: slice
    """On the agent axis."""

    def rows(self, x: Nested, axis: int = 0) -> Nested:
        """Its part of `[B, A, ...]`, or of `{team: [B, A_team, ...]}`, as `[B * size, ...]`.
        B is at `axis`. None if there is nothing for its team."""
        part, chosen = (x.get(self.team), self.members) if hasattr(x, "get") else (x, self.columns)
        if part is None:
            return None

        def own(leaf: Tensor) -> Tensor:
            if leaf.shape[axis + 1] != self.size:
                leaf = leaf.narrow(axis + 1, chosen.start, self.size)
            return leaf.flatten(axis, axis + 1)

        return apply(own, part)

    def agents(self, rows: Nested) -> Nested:
        """`[B * size, ...]` as `[B, size, ...]`."""
        return apply(lambda x: x.view(-1, self.size, *x.shape[1:]), rows)


def agent_groups(agents: AgentSpaces, *, shared: bool) -> list[AgentGroup]:
    crews = []
    for team, names in agents.teams.items():
        size, first = len(names) if shared else 1, agents.columns[team].start
        for i in range(0, len(names), size):
            places = slice(i, i + size), slice(first + i, first + i + size)
            crews.append(AgentGroup(team if shared else names[i], team, size, *places))
    return crews


def by_team(crews: Sequence[AgentGroup], parts: Sequence[Nested]) -> dict[str, Nested]:
    """The crews' `[B, size, ...]` values as `{team: [B, A_team, ...]}`."""
    teams: dict[str, list[Nested]] = {}
    for crew, part in zip(crews, parts, strict=True):
        teams.setdefault(crew.team, []).append(part)
    return {
        team: own[0] if len(own) == 1 else apply(lambda *x: torch.cat(x, 1), *own)
        for team, own in teams.items()
    }


class GroupInputs:
    """What a crew's network sees: an agent's observation, then the global state and which of the
    crew it is, where those are wanted. Vectors are joined, so that a plain MLP takes them."""

    def __init__(
        self, observed: Space[Any], size: int, *, ids: bool, state: Space[Any] | None = None
    ) -> None:
        extras = {} if state is None else {"global_state": state}
        if ids and size > 1:
            extras["agent_id"] = spaces.Box(0, 1, (size,), np.float32)
        self._size, self._extras = size, tuple(extras)
        self._ids = torch.empty(0)
        self._joined = all(map(is_vector, [observed, *extras.values()]))
        # The parts keep the names by which the settings know them, and the whole has its own.
        named = space_layout.parts(observed)
        self._own_keys = named is not None and not extras.keys() & named.keys()
        self.space: Space[Any] = observed
        if extras and self._joined:
            width = sum(math.prod(x.shape or ()) for x in (observed, *extras.values()))
            self.space = spaces.Box(-math.inf, math.inf, (width,), np.float32)
        elif extras:
            own: Any = named if self._own_keys else {"observations": observed}
            self.space = spaces.Dict([*own.items(), *extras.items()])

    def __call__(self, observations: Nested, like: Tensor, states: Tensor | None = None) -> Nested:
        """For observations `[..., B * size, ...]`, whose leading axes have the shape of `like`,
        and `states` `[..., B, ...]`."""
        if not self._extras:
            return observations
        extras = {}
        if "global_state" in self._extras:
            assert states is not None
            extras["global_state"] = states.repeat_interleave(self._size, like.ndim - 1)
        if "agent_id" in self._extras:
            if self._ids.shape[0] != like.shape[-1] or self._ids.device != like.device:
                eye = torch.eye(self._size, dtype=torch.float32, device=like.device)
                self._ids = eye.repeat(like.shape[-1] // self._size, 1)
            extras["agent_id"] = self._ids if like.ndim == 1 else self._ids.expand(*like.shape, -1)
        if self._joined:
            return torch.cat([observations, *extras.values()], -1)
        return {**(observations if self._own_keys else {"observations": observations}), **extras}


class GroupActors(torch.nn.Module):
    """An `nn.Actor` for each crew. An agent's memory moves on only when it acts."""

    def __init__(
        self, crews: Sequence[AgentGroup], inputs: Sequence[GroupInputs], actors: Sequence[nn.Actor]
    ) -> None:
        super().__init__()
        self._crews, self._inputs = crews, inputs
        self.actors = torch.nn.ModuleList(actors)

    def initial_state(self, rows: int) -> Tensor | None:
        """Zeros `[rows, A, S]`, or None if there is no memory."""
        first: Any = self.actors[0]
        state = first.initial_state(rows)
        return None if state is None else state[:, None].repeat(1, self._crews[-1].columns.stop, 1)

    def decide(
        self,
        observations: Mapping[str, Nested],
        masks: Mapping[str, Nested] | None,
        state: Tensor | None,
        *,
        acting: Tensor,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[dict[str, Nested], Tensor | None]:
        """Actions `{team: [B, A_team, ...]}`, and the next state."""
        actions, states = [], []
        actor: Any
        for crew, inputs, actor in zip(self._crews, self._inputs, self.actors, strict=True):
            chosen, after = actor.decide(
                inputs(crew.rows(observations), crew.rows(acting)),
                None if masks is None else crew.rows(masks),
                None if state is None else crew.rows(state),
                deterministic=deterministic,
                generator=generator,
            )
            actions.append(crew.agents(chosen))
            states.append(None if after is None else crew.agents(after))
        if state is not None:
            state = torch.cat(states, 1).where(acting[..., None], state)  # type: ignore[arg-type]
        return by_team(self._crews, actions), state
