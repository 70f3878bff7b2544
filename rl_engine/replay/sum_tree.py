"""A sum tree, which draws indices in proportion to their priorities."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.replay import checks
from rl_engine.replay.storage import host_zeros, native_extension

FANOUT = 16
LARGEST = 1e25
"""The bound on a priority, under which no sum overflows."""


class SumTree:
    """A tree of the sums and least positive values of `size` float32 priorities, 0 at first.

    A node has 16 children, which share a cache line, so 10M priorities are six reads deep. A sum is
    always recomputed from its children in one order. So no error builds up, the tree depends on its
    priorities alone, and both back ends give the same bits.
    """

    def __init__(self, size: int) -> None:
        self.size = checks.count("size", size)
        nodes = self.size
        widths: list[int] = []
        while not widths or nodes > 1:
            nodes = -(-nodes // FANOUT)
            widths.append(nodes * FANOUT)
        widths.append(FANOUT)  # the root, and padding
        sums = host_zeros((sum(widths),), torch.float32)
        minima = host_zeros((sum(widths[1:]),), torch.float32)
        self._sums = sums.split(widths)
        self._minima = (self._sums[0], *minima.split(widths[1:]))
        self.native: Any = None
        if extension := native_extension("sum_tree"):
            arrays = {"sums": sums.numpy(), "minima": minima.numpy()}
            self.native = extension.SumTree(arrays, self.size)

    def __len__(self) -> int:
        return self.size

    @property
    def priorities(self) -> Tensor:
        """A [size] view of the priorities, for reading only."""
        return self._sums[0][: self.size]

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return self._sums[-1][0].item()

    @property
    def least(self) -> float:
        """The smallest priority above 0, or 0 if there is none."""
        return self._minima[-1][0].item()

    def update(self, indices: Any, priorities: Any) -> None:
        """Set [N] priorities. If an index is repeated, its last priority counts."""
        indices = checks.indices("indices", indices, self.size)
        values = (
            checks.tensor("priorities", priorities).to("cpu", torch.float32).contiguous().numpy()
        )
        if indices.ndim != 1 or values.shape != indices.shape:
            shapes = f"{list(indices.shape)} and {list(values.shape)}"
            raise UserError(f"indices and priorities must both be [N], got {shapes}")
        if not (allowed := (values >= 0) & (values <= LARGEST)).all():
            raise UserError(f"priorities must be from 0 to {LARGEST:g}, got {values[~allowed][0]}")
        if self.native is not None:
            self.native.update(indices, values)
            return
        distinct, last = np.unique(indices[::-1], return_index=True)
        nodes = torch.from_numpy(distinct)
        self._sums[0][nodes] = torch.from_numpy(values[::-1][last])
        for level in range(1, len(self._sums)):
            nodes = (nodes // FANOUT).unique_consecutive()
            sums = self._sums[level - 1].view(-1, FANOUT)[nodes]
            while (half := sums.shape[1] // 2) > 0:
                sums = sums[:, :half] + sums[:, half:]
            self._sums[level][nodes] = sums[:, 0]
            minima = self._minima[level - 1].view(-1, FANOUT)[nodes]
            least = minima.where(minima > 0, torch.inf).amin(1)
            self._minima[level][nodes] = least.nan_to_num(posinf=0)

    def find(self, masses: Any) -> Tensor:
        """Find the first index at which the running sum exceeds each of [N] masses up to `total`.

        The result never has priority 0: `total` itself gives the last index with a positive
        priority.
        """
        masses = checks.tensor("masses", masses).to("cpu", torch.float64).contiguous()
        if masses.ndim != 1 or not (masses >= 0).all():
            raise UserError("masses must be [N] numbers of at least 0")
        if self.total == 0:
            raise UserError("every priority is 0, so there is no index to find")
        nodes = torch.zeros_like(masses, dtype=torch.int64)
        if self.native is not None:
            self.native.find(masses.numpy(), nodes.numpy())
            return nodes
        for level in reversed(self._sums[:-1]):
            children = level.view(-1, FANOUT)[nodes]
            running = children.double().cumsum(1)
            # A parent's sum is rounded, so a mass may be a little more than its children hold.
            last = ((children > 0) * torch.arange(FANOUT, device="cpu")).amax(1)
            child = (running <= masses[:, None]).sum(1).minimum(last)
            passed = torch.nn.functional.pad(running, (1, 0)).gather(1, child[:, None])
            masses, nodes = masses - passed[:, 0], nodes * FANOUT + child
        return nodes
