"""Samplers, which choose the steps of a ring to learn from."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.replay import checks
from rl_engine.replay.ring import Ring
from rl_engine.replay.sum_tree import LARGEST, SumTree
from rl_engine.runs.seeds import derive_seed

_STRIDE = 0x9E3779B97F4A7C15
SMALLEST = 1e-12
"""The floor on a priority. It keeps every step within reach, and every weight above 0."""


class SplitMix64:
    """A generator whose state is one integer, and which NumPy can draw from in bulk.

    csrc/replay/random.h advances the same array, so a seed gives the same samples on both back
    ends.
    """

    def __init__(self, seed: int, purpose: str) -> None:
        self.state = np.array([derive_seed(checks.seed(seed), "replay", purpose)], np.uint64)

    def units(self, n: int) -> np.ndarray:
        """Draw [n] float64 numbers in [0, 1)."""
        x = self.state + np.arange(1, n + 1, dtype=np.uint64) * np.uint64(_STRIDE)
        self.state[0] = x[-1]
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return ((x ^ x >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


def nothing_to_sample() -> UserError:
    return UserError("the replay buffer has no step to sample yet")


class UniformSampler:
    """Draws steps uniformly, with replacement."""

    def __init__(self, ring: Ring, *, seed: int = 0) -> None:
        self.ring, self._random = ring, SplitMix64(seed, "slots")
        self._slots = np.zeros(0, np.int64)

    def draw(self, n: int) -> np.ndarray:
        """Draw [n] slots, into an array that the next call overwrites."""
        if type(n) is not int or n != len(self._slots) or not n:
            self._slots = np.zeros(checks.count("n", n), np.int64)
        ring, slots = self.ring, self._slots
        if ring.native is not None:
            if not ring.native.draw(self._random.state, slots):
                raise nothing_to_sample()
            return slots
        if not len(ring):
            raise nothing_to_sample()
        done = 0
        while done < n:  # A slot with no step is drawn again.
            drawn = (self._random.units(n - done) * ring.index.totals[1]).astype(np.int64)
            kept = drawn[ring.index.is_step(drawn)]
            slots[done : done + len(kept)] = kept
            done += len(kept)
        return slots

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.state.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._random.state[:] = state["random"]


class PrioritizedDraw(NamedTuple):
    """The steps that a `PrioritizedSampler` drew."""

    slots: np.ndarray
    """[n] slots to read from the ring."""
    indices: Tensor
    """[n] int64 ids for `update`, which stay valid after a slot is overwritten."""
    weights: Tensor
    """[n] float32 weights for the loss: `(least priority in the ring / priority) ** beta`."""


class PrioritizedSampler:
    """Draws steps in proportion to `(|error| + eps) ** alpha` (Schaul et al., 2016).

    A new step gets the largest priority so far. One draw is made from each of n equal parts of the
    total. The sampler keeps up by itself with the steps that the ring gains and loses.
    """

    def __init__(self, ring: Ring, *, alpha: float = 0.6, eps: float = 1e-6, seed: int = 0) -> None:
        self.ring, self._random = ring, SplitMix64(seed, "slots")
        self._alpha, self._eps = checks.number("alpha", alpha), checks.number("eps", eps)
        self.tree = SumTree(ring.index.size)
        self._largest = np.ones(1, np.float32)
        self._n = -1
        self._native: Any = None
        if ring.extension is not None and self.tree.native is not None:
            arrays = {"random": self._random.state, "largest": self._largest}
            self._native = ring.extension.ReplayPriorities(
                ring.native, self.tree.native, arrays, self._alpha, self._eps, SMALLEST, LARGEST
            )
        self._refresh(np.arange(ring.index.totals[1]))
        ring.watchers.append(weakref.ref(self))

    def draw(self, n: int, beta: float = 1.0) -> PrioritizedDraw:
        """Draw `n` steps, into arrays that the next call overwrites."""
        if type(n) is not int or n != self._n:
            self._n = n = checks.count("n", n)
            self._arrays = np.zeros(n, np.int64), np.zeros(n, np.int64), np.zeros(n, np.float32)
            with torch.inference_mode(False):
                self._draw = PrioritizedDraw(
                    self._arrays[0], *map(torch.from_numpy, self._arrays[1:])
                )
        if type(beta) is not float or not 0 <= beta <= 1:
            beta = checks.number("beta", beta, 1)
        if not len(self.ring):
            raise nothing_to_sample()
        if self._native is not None:
            self._native.draw(beta, *self._arrays)
            return self._draw
        tree, (slots, indices, weights) = self.tree, self._arrays
        slots[:] = tree.find((np.arange(n) + self._random.units(n)) * (tree.total / n)).numpy()
        indices[:] = self.ring.index.stamps(slots)
        weights[:] = (tree.least / tree.priorities.numpy()[slots].astype(np.float64)) ** beta
        return self._draw

    def update(self, indices: Tensor, errors: Tensor) -> None:
        """Set priorities from [N] errors. Steps that were overwritten since are skipped."""
        if not (_plain(indices, torch.int64) and _plain(errors, torch.float32)):
            indices = torch.from_numpy(checks.integers("indices", indices))
            errors = checks.tensor("errors", errors).to("cpu", torch.float32).contiguous()
        shape = indices.shape
        if len(shape) != 1 or errors.shape != shape:
            shapes = f"{list(shape)} and {list(errors.shape)}"
            raise UserError(f"indices and errors must both be [N], got {shapes}")
        # If the native code refuses the input, the checks below say why.
        if self._native and self._native.update(indices.data_ptr(), errors.data_ptr(), shape[0]):
            return
        index, stamps, sizes = self.ring.index, indices.numpy(), errors.detach().double().numpy()
        unknown = (stamps < 0) | (stamps // index.lanes >= index.cursors[stamps % index.lanes])
        if unknown.any():
            raise UserError(f"indices must come from a sample, and {stamps[unknown][0]} did not")
        if not (finite := np.isfinite(sizes)).all():
            raise UserError(f"errors must be finite to be priorities, got {sizes[~finite][0]}")
        slots = stamps % index.size
        current = index.is_step(slots) & (index.stamps(slots) == stamps)
        with np.errstate(over="ignore"):
            priorities = (np.abs(sizes[current]) + self._eps) ** self._alpha
        priorities = priorities.clip(SMALLEST, LARGEST).astype(np.float32)
        self.tree.update(slots[current], priorities)
        self._largest[0] = priorities.max(initial=self._largest[0])

    def _refresh(self, slots: np.ndarray) -> None:
        """Update the tree for slots that gained or lost a step. The ring calls this."""
        if self._native is not None:
            self._native.refresh(slots)
        else:
            self.tree.update(slots, self.ring.index.is_step(slots) * self._largest)

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self._random.state.copy(),
            "largest": self._largest.item(),
            "priorities": self.tree.priorities[: self.ring.index.totals.item(1)].clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state. The ring's own state must be loaded first."""
        slots = np.arange(self.ring.index.totals[1])
        if not np.array_equal(state["priorities"].numpy() > 0, self.ring.index.is_step(slots)):
            raise UserError(
                "the saved priorities are not of this ring's steps; load the ring first"
            )
        self.tree.update(slots, state["priorities"])
        self._random.state[:], self._largest[0] = state["random"], state["largest"]


def _plain(x: Any, dtype: torch.dtype) -> bool:
    return type(x) is Tensor and x.dtype is dtype and x.is_cpu and x.is_contiguous()
