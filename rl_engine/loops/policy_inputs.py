"""Checks and converts what a trained policy is given.

Its inputs may differ from those of training: sets of entities may have other sizes, and the parts
of an observation that only the critic saw may be left out.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import masking, space_layout, spaces
from rl_engine.envs.agents.teams import AgentSpaces, list_agents
from rl_engine.envs.transforms.normalization import can_normalize
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.nn.autoregressive import AutoregressiveHead
from rl_engine.nn.entities import SetEncoder
from rl_engine.nn.spaces import Path, at, leaf_spaces, nest, part_at, replaced, without

Spaces = tuple[Space[Any], Space[Any]]


def visible_space(actor: Any, space: Space[Any]) -> Space[Any]:
    """Return `space` without the parts that only the critic saw."""
    left = without(space, getattr(actor, "_privileged", ()))
    return space if left is None else left


def visible_statistics(
    actor: Any, space: Space[Any], statistics: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """Select the normaliser's statistics for `visible_space` from those for the whole `space`."""
    if not statistics or not (hidden := getattr(actor, "_privileged", ())):
        return statistics
    normalized = [path for path, leaf in leaf_spaces(space) if can_normalize(leaf)]
    kept = [i for i, path in enumerate(normalized) if path not in hidden]
    return {
        f"statistics.{new}.{name}": statistics[f"statistics.{old}.{name}"]
        for new, old in enumerate(kept)
        for name in ("mean", "var")
    }


def spaces_for(policy: Any, observations: Any) -> Spaces:
    """Return the policy's spaces, with as many entity slots as these raw observations have."""

    def shape(path: Path) -> tuple[int, ...]:
        value, space = observations, policy.observation_space
        for i, key in enumerate(path):
            value = space_layout.part_of(part_at(space, path[:i]), value, key, "observations")
        return tuple(np.shape(value)[1:])

    return _resized_spaces(policy, shape)


def spaces_in(policy: Any, env: Any) -> tuple[Spaces, Spaces]:
    """Return the policy's spaces and the env's, in forms that match if it can act there."""
    theirs = visible_space(policy.actor, env.observation_space)
    ours = _resized_spaces(policy, lambda path: tuple(part_at(theirs, path).shape or ()))
    if ours[0] is not policy.observation_space:
        for path in _resizable_paths(policy.actor):
            theirs = replaced(theirs, path, _unbounded(part_at(theirs, path).shape))
    return ours, (theirs, env.action_space)


def zero_empty_slots(actor: Any, observations: Nested) -> Nested:
    """Put 0 in every empty entity slot, where the caller may have left NaN."""
    if (encoder := _set_encoder(actor)) is None:
        return observations
    masks = {x.path: at(observations, x.mask) for x in encoder.sets if x.mask is not None}
    given = ((path, at(observations, path)) for path in encoder.paths)
    return nest((p, x.where(masks[p][..., None] != 0, 0) if p in masks else x) for p, x in given)


def _resized_spaces(policy: Any, shape: Callable[[Path], tuple[int, ...]]) -> Spaces:
    """Return the policy's spaces with its sets resized to `shape(path)`.

    If the shapes make no sense, return the spaces unchanged, so that a later check names the fault.
    """
    observed, actions = policy.observation_space, policy.action_space
    if (encoder := _set_encoder(policy.actor)) is None:
        return observed, actions
    try:
        shapes = {path: shape(path) for path in _resizable_paths(policy.actor)}
        slots = [shapes[x.path][0] for x in encoder.sets]
    except (LookupError, TypeError, ValueError):
        return observed, actions
    if slots == [x.slots for x in encoder.sets] or any(
        len(shapes[x.path]) != 2 for x in encoder.sets
    ):
        return observed, actions
    for x, count in zip(encoder.sets, slots, strict=True):
        shapes |= {x.path: (count, x.features)} | ({x.mask: (count,)} if x.mask else {})
    for path, wanted in shapes.items():
        observed = replaced(observed, path, _unbounded(wanted))
    if isinstance(head := policy.actor.head, AutoregressiveHead):
        actions = head._fitted(slots).space
    return observed, actions


