"""The arrays that a batch of Gymnasium envs writes to, in one block that processes can share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from rl_engine.envs import masking, space_layout
from rl_engine.nested import Nested, apply, leaves

_ALIGNMENT = 64


class Slot:
    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self.offset = shape, np.dtype(dtype), 0


class Buffers:
    """[B, ...] arrays named as in `Step`, and `actions`. Equal arguments give the same layout.

    `allocate(size)` returns that many bytes of zeros. Every leaf of the action space has a mask,
    of width 0 for a Box. `scored` marks the rows whose return or end is not the plain one.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        rows: int,
        allocate: Callable[[int], Any],
    ) -> None:
        def values(space: Space[Any], action: bool = False) -> Nested:
            return space_layout.per_leaf(
                lambda x: Slot((rows, *x.shape), space_layout.dtype_name(x, action=action)), space
            )

        def mask(leaf: Space[Any]) -> Slot:
            return Slot((rows, sum(masking.choices(leaf))), "bool")

        results = {
            "observations": values(observation_space),
            "next_observations": values(observation_space),
            "rewards": Slot((rows,), "float32"),
            **{flag: Slot((rows,), "bool") for flag in ("terminated", "truncated", "starts")},
            "action_masks": space_layout.per_leaf(mask, action_space),
            "next_action_masks": space_layout.per_leaf(mask, action_space),
            "episode_ends": Slot((rows,), "bool"),
            "episode_returns": Slot((rows,), "float64"),
            "scored": Slot((rows,), "bool"),
        }
        self._lay_out(results, values(action_space, action=True), allocate)

    @classmethod
    def of(cls, results: Nested, actions: Nested, allocate: Callable[[int], Any]) -> "Buffers":
        """Other arrays than a Gymnasium env's, given as nested `Slot`s."""
        buffers = cls.__new__(cls)
        buffers._lay_out(results, actions, allocate)
        return buffers

    def _lay_out(self, results: Nested, actions: Nested, allocate: Callable[[int], Any]) -> None:
        floats = [slot for slot in leaves(results) if slot.dtype == np.float32]
        others = [slot for slot in leaves(results) if slot.dtype != np.float32]
        end_of_floats = _place(floats, 0)
        memory = allocate(_place(others + leaves(actions), end_of_floats))

        self.floats = np.ndarray(end_of_floats // 4, np.float32, memory)
        """Every float that the envs write, so that one pass finds a NaN."""
        self.arrays: dict[str, Nested] = apply(
            lambda slot: np.ndarray(slot.shape, slot.dtype, memory, slot.offset),
            {**results, "actions": actions},
        )

    def rows(self, first: int, last: int) -> dict[str, Nested]:
        return apply(lambda x: x[first:last], self.arrays)


def _place(slots: list[Slot], offset: int) -> int:
    for slot in slots:
        slot.offset = offset
        size = math.prod(slot.shape) * slot.dtype.itemsize
        offset += -(-size // _ALIGNMENT) * _ALIGNMENT
    return offset
