"""Which slots hold steps, and how they join into episodes. csrc/replay works on the same arrays.

Each env has a lane of `rows` slots, and slot `row * lanes + lane` holds one observation and the
step taken from it. A step's next observation is therefore in the lane's next slot. A run is an
unbroken stretch of one episode. It always ends in a slot with an observation and no step, so a walk
along steps stops by itself at an episode's end and at the write position.
"""

import numpy as np
import torch

from rl_engine.replay.storage import host_zeros

STEP, TERMINATED, TRUNCATED, START = 1, 2, 4, 8
SLOT_BYTES = 9


class SlotIndex:
    """Always in main memory, wherever the tensors are."""

    def __init__(self, lanes: int, rows: int) -> None:
        self.lanes, self.rows, self.size = lanes, rows, lanes * rows
        self.flags = host_zeros((self.size,), torch.uint8).numpy()
        """STEP where a slot can be sampled, and what is known of its step."""
        self.behind = host_zeros((self.size,), torch.int32).numpy()
        """The earlier slots of its run, overwritten or not, up to `rows`."""
        self.ahead = host_zeros((self.size,), torch.int32).numpy()
        """The later slots of its run, once that has ended; until then 0."""
        self.cursors = np.zeros(lanes, np.int64)
        """The slots that each lane has ever written."""
        self.running = np.zeros(lanes, np.bool_)
        """Whether the lane's newest run may go on."""
        self.totals = np.zeros(2, np.int64)
        """The steps that can be sampled, and a bound on the slots that have been written."""

    def arrays(self) -> dict[str, np.ndarray]:
        names = ("flags", "behind", "ahead", "cursors", "running", "totals")
        return {name: getattr(self, name) for name in names}

    def moved(self, slots: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
        """The slots that are `rows` later in their lanes."""
        return (slots + np.multiply(rows, self.lanes, dtype=np.int64)) % self.size

    def newest(self, lanes: np.ndarray) -> np.ndarray:
        return (self.cursors[lanes] - 1) % self.rows * self.lanes + lanes

    def newer(self, slots: np.ndarray) -> np.ndarray:
        """How many slots each one's lane has written since."""
        rows, lanes = np.divmod(slots, self.lanes)
        return (self.cursors[lanes] - 1 - rows) % self.rows

    def is_step(self, slots: np.ndarray) -> np.ndarray:
        return self.flags[slots] & STEP != 0

    def stacks(self, slots: np.ndarray, frames: int) -> np.ndarray:
        """[N, frames]: the slots of each one's stack. A run's first frame pads it."""
        back = np.minimum(np.arange(frames - 1, -1, -1), self.behind[slots, None])
        return self.moved(slots[:, None], -back)

    def windows(self, slots: np.ndarray, most: int) -> np.ndarray:
        """[N]: how many steps follow one another from each slot, up to `most`."""
        steps = self.is_step(self.moved(slots[:, None], np.arange(most)))
        return np.logical_and.accumulate(steps, 1).sum(1)

    def stamps(self, slots: np.ndarray) -> np.ndarray:
        """Numbers for what the slots hold now, which no later step will share."""
        lanes = slots % self.lanes
        return (self.cursors[lanes] - 1 - self.newer(slots)) * self.lanes + lanes
