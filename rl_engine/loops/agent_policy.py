"""The trained actors of several agents, with all that stood between them and the env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rl_engine.envs import (
    AgentSpaces,
    EnvConfig,
    ObservationPipeline,
    masking,
    space_layout,
    spaces,
)
from rl_engine.envs.agents.teams import list_agents
from rl_engine.envs.transforms.transform import where_rows
from rl_engine.errors import UserError
from rl_engine.loops.policy import Policy, check_values
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.nn import spaces as _spaces


class AgentPolicy(Policy):
    """A `Policy` whose `act` takes and gives dicts by agent name.

    `actor` has `initial_state(rows)` and `decide(observations, masks, state, *, acting,
    deterministic, generator)`, on tensors laid out as in a multi-agent env's `Step`.
    """

    def __init__(
        self,
        actor: Any,
        agents: AgentSpaces,
        env_config: EnvConfig | None = None,
        statistics: Mapping[str, Tensor] | None = None,
        *,
        masked: tuple[str, ...] = (),
    ) -> None:
        self.actor, self.spaces, self.masked = actor, agents, masked
        self.observation_space, self.action_space = agents.observation_space, agents.action_space
        self.env_config = env_config or EnvConfig()
        self.pipeline = ObservationPipeline(agents.observation_space, self.env_config)
        if statistics is not None:
            self.pipeline.load_state_dict(statistics)
        self.to(next(actor.parameters()).device)

    def act(
        self,
        observations: Any,
        deterministic: bool = True,
        masks: Any = None,
        episode_starts: Any = None,
    ) -> Any:
        """An action for each agent in `observations`: those that are in the game, or whose turn
        it is. Each has one raw observation, as PettingZoo gives it, or each a batch [B, ...].

        `masks` is by agent too; by default they are read from the observations, which need not
        repeat them or hold what is privileged. `episode_starts` clears the memory: one bool, [B]
        bools, or either by agent. With one team, a bare batch of observations and its masks are
        taken as its first agent's, and bare actions come back.
        """
        if self._is_bare(observations):
            first = self.spaces.agents[0]
            masks = None if masks is None else {first: masks}
            return self.act({first: observations}, deterministic, masks, episode_starts)[first]
        given = self._by_agent(observations, "observations")
        allowed = {} if masks is None else self._by_agent(masks, "masks")
        if not given:
            return {}
        read = {agent: self._read(agent, x, allowed) for agent, x in given.items()}
        first, size = next((agent, x[2]) for agent, x in read.items())
        for agent, (_, _, own) in read.items():
            if own != size:
                shown = ["one observation" if x is None else f"a batch of {x}" for x in (own, size)]
                raise UserError(f"agent {agent!r} has {shown[0]}, and {first!r} {shown[1]}")
        rows = 1 if size is None else size
        acting = torch.tensor([x in given for x in self.spaces.agents]).expand(rows, -1)
        seen = self._by_team({agent: x[0] for agent, x in read.items()}, rows)
        joined = self._team_masks({agent: x[1] for agent, x in read.items()}, rows)
        starts = self._agent_starts(episode_starts, rows)
        chosen = self.decide(seen, deterministic, joined, starts, acting)
        return {key: self._action_of(str(key), chosen, single=size is None) for key in observations}

    def decide(
        self,
        observations: Nested,
        deterministic: bool = True,
        masks: Nested | None = None,
        episode_starts: Tensor | None = None,
        acting: Tensor | None = None,
    ) -> Nested:
        """`act` from tensors to tensors, in the form of an env's `Step`. No value is checked."""
        self._require_masks(masks)
        rows, device = len(leaves(observations)[0]), self.device
        everyone = torch.ones(rows, len(self.spaces.agents), dtype=torch.bool, device=device)
        observations = apply(lambda x: x.to(device), observations)
        masks = None if masks is None else apply(lambda x: x.to(device), masks)
        acting = everyone if acting is None else acting.to(device)
        starts = ~everyone if episode_starts is None else episode_starts.to(device)
        if rows != self._rows:
            self._rows, self._memory = rows, {"state": self.actor.initial_state(rows)}
            starts = everyone
        seen = self._stacked(self.pipeline.normalize(observations), starts, acting)
        if (state := self._memory["state"]) is not None:
            state = state.masked_fill(starts[..., None], 0)
        options = {"acting": acting, "generator": None if deterministic else self._generator}
        training = [layer for layer in self._layers if layer.training]
        try:
            for layer in training:
                layer.training = False
            with torch.no_grad():
                actions, self._memory["state"] = self.actor.decide(
                    seen, masks, state, deterministic=deterministic, **options
                )
        finally:
            for layer in training:
                layer.training = True
        return actions

    def _stacked(self, observations: Nested, starts: Tensor, acting: Tensor) -> Nested:
        if self.pipeline.frame_stack == 1:
            return observations
        # An agent's stack begins with the first observation that it acts on.
        waiting = starts | self._memory.get("waiting", starts)
        self._memory["waiting"] = waiting & ~acting
        rows = apply(lambda x: x.flatten(0, 1), observations)
        frames = self.pipeline.stack(rows)
        if (before := self._memory.get("frames")) is not None:
            pushed = self.pipeline.stack(rows, before)
            for team, columns in self.spaces.columns.items():
                moved = where_rows(acting[:, columns].flatten(), pushed[team], before[team])
                frames[team] = where_rows(waiting[:, columns].flatten(), frames[team], moved)
        self._memory["frames"] = frames
        return apply(lambda x: x.unflatten(0, (len(starts), -1)), frames)

    def _is_bare(self, observations: Any) -> bool:
        if len(self.spaces.teams) > 1:
            return False
        if not isinstance(observations, Mapping):
            return True
        parts = space_layout.parts(next(iter(self.spaces.observation_space.values()))) or {}
        return any(key in parts and key not in self.spaces.places for key in observations)

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        known = list_agents(self.spaces.agents)
        if not isinstance(values, Mapping):
            raise UserError(f"{name} must be a dict by agent ({known}); got {values!r:.100}")
        for key in values:
            if str(key) not in self.spaces.places:
                raise UserError(f"got {name} for an agent {key!r}, and this policy plays {known}")
        return {str(key): x for key, x in values.items()}

    def _read(
        self, agent: str, observation: Any, masks: Mapping[str, Any]
    ) -> tuple[Nested, Nested, int | None]:
        """The agent's observations and masks as batches, and their size if they came as one."""
        team, mask = self.spaces.places[agent][0], masks.get(agent)
        whole, actions = self.spaces.observation_space[team], self.spaces.action_space[team]
        name = f"observations[{agent!r}]"
        observed, observation = self._as_given(whole, observation, has_mask=mask is not None)
        if mask is None and self.masked and (key := masking.key_in(observation)):
            mask = observation[key]
        try:
            parts = space_layout.per_part(observed, observation, name)
            path, leaf = next(space_layout.leaf_spaces(observed, name))
            single = space_layout.numbers(leaves(parts)[0], leaf, path).ndim <= len(leaf.shape)
            if single:
                parts = _with_batch_axis(observed, parts, name)
                mask = masking.flatten(actions, mask, (), "masks")
                mask = None if mask is None else apply(lambda x: x[None], mask)
        except space_layout.EnvError as error:
            raise UserError(f"for agent {agent!r}, got {error}") from None
        values = spaces.to_tensors(observed, parts, name=name)
        check_values(observed, values, name)
        rows = len(leaves(values)[0])
        try:
            mask = self._masks(actions, mask, rows)
        except UserError as error:
            raise UserError(f"for agent {agent!r}, {error}") from None
        masked = any(f"{x}.".startswith(f"masks.{team}.") for x in self.masked)
        if masked and mask is None and agent not in masks:
            raise UserError(
                f"agent {agent!r} was trained with action masks, and is given none. Pass "
                f"masks={{{agent!r}: mask}}, where the mask is None if the env gives it none"
            )
        if observed is not whole:
            values = _completed(whole, observed, values, mask, agent)
        return values, mask, None if single else rows

    def _as_given(
        self, whole: Space[Any], observation: Any, *, has_mask: bool
    ) -> tuple[Space[Any], Any]:
        """The space less what the caller may leave out, and the observation nested as that is."""
        spared = {path for layer in self._layers for path in getattr(layer, "_privileged", ())}
        key = masking.key_in(space_layout.parts(whole))
        if key and has_mask and not masking.key_in(observation):
            spared |= {path for path, _ in _spaces.leaf_spaces(whole) if path[0] == key}
        observed: Any = _spaces.without(whole, spared)
        observed = whole if observed is None else observed
        if observed is not whole and len(observed) == 1 and not isinstance(observation, Mapping):
            observation = dict.fromkeys(observed.keys(), observation)
        return observed, observation

    def _by_team(self, values: Mapping[str, Nested], rows: int) -> Nested:
        joined = {}
        for team, agents in self.spaces.teams.items():
            absent = space_layout.per_leaf(
                lambda x: _blank(x, rows), self.spaces.observation_space[team]
            )
            parts = [values.get(agent, absent) for agent in agents]
            joined[team] = apply(lambda *x: torch.stack([each.cpu() for each in x], 1), *parts)
        return joined

    def _team_masks(self, masks: Mapping[str, Nested], rows: int) -> Nested | None:
        def free(leaf: Any) -> Tensor:
            return torch.ones(rows, len(agents), sum(masking.choices(leaf)), dtype=torch.bool)

        joined, paths = {}, list(self.masked)
        for team, agents in self.spaces.teams.items():
            joined[team] = space_layout.per_leaf(free, self.spaces.action_space[team])
            slots = named_leaves(joined[team], f"masks.{team}")
            for index, agent in enumerate(agents):
                if masks.get(agent) is not None:
                    for path, mask in named_leaves(masks[agent], f"masks.{team}").items():
                        slots[path][:, index] = mask
                        paths.append(path)
        return masking.only(joined, paths, "masks")

    def _agent_starts(self, given: Any, rows: int) -> Tensor:
        agents = self.spaces.agents
        named = isinstance(given, Mapping)
        flags = self._by_agent(given, "episode_starts") if named else dict.fromkeys(agents, given)
        starts = torch.zeros(rows, len(agents), dtype=torch.bool)
        for agent, x in flags.items():
            if x is not None:
                column: Any = self._starts(np.full(rows, x) if np.ndim(x) == 0 else x, rows)
                starts[:, agents.index(agent)] = column
        return starts

    def _action_of(self, agent: str, chosen: Nested, *, single: bool) -> Any:
        team, index = self.spaces.places[agent]
        own = apply(lambda x: x[0, index] if single else x[:, index], chosen[team])
        return space_layout.as_given(self.spaces.action_space[team], own, _as_action)


