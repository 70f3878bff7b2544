"""A ring buffer of the latest steps of a batch of envs, which stores each observation once."""

import math
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.replay import checks
from rl_engine.replay.index import SLOT_BYTES, START, STEP, TERMINATED, TRUNCATED, SlotIndex
from rl_engine.replay.layout import FLAGS, BatchLayout, Column, Key, dotted, nested, not_stacks
from rl_engine.replay.storage import (
    Folder,
    Storage,
    bits,
    check_room,
    native_extension,
    place_of,
    raw_bytes,
    rows_of,
)

_PER_SLOT = ("flags", "behind", "ahead")


def check_fits(
    layout: BatchLayout, size: int, place: torch.device | Path, extra_bytes: int = 0
) -> int:
    """Return the rows of a ring of `size` slots, or raise if it does not fit.

    Each slot also needs `extra_bytes` of main memory.
    """
    rows, least = -(-size // layout.lanes), layout.history + 2
    if rows < least:
        raise UserError(
            f"buffer_size must be at least {least * layout.lanes} ({least} for each of "
            f"{layout.lanes} envs), got {size}"
        )
    slots = rows * layout.lanes
    stored, indexed = slots * layout.slot_bytes, slots * (SLOT_BYTES + extra_bytes)
    what, host = f"a replay buffer of {size:,} transitions", torch.device("cpu")
    check_room(what, stored + indexed * (place == host), place)
    check_room(f"the index of {what}", indexed, host)
    if rows >= 2**31 - 1:
        raise UserError(f"buffer_size must be below {2**31 - 1:,} for each env, got {size:,}")
    return rows


class Ring:
    """A ring buffer of about `size` slots, for `[T, B, ...]` batches like `example`.

    The example is not added. A slot holds an observation and the step taken from it, and the final
    observation of an episode takes a slot too. Each env has `size / B` of them, and overwrites its
    oldest. With `history=k`, observations are stacks of k frames, of which a slot holds the newest.
    `on`, `device` and `folder` are those of `Storage`.
    """

    def __init__(
        self,
        example: Mapping[str, Nested] | BatchLayout,
        size: int,
        *,
        history: int = 1,
        on: str = "memory",
        device: torch.device | str = "cpu",
        folder: Folder = None,
    ) -> None:
        if not isinstance(example, BatchLayout):
            example = BatchLayout.of(example, checks.count("history", history))
        layout = self.layout = example
        rows = check_fits(layout, checks.count("size", size), place_of(on, device, folder))
        self.index = SlotIndex(layout.lanes, rows)
        slot = nested((c.key, torch.empty(c.stored_shape, dtype=c.dtype)) for c in layout.columns)
        self.storage = Storage(slot, self.index.size, on=on, device=device, folder=folder)
        self.columns = [(c, _at(self.storage.tensors, c.key)) for c in layout.columns]
        self.watchers: list[weakref.ref[Any]] = []
        """Each one's `_refresh(slots)` is called with the slots that gained or lost a step."""
        self._writer = _TorchWriter(layout, self.index, self.columns)
        self.extension = native_extension("replay")
        self.copies_natively = self.extension is not None and self.storage.device.type == "cpu"
        self.native = self._native_ring()

    def __len__(self) -> int:
        """The number of steps that can be sampled."""
        return self.index.totals.item(0)

    def add(self, batch: Mapping[str, Nested]) -> None:
        """Add `[T, B, ...]` tensors like the example's. A batch that is refused changes nothing.

        A step continues its env's last one unless that ended an episode, `starts` is set, or its
        observation is not that step's next observation. Steps that are not `valid` are skipped.
        """
        if self.copies_natively:
            if (found := self.layout.addresses(batch)) is None:
                tensors = self.layout.conformed(batch, self.storage.device)
                found = len(tensors["terminated",]), [x.data_ptr() for x in tensors.values()]
            if (bad_column := self.native.add(*found)) >= 0:
                raise not_stacks(self.columns[bad_column][0].key, self.layout.history)
            if self.watchers:
                self._notify(self.native.changed())
        else:
            self._notify(self._writer.add(self.layout.conformed(batch, self.storage.device)))

    def gather(self, slots: np.ndarray, following: np.ndarray) -> dict[Key, Tensor]:
        """Read every column at [N] `slots`, and the next observations and masks at `following`."""
        device, history = self.storage.device, self.layout.history
        both = self.index.stacks(np.concatenate([slots, following]), history)
        before, after = torch.from_numpy(both).to(device).view(2, len(slots), history)
        found = {}
        for column, stored in self.columns:
            for key, frames in ((column.key, before), (column.next_key, after)):
                if key is not None:
                    found[key] = column.joined(rows_of(stored, frames[:, -column.frames :]))
        return found

    def _steps_at(self, slots: Any) -> np.ndarray:
        """Return `slots` as an [N] array, or raise if one of them holds no step."""
        slots = checks.indices("slots", slots, self.index.size)
        if slots.ndim != 1 or not len(slots):
            raise UserError(f"slots must be [N], with N at least 1; got {list(slots.shape)}")
        if not (held := self.index.is_step(slots)).all():
            raise UserError(f"slot {slots[~held][0]} holds no step that can be sampled")
        return slots

    def state_dict(self) -> dict[str, Any]:
        """Return the filled part, as views that the next `add` changes."""
        filled, arrays = self.index.totals.item(1), self.index.arrays()
        return {
            "layout": self.layout.state_dict(),
            "rows": self.index.rows,
            "index": {k: x[:filled] if k in _PER_SLOT else x for k, x in arrays.items()},
            "storage": apply(lambda x: x[:filled], self.storage.tensors),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state. The sizes may differ if neither ring would have wrapped around yet."""
        index, own, saved = self.index, self.layout, BatchLayout.from_state_dict(state["layout"])
        unwrapped = state["index"]["cursors"].max() <= min(state["rows"], index.rows)
        fits = unwrapped or state["rows"] == index.rows
        if not fits or (saved.lanes, saved.history) != (own.lanes, own.history):
            raise UserError(
                f"the saved replay has {saved.lanes * state['rows']} slots for {saved.lanes} envs "
                f"and a history of {saved.history}; this one has {index.size}, {own.lanes} and "
                f"{own.history}. buffer_size can change only while all the steps so far fit"
            )
        if odd := set(saved.columns) ^ set(own.columns):
            raise UserError(f"the saved replay differs in {min(dotted(c.key) for c in odd)}")
        if saved.waits != own.waits:
            raise UserError("the saved replay differs in next_action_masks")
        filled, before = int(state["index"]["totals"][1]), index.totals.item(1)
        for column, stored in self.columns:
            stored[:filled] = _at(state["storage"], column.key)
        for name, array in index.arrays().items():
            if name in _PER_SLOT:
                array[:filled], array[filled:before] = state["index"][name], 0
            else:
                array[:] = state["index"][name]
        if self.watchers:
            self._notify(np.arange(max(filled, before)))

    def _notify(self, slots: np.ndarray) -> None:
        for reference in self.watchers:
            if (watcher := reference()) is not None:
                watcher._refresh(slots)

    def _native_ring(self) -> Any:
        if self.extension is None:
            return None
        layout, index = self.layout, self.index
        places: dict[Key | None, int] = {key: i for i, key in enumerate(layout.inputs)}
        flags = [places.get((name,), -1) for name in FLAGS]
        ring = self.extension.ReplayRing(
            index.arrays(), index.lanes, index.rows, layout.history, layout.waits, *flags
        )
        for column, stored in self.columns if self.copies_natively else ():
            sources = places[column.key], places.get(column.next_key, -1)
            ring.column(raw_bytes(stored), _kind(column), *_sizes(column), *sources)
        return ring


def _at(tree: Nested, key: Key) -> Tensor:
    for name in key:
        tree = tree[name]
    return tree


def _kind(column: Column) -> int:
    """Return the column's `Kind`, as csrc/replay/ring.h numbers them."""
    return 0 if column.is_observation else 2 if column.next_key is None else 1


def _sizes(column: Column) -> tuple[int, int]:
    """Return how many pieces a frame is cut into in its stack, and the bytes of each."""
    shape, axis = column.stored_shape, column.axis
    return math.prod(shape[:axis]), math.prod(shape[axis:]) * column.dtype.itemsize


class _TorchWriter:
    """Adds steps to a ring on any device. It is the reference for csrc/replay/ring.cpp."""

    @torch.inference_mode(False)  # The views outlive this call.
    def __init__(
        self, layout: BatchLayout, index: SlotIndex, columns: list[tuple[Column, Tensor]]
    ) -> None:
        self._layout, self._index, self._device = layout, index, columns[0][1].device
        self._observations = [(c, bits(x)) for c, x in columns if c.is_observation]
        self._others = [(c, bits(x)) for c, x in columns if not c.is_observation]
        self._changed: list[np.ndarray] = []

    def add(self, batch: dict[Key, Tensor]) -> np.ndarray:
        """Add conformed inputs, and return the slots that gained or lost a step."""
        flags = {name: batch[name,].numpy() for name in FLAGS if (name,) in batch}
        starts = flags.get("starts", np.zeros_like(flags["terminated"]))
        valid = flags.get("valid", np.ones_like(starts))
        ends = (flags["terminated"] * TERMINATED | flags["truncated"] * TRUNCATED).astype(np.uint8)
        values = {key: bits(x) for key, x in batch.items() if key[0] not in FLAGS}
        if self._layout.history > 1:
            rows = self._on_device(valid)
            for column, _ in self._observations:
                assert column.next_key is not None
                if not column.slides(values[column.key][rows], values[column.next_key][rows]):
                    raise not_stacks(column.key, column.frames)
        self._changed = [np.zeros(0, np.int64)]
        for t in range(len(valid)):
            self._cut(np.flatnonzero(starts[t] & self._index.running))
            if len(lanes := np.flatnonzero(valid[t])):
                chosen = t if len(lanes) == self._index.lanes else (t, self._on_device(lanes))
                self._step(lanes, {key: x[chosen] for key, x in values.items()}, ends[t, lanes])
        return np.concatenate(self._changed)

    def _step(self, lanes: np.ndarray, values: dict[Key, Tensor], ends: np.ndarray) -> None:
        index = self._index
        running = index.running[lanes]
        continues = running & self._matches(index.newest(lanes), values)
        if self._layout.waits:
            self._admit(index.moved(index.newest(lanes[continues]), -1))
        if not continues.all():
            self._cut(lanes[running & ~continues])
            fresh = self._on_device(np.flatnonzero(~continues))
            stacks = [c.split(values[c.key][fresh]) for c, _ in self._observations]
            self._begin(lanes[~continues], stacks)

        slots = index.newest(lanes)
        here, after = (
            self._on_device(slots),
            self._on_device(self._push(lanes, index.behind[slots] + 1)),
        )
        for column, stored in self._observations:
            assert column.next_key is not None
            stored[after] = column.split(values[column.next_key])[:, -1]
        for column, stored in self._others:
            stored[here] = values[column.key]
            if column.next_key is not None:
                stored[after] = values.get(column.next_key, 1)
        index.flags[slots] |= ends
        index.running[lanes] = True
        self._admit(slots[ends != 0] if self._layout.waits else slots)
        self._close(lanes[ends != 0])

    def _matches(self, slots: np.ndarray, values: dict[Key, Tensor]) -> np.ndarray:
        """Whether the observations are the ones that the slots hold."""
        frames = self._on_device(self._index.stacks(slots, self._layout.history))
        same = [
            (stored[frames] == column.split(values[column.key])).flatten(1).all(1)
            for column, stored in self._observations
        ]
        return torch.stack(same).all(0).numpy(force=True)

    def _begin(self, lanes: np.ndarray, stacks: list[Tensor]) -> None:
        """Write the first observation of a run: one frame if it is all padding, or else each."""
        history = self._layout.history
        whole = np.zeros(len(lanes), np.bool_)
        if history > 1:
            varied = [(x != x[:, :1]).flatten(1).any(1) for x in stacks]
            whole = torch.stack(varied).any(0).numpy(force=True)
        for frame in range(history if whole.any() else 1):
            rows = np.flatnonzero(whole | (frame == 0))
            slots, chosen = self._on_device(self._push(lanes[rows], frame)), self._on_device(rows)
            for (_, stored), x in zip(self._observations, stacks, strict=True):
                stored[slots] = x[chosen, frame]
        self._index.flags[self._index.newest(lanes)] = START

    def _push(self, lanes: np.ndarray, behind: np.ndarray | int) -> np.ndarray:
        """Take each lane's oldest slot, and drop the steps whose observations need it."""
        index = self._index
        index.cursors[lanes] += 1
        slots, offsets = index.newest(lanes), np.arange(self._layout.history)
        later = index.moved(slots[:, None], offsets)
        lost = later[index.is_step(later) & (index.behind[later] >= offsets)]
        index.flags[lost] ^= STEP
        self._changed.append(lost)
        index.flags[slots], index.ahead[slots] = 0, 0
        index.behind[slots] = np.minimum(behind, index.rows)
        index.totals[:] = index.totals[0] - len(lost), max(index.totals[1], slots.max() + 1)
        return slots

    def _admit(self, slots: np.ndarray) -> None:
        self._index.flags[slots] |= STEP
        self._index.totals[0] += len(slots)
        self._changed.append(slots)

    def _cut(self, lanes: np.ndarray) -> None:
        """End runs that were left unfinished, as a time limit would."""
        if len(lanes):
            last = self._index.moved(self._index.newest(lanes), -1)
            self._index.flags[last] |= TRUNCATED
            if self._layout.waits:
                self._admit(last)
            self._close(lanes)

    def _close(self, lanes: np.ndarray) -> None:
        index = self._index
        index.running[lanes] = False
        for slot in index.newest(lanes):
            distances = np.arange(1, min(index.behind[slot] + 1, index.rows))
            index.ahead[index.moved(slot, -distances)] = distances

    def _on_device(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(self._device)