def _unbounded(shape: Any) -> Box:
    return Box(-np.inf, np.inf, shape, np.float32)


def _resizable_paths(actor: Any) -> list[Path]:
    return [] if (encoder := _set_encoder(actor)) is None else encoder.growing


def _set_encoder(actor: Any) -> SetEncoder | None:
    encoder = getattr(getattr(actor, "tower", None), "encoder", None)
    return encoder if isinstance(encoder, SetEncoder) else None


def check_values(space: Space[Any], observations: Nested, name: str) -> None:
    """Raise `UserError` for NaN, infinity, or a choice that is not in its space."""
    parts = dict(space_layout.leaf_spaces(space, name))
    for path, x in named_leaves(observations, name).items():
        if x.is_floating_point() and not x.isfinite().all():
            raise UserError(f"got {path} that hold NaN or infinity")
        if not isinstance(leaf := parts[path], Box):
            (low, high), choices = space_layout.bounds(leaf), x.numpy(force=True)
            if ((choices < low) | (choices > high)).any():
                raise UserError(f"got {path} outside {leaf}")


def read_masks(space: Space[Any], given: Any, rows: int) -> Nested | None:
    """Convert a caller's masks to tensors, and check that each row allows some action."""
    masks = None if given is None else spaces.masks_to_tensors(space, given)
    if masks is not None:
        for name, leaf, mask in masking.masked_leaves(space, masks, "masks"):
            if len(mask) != rows:
                raise UserError(f"got {name} for {len(mask)} rows, and {rows} observations")
            if (stuck := masking.dead_ends(leaf, mask.numpy(force=True))).any():
                raise UserError(f"row {stuck.argmax()} of {name} allows no action")
    return masks


def read_starts(given: Any, rows: int) -> Tensor:
    """Convert a caller's `episode_starts` to a `[B]` bool tensor."""
    flags = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
    if flags.shape != (rows,) or flags.dtype.kind not in "biuf":
        raise UserError(
            f"episode_starts must be {rows} bools, one for each observation; got {flags.dtype} "
            f"of shape {list(flags.shape)}"
        )
    return torch.from_numpy(flags != 0)


class AgentInputs(NamedTuple):
    """The arguments of `AgentPolicy.act`, laid out as in a multi-agent env's `Step`."""

    observations: Nested
    masks: Nested | None
    starts: Tensor
    acting: Tensor
    single: bool
    """Whether each agent gave one observation, and not a batch."""