def _completed(
    whole: Space[Any], given: Space[Any], values: Nested, mask: Nested, agent: str
) -> Nested:
    """With the mask where the observations hold it too, and 0 for what the actor never reads."""
    known, rows = {path for path, _ in _spaces.leaf_spaces(given)}, len(leaves(values)[0])

    def part(path: _spaces.Path, leaf: Any) -> Tensor:
        if path in known:
            return _spaces.at(values, path)
        blank = _blank(leaf, rows)
        if path[0] not in masking.KEYS or mask is None:
            return blank
        try:
            return blank.copy_(_spaces.at(mask, path[1:]).reshape(blank.shape))
        except (LookupError, TypeError, AttributeError, RuntimeError):
            raise UserError(f"observations[{agent!r}] lack {'.'.join(path)}") from None

    return _spaces.nest((path, part(path, leaf)) for path, leaf in _spaces.leaf_spaces(whole))


def _blank(leaf: Any, rows: int) -> Tensor:
    return torch.zeros(rows, *leaf.shape, dtype=getattr(torch, space_layout.dtype_name(leaf)))


def _with_batch_axis(space: Space[Any], value: Nested, name: str) -> Nested:
    if (parts := space_layout.parts(space)) is not None:
        return {k: _with_batch_axis(part, value[k], f"{name}.{k}") for k, part in parts.items()}
    array = space_layout.numbers(value, space, name)
    if array.shape != space.shape:
        raise space_layout.EnvError(
            f"{name} of shape {array.shape}, where {space} needs {space.shape}"
        )
    return array[None]


def _as_action(leaf: Space[Any], x: Tensor) -> Any:
    array = space_layout.in_own_dtype(leaf, x.numpy(force=True))
    return array.item() if array.ndim == 0 and array.dtype.kind != "f" else array
