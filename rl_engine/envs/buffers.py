"""The arrays that a batch of envs reads and writes, in memory that processes can share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, Tuple

from rl_engine.envs import masking, space_layout
from rl_engine.envs.agents.teams import AgentSpaces
from rl_engine.envs.space_layout import EnvError
from rl_engine.nested import Nested, apply, leaves

_ALIGNMENT = 64

Allocator = Callable[[int], Any]
"""A function that returns this many bytes of zeros."""


class Slot:
    """The shape, dtype and byte offset of one array."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self.offset = shape, np.dtype(dtype), 0


class Buffers:
    """Lays nested `Slot`s out in one block of memory. Equal slots give the same layout."""

    def __init__(self, results: dict[str, Nested], actions: Nested, allocate: Allocator) -> None:
        floats = [slot for slot in leaves(results) if slot.dtype == np.float32]
        others = [slot for slot in leaves(results) if slot.dtype != np.float32]
        end_of_floats = _place(floats, 0)
        memory = allocate(_place(others + leaves(actions), end_of_floats))

        self.floats = np.ndarray(end_of_floats // 4, np.float32, memory)
        """Every float32 that the envs write, so that one pass finds a NaN."""
        self.arrays: dict[str, Nested] = apply(
            lambda slot: np.ndarray(slot.shape, slot.dtype, memory, slot.offset),
            results | {"actions": actions},
        )
        """`[B, ...]` arrays named as the fields of `Step` are, and "actions"."""

    def rows(self, first: int, last: int) -> dict[str, Nested]:
        """Return views of the rows from `first` up to `last`."""
        return apply(lambda x: x[first:last], self.arrays)


def env_buffers(
    observation_space: Space[Any], action_space: Space[Any], rows: int, allocate: Allocator
) -> Buffers:
    """Make the buffers of `rows` Gymnasium envs.

    "scored" marks the rows whose `episode_ends` or `episode_returns` say more than the flags and
    rewards do.
    """
    lead = (rows,)
    results: dict[str, Nested] = {"rewards": Slot(lead, "float32")}
    for when in ("", "next_"):
        results[f"{when}observations"] = _value_slots(observation_space, lead)
        results[f"{when}action_masks"] = _mask_slots(action_space, lead)
    for flag in ("terminated", "truncated", "starts", "episode_ends", "scored"):
        results[flag] = Slot(lead, "bool")
    results["episode_returns"] = Slot(lead, "float64")
    return Buffers(results, _value_slots(action_space, lead, action=True), allocate)


def agent_buffers(spaces: AgentSpaces, rows: int, allocate: Allocator) -> Buffers:
    """Make the buffers of `rows` PettingZoo envs. "present" marks who is in the next step."""
    leads = {team: (rows, len(agents)) for team, agents in spaces.teams.items()}
    observed, chosen = spaces.observation_space, spaces.action_space
    per_agent = rows, len(spaces.agents)
    results: dict[str, Nested] = {"rewards": Slot(per_agent, "float32")}
    for when in ("", "next_"):
        results[f"{when}observations"] = {t: _value_slots(observed[t], x) for t, x in leads.items()}
        results[f"{when}action_masks"] = {t: _mask_slots(chosen[t], x) for t, x in leads.items()}
        if spaces.state_space is not None:
            results[f"{when}global_states"] = _value_slots(spaces.state_space, (rows,))
    for flag in ("terminated", "truncated", "starts", "valid", "acting", "present"):
        results[flag] = Slot(per_agent, "bool")
    results["ended"] = Slot((rows,), "bool")
    actions = {t: _value_slots(chosen[t], x, action=True) for t, x in leads.items()}
    return Buffers(results, actions, allocate)


def _value_slots(space: Space[Any], lead: tuple[int, ...], *, action: bool = False) -> Nested:
    return space_layout.per_leaf(
        lambda x: Slot((*lead, *x.shape), space_layout.dtype_name(x, action=action)), space
    )


def _mask_slots(space: Space[Any], lead: tuple[int, ...]) -> Nested:
    """Give every leaf of an action space a mask. That of a Box has a width of 0."""
    return space_layout.per_leaf(lambda x: Slot((*lead, sum(masking.choices(x))), "bool"), space)


def _place(slots: list[Slot], offset: int) -> int:
    """Give each slot an aligned offset from `offset` on, and return where they end."""
    for slot in slots:
        slot.offset = offset
        size = math.prod(slot.shape) * slot.dtype.itemsize
        offset += -(-size // _ALIGNMENT) * _ALIGNMENT
    return offset


def row_writer(space: Space[Any], arrays: Nested, name: str) -> Callable[[int, Any], None]:
    """Return a function that checks one env's value and writes it to its row of `arrays`."""
    if (named := space_layout.parts(space)) is not None:
        joint = "." if " part " in name else "'s part "
        writers = {key: row_writer(x, arrays[key], name + joint + key) for key, x in named.items()}

        def write_parts(row: int, value: Any) -> None:
            for key, write_part in writers.items():
                write_part(row, space_layout.part_of(space, value, key, name))

        return write_parts
    shape, holder = space.shape, space_layout.holding_dtype(space)
    dtype, is_choice = (
        space.dtype if isinstance(space, Box) else holder,
        isinstance(space, Discrete),
    )

    def write(row: int, value: Any) -> None:
        if type(value) is not np.ndarray or value.dtype is not dtype:
            if is_choice and type(value) is int:  # NumPy refuses one that overflows.
                arrays[row] = value
                return
            value = space_layout.numbers(value, space, name, holder)
        if value.shape != shape:  # NumPy would broadcast it
            raise EnvError(f"{name} of shape {value.shape}, where {space} needs {shape}")
        arrays[row] = value

    return write


def action_splitter(space: Space[Any]) -> Callable[[Nested], Any]:
    """Return a function from a batch of actions to each env's own, which it may keep or change."""
    if (named := space_layout.parts(space)) is None:
        if isinstance(space, Discrete):
            return np.ndarray.tolist
        if space.shape == ():  # iterating would give scalars, which such a Box does not contain
            return lambda actions: map(np.asarray, space_layout.in_own_dtype(space, actions))
        return lambda actions: space_layout.in_own_dtype(space, actions)
    splitters = {key: action_splitter(part) for key, part in named.items()}

    def split(actions: Nested) -> Any:
        rows = zip(*(each(actions[key]) for key, each in splitters.items()), strict=True)
        if isinstance(space, Tuple):
            return rows
        return (dict(zip(named, row, strict=True)) for row in rows)

    return split