class AgentReader:
    """Converts between dicts by agent name and the `{team: [B, A_team, ...]}` tensors of an actor.

    `masked` names the masked parts of the actions, and `privileged` the parts of the observations
    that only a critic saw.
    """

    def __init__(self, agents: AgentSpaces, masked: tuple[str, ...], privileged: set[Path]) -> None:
        self.spaces, self.masked, self._privileged = agents, masked, privileged

    def read(self, observations: Any, masks: Any, episode_starts: Any) -> AgentInputs | None:
        """Check and join the agents' inputs. Return None if no agent is given."""
        given = self._by_agent(observations, "observations")
        allowed = {} if masks is None else self._by_agent(masks, "masks")
        if not given:
            return None
        read = {agent: self._read_agent(agent, x, allowed) for agent, x in given.items()}
        first, size = next((agent, x[2]) for agent, x in read.items())
        for agent, (_, _, own) in read.items():
            if own != size:
                shown = ["one observation" if x is None else f"a batch of {x}" for x in (own, size)]
                raise UserError(f"agent {agent!r} has {shown[0]}, and {first!r} {shown[1]}")
        rows = 1 if size is None else size
        return AgentInputs(
            self._join_observations({agent: x[0] for agent, x in read.items()}, rows),
            self._join_masks({agent: x[1] for agent, x in read.items()}, rows),
            self._join_starts(episode_starts, rows),
            torch.tensor([x in given for x in self.spaces.agents]).expand(rows, -1),
            single=size is None,
        )

    def is_bare(self, observations: Any) -> bool:
        """Return whether these are one agent's observations, and not a dict by agent."""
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

    def _read_agent(
        self, agent: str, observation: Any, masks: Mapping[str, Any]
    ) -> tuple[Nested, Nested, int | None]:
        """Return the agent's observations and masks as batches, and their size if they came so."""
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
            mask = read_masks(actions, mask, rows)
        except UserError as error:
            raise UserError(f"for agent {agent!r}, {error}") from None
        masked = any(f"{x}.".startswith(f"masks.{team}.") for x in self.masked)
        if masked and mask is None and agent not in masks:
            raise UserError(
                f"agent {agent!r} was trained with action masks, and is given none. Pass "
                f"masks={{{agent!r}: mask}}, where the mask is None if the env gives it none"
            )
        if observed is not whole:
            values = _fill_omitted(whole, observed, values, mask, agent)
        return values, mask, None if single else rows

    def _as_given(
        self, whole: Space[Any], observation: Any, *, has_mask: bool
    ) -> tuple[Space[Any], Any]:
        """Return the space less what the caller may leave out, and the observation nested alike."""
        omitted = set(self._privileged)
        key = masking.key_in(space_layout.parts(whole))
        if key and has_mask and not masking.key_in(observation):
            omitted |= {path for path, _ in leaf_spaces(whole) if path[0] == key}
        observed: Any = without(whole, omitted)
        observed = whole if observed is None else observed
        if observed is not whole and len(observed) == 1 and not isinstance(observation, Mapping):
            observation = dict.fromkeys(observed.keys(), observation)
        return observed, observation

    def _join_observations(self, values: Mapping[str, Nested], rows: int) -> Nested:
        joined = {}
        for team, agents in self.spaces.teams.items():
            absent = space_layout.per_leaf(
                lambda x: _zeros(x, rows), self.spaces.observation_space[team]
            )
            parts = [values.get(agent, absent) for agent in agents]
            joined[team] = apply(lambda *x: torch.stack([each.cpu() for each in x], 1), *parts)
        return joined

    def _join_masks(self, masks: Mapping[str, Nested], rows: int) -> Nested | None:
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
        return masking.select(joined, paths, "masks")

    def _join_starts(self, given: Any, rows: int) -> Tensor:
        agents = self.spaces.agents
        named = isinstance(given, Mapping)
        flags = self._by_agent(given, "episode_starts") if named else dict.fromkeys(agents, given)
        starts = torch.zeros(rows, len(agents), dtype=torch.bool)
        for agent, x in flags.items():
            if x is not None:
                column = read_starts(np.full(rows, x) if np.ndim(x) == 0 else x, rows)
                starts[:, agents.index(agent)] = column
        return starts

    def action_of(self, agent: str, chosen: Nested, *, single: bool) -> Any:
        """Return one agent's actions in the form that its env takes."""
        team, index = self.spaces.places[agent]
        own = apply(lambda x: x[0, index] if single else x[:, index], chosen[team])
        return space_layout.as_given(self.spaces.action_space[team], own, _as_action)


def _fill_omitted(
    whole: Space[Any], given: Space[Any], values: Nested, mask: Nested, agent: str
) -> Nested:
    """Fill in what the caller left out: the mask, and 0 for what the actor never reads."""
    known, rows = {path for path, _ in leaf_spaces(given)}, len(leaves(values)[0])

    def part(path: Path, leaf: Any) -> Tensor:
        if path in known:
            return at(values, path)
        blank = _zeros(leaf, rows)
        if path[0] not in masking.KEYS or mask is None:
            return blank
        try:
            return blank.copy_(at(mask, path[1:]).reshape(blank.shape))
        except (LookupError, TypeError, AttributeError, RuntimeError):
            raise UserError(f"observations[{agent!r}] lack {'.'.join(path)}") from None

    return nest((path, part(path, leaf)) for path, leaf in leaf_spaces(whole))


def _zeros(leaf: Any, rows: int) -> Tensor:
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
