"""Records which slots of a ring hold steps, and how the steps join into episodes.

Each env has its own `rows` slots, called its lane. Slot `row * lanes + lane` holds one observation
and the step taken from it, so a step's next observation is in the lane's next slot. A run is an
unbroken stretch of one episode. It always ends in a slot with an observation and no step, so a walk
along steps stops by itself at an episode's end and at the write position.

csrc/replay works on the same arrays.
"""

import numpy as np
import torch

from rl_engine.replay.storage import host_zeros

STEP, TERMINATED, TRUNCATED, START = 1, 2, 4, 8
SLOT_BYTES = 9


class SlotIndex:
    """The flags and links of every slot. It is always in main memory, wherever the tensors are."""

    def __init__(self, lanes: int, rows: int) -> None:
        self.lanes, self.rows, self.size = lanes, rows, lanes * rows
        self.flags = host_zeros((self.size,), torch.uint8).numpy()
        """Each slot's bits. STEP is set where it can be sampled."""
        self.behind = host_zeros((self.size,), torch.int32).numpy()
        """How many slots of its run come before each slot, overwritten or not, up to `rows`."""
        self.ahead = host_zeros((self.size,), torch.int32).numpy()
        """How many slots of its run come after each slot. It is 0 until the run ends."""
        self.cursors = np.zeros(lanes, np.int64)
        """How many slots each lane has written in all."""
        self.running = np.zeros(lanes, np.bool_)
        """Whether the lane's newest run may go on."""
        self.totals = np.zeros(2, np.int64)
        """The number of steps that can be sampled, and a bound on the slots written."""

    def arrays(self) -> dict[str, np.ndarray]:
        names = ("flags", "behind", "ahead", "cursors", "running", "totals")
        return {name: getattr(self, name) for name in names}

    def moved(self, slots: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
        """Return the slots that are `rows` later in their lanes."""
        return (slots + np.multiply(rows, self.lanes, dtype=np.int64)) % self.size

    def newest(self, lanes: np.ndarray) -> np.ndarray:
        """Return the slot that each of these lanes wrote last."""
        return (self.cursors[lanes] - 1) % self.rows * self.lanes + lanes

    def newer(self, slots: np.ndarray) -> np.ndarray:
        """Count the slots that each slot's lane has written after it."""
        rows, lanes = np.divmod(slots, self.lanes)
        return (self.cursors[lanes] - 1 - rows) % self.rows

    def is_step(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot holds a step that can be sampled."""
        return self.flags[slots] & STEP != 0

    def stacks(self, slots: np.ndarray, frames: int) -> np.ndarray:
        """Return the [N, frames] slots of each slot's frame stack, padded by a run's first."""
        back = np.minimum(np.arange(frames - 1, -1, -1), self.behind[slots, None])
        return self.moved(slots[:, None], -back)

    def windows(self, slots: np.ndarray, most: int) -> np.ndarray:
        """Count the consecutive steps from each slot, up to `most`, as [N]."""
        steps = self.is_step(self.moved(slots[:, None], np.arange(most)))
        return np.logical_and.accumulate(steps, 1).sum(1)

    def stamps(self, slots: np.ndarray) -> np.ndarray:
        """Return an id for the step in each slot, which no later step will share."""
        lanes = slots % self.lanes
        return (self.cursors[lanes] - 1 - self.newer(slots)) * self.lanes + lanes
