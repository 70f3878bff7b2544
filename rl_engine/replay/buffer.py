"""The replay buffer: a ring, a sampler and a reader, assembled from a config."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.replay import checks
from rl_engine.replay.hindsight import ComputeReward, Hindsight, check_goals
from rl_engine.replay.layout import BatchLayout
from rl_engine.replay.readers import Gamma, Sequences, Transitions, checked_gamma
from rl_engine.replay.ring import Ring, check_fits
from rl_engine.replay.samplers import PrioritizedSampler, UniformSampler, nothing_to_sample
from rl_engine.replay.storage import Folder, place_of
from rl_engine.settings import MayChange, Needs, Settings

_PRIORITY_BYTES = 5
# Slots to reserve for each expected step, since a final observation takes one too. The first
# covers episodes of any length, and the second is for when that much does not fit.
_AMPLE, _TIGHT = 2.0, 1.05


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Settings):
    """The size and place of a replay buffer, and how it is sampled."""

    buffer_size: MayChange[int] = 1_000_000
    """How many transitions to keep, over all envs. An episode's final observation counts as one."""
    buffer_on: MayChange[Literal["memory", "device", "disk"]] = "memory"
    """Where they are kept: main memory, the networks' device, or a memory-mapped file."""
    n_step: int = 1
    """How many rewards a sample sums before it bootstraps."""
    prioritized: bool = False
    """Sample transitions by the size of their last error, rather than uniformly."""
    priority_alpha: Annotated[float, Needs("prioritized")] = 0.6
    """A priority is the error to this power. 0 samples uniformly."""
    priority_beta: Annotated[float, Needs("prioritized")] = 0.4
    """How far importance weights correct for priorities at first. It rises to 1 over the run."""
    priority_eps: Annotated[float, Needs("prioritized")] = 1e-6
    """Added to each error, so that every transition can be drawn again."""
    hindsight: Literal["none", "future", "final", "episode"] = "none"
    """In a goal env, swap the goal for one that the episode reached: later, last or ever."""
    hindsight_share: Annotated[float, Needs("hindsight")] = 0.8
    """The share of samples that get such a goal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "buffer_size", "n_step")
        self._at_least(0, "priority_alpha", "priority_eps")
        self._fraction("priority_beta", "hindsight_share")


class Replay:
    """A replay buffer, which keeps a collector's batches and samples tensors on `device`.

    The first batch fixes the keys, shapes and number of envs. `folder` holds the file of a buffer
    on disk. With `history=k`, observations are stacks of k frames and each frame is stored once.
    Hindsight needs `compute_reward`; see `Hindsight`.

    With `expected_steps`, it takes only the memory for that many steps, and grows towards
    `buffer_size` if more arrive. That changes no sample, but growing replaces `ring` and `sampler`.
    """

    def __init__(
        self,
        config: ReplayConfig,
        *,
        gamma: Gamma,
        seed: int = 0,
        device: torch.device | str = "cpu",
        folder: Folder = None,
        history: int = 1,
        compute_reward: ComputeReward | None = None,
        expected_steps: int | None = None,
    ) -> None:
        if not isinstance(config, ReplayConfig):
            raise UserError(f"config must be a ReplayConfig, got {config!r}")
        if config.hindsight != "none" and not callable(compute_reward):
            raise UserError("hindsight needs compute_reward(achieved, desired), as a goal env has")
        self.config, self.gamma, self.device = config, checked_gamma(gamma), torch.device(device)
        self._seed, self._folder, self._compute_reward = checks.seed(seed), folder, compute_reward
        self._history = checks.count("history", history)
        expected = config.buffer_size if expected_steps is None else expected_steps
        self._expected = checks.count("expected_steps", expected)
        self._room: float = 0
        """How many steps of each env are sure to fit before the ring must grow."""
        self._on_host = self.device.type == "cpu"
        self.ring: Ring | None = None
        """The ring. It and `sampler` are None before the first batch."""
        self.sampler: Any = None
        self._reader: Any = None

    def __len__(self) -> int:
        """The number of transitions that can be sampled."""
        return 0 if self.ring is None else len(self.ring)

    @property
    def ready(self) -> bool:
        """Whether there is anything to sample."""
        return len(self) > 0

    def check_fits(self, example: Mapping[str, Nested]) -> None:
        """Raise, with the size needed, if a buffer for batches like `example` does not fit."""
        if self.ring is None:
            self._size_for(BatchLayout.of(example, self._history))

    def add(self, batch: Mapping[str, Nested]) -> None:
        """Copy in a batch of `[T, B, ...]` tensors.

        It needs "observations", "next_observations", "rewards", "terminated" and "truncated", and
        may have any others, such as "actions".
        """
        ring = self.ring
        if ring is None:
            ring = self._build(BatchLayout.of(batch, self._history))
        if self._room < math.inf:
            steps = sum(np.shape(batch.get("terminated", ()))[:1])  # The ring refuses a bad one.
            if steps > self._room:
                ring = self._make_room(ring, steps)
            self._room -= steps
        ring.add(batch)

    def sample(self, n: int, progress: float = 0.0, *, copy: bool = True) -> dict[str, Nested]:
        """Sample `[n, ...]` transitions, as `Transitions` describes them.

        A prioritised buffer adds "weights" and "indices", and its beta rises from `priority_beta`
        to 1 as `progress` goes from 0 to 1. With `copy=False` it is faster, but the next call may
        overwrite the dict and its tensors.
        """
        sample = self._read(self._reader, n, progress)
        return apply(torch.clone, sample) if copy else sample

    def sample_sequences(
        self, n: int, length: int, progress: float = 0.0, *, within_episode: bool = False
    ) -> dict[str, Nested]:
        """Sample new `[length, n, ...]` tensors, as `Sequences` describes them.

        Each sequence begins at a step that is drawn as in `sample`. The [n] "weights" and "indices"
        refer to that step.
        """
        if self.ring is None:
            raise nothing_to_sample()
        reader = Sequences(self.ring, length, within_episode=within_episode)
        sample = self._read(reader, n, progress)
        return sample | {k: sample[k].clone() for k in ("weights", "indices") if k in sample}

    def update_priorities(self, indices: Tensor, errors: Tensor) -> None:
        """Set priorities from a sample's "indices" and its [N] errors, of either sign."""
        if not self.config.prioritized:
            raise UserError("update_priorities needs a replay buffer with prioritized=True")
        if self.sampler is None:
            raise nothing_to_sample()
        self.sampler.update(indices, errors)

    def state_dict(self) -> dict[str, Any]:
        """Return views of the filled part. Save or copy them before the next `add`."""
        if self.ring is None:
            return {}
        state = {"ring": self.ring.state_dict(), "sampler": self.sampler.state_dict()}
        if isinstance(self._reader, Hindsight):
            state["hindsight"] = self._reader.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state:
            self.ring = self.sampler = self._reader = None
            return
        layout = BatchLayout.from_state_dict(state["ring"]["layout"])
        for name, saved, own in (
            ("prioritized", "priorities" in state["sampler"], self.config.prioritized),
            ("history", layout.history, self._history),
        ):
            if saved != own:
                raise UserError(f"the saved replay has {name}={saved}, and this one {own}")
        self._restore(state, layout, int(state["ring"]["index"]["cursors"].max()))

    def _make_room(self, ring: Ring, steps: int) -> Ring:
        """Return a ring that has its full size, or overwrites nothing in the next `steps`."""
        most = self._history + 1  # the slots of a step that is a whole episode
        written = int(ring.index.cursors.max())
        if not self._holds(ring, written + steps * most):
            ring = self._restore(self.state_dict(), ring.layout, written + steps * most)
        full = ring.index.size >= self.config.buffer_size
        self._room = math.inf if full else (ring.index.rows - written) // most
        return ring

    def _holds(self, ring: Ring, rows: int) -> bool:
        return ring.index.rows >= rows or ring.index.size >= self.config.buffer_size

    def _restore(self, state: Mapping[str, Any], layout: BatchLayout, rows: int) -> Ring:
        """Load `state` into a ring of at least `rows` slots for each env, or of the full size."""
        before, ring, self._room = (self.ring, self.sampler, self._reader), self.ring, 0
        try:
            if ring is None or not self._holds(ring, rows):
                ring = self._build(layout if ring is None else ring.layout, rows)
            ring.load_state_dict(state["ring"])
        except UserError:
            self.ring, self.sampler, self._reader = before
            raise
        self.sampler.load_state_dict(state["sampler"])
        if isinstance(self._reader, Hindsight) and "hindsight" in state:
            self._reader.load_state_dict(state["hindsight"])
        return ring

    def _read(self, reader: Any, n: int, progress: float) -> dict[str, Nested]:
        if self.sampler is None:
            raise nothing_to_sample()
        config = self.config
        if config.prioritized:
            if type(progress) is not float or not 0 <= progress <= 1:
                progress = min(checks.number("progress", progress), 1.0)
            beta = 1 - (1 - config.priority_beta) * (1 - progress)
            slots, indices, weights = self.sampler.draw(n, beta)
            sample = reader.read(slots)
            sample["indices"], sample["weights"] = indices, weights
        else:
            sample = reader.read(self.sampler.draw(n))
        return sample if self._on_host else apply(lambda x: x.to(self.device), sample)

    def _size_for(self, layout: BatchLayout, rows: int = 0) -> int:
        """Return the slots to allocate, or raise if they do not fit.

        They cover the expected steps, or `rows` for each env if that is more.
        """
        config = self.config
        if config.hindsight != "none":
            check_goals(layout)
        place = place_of(config.buffer_on, self.device, self._folder)
        rows = max(rows, -(-self._expected // layout.lanes) + layout.history + 2)

        def checked(factor: float) -> int:
            size = min(math.ceil(rows * factor) * layout.lanes, config.buffer_size)
            check_fits(layout, size, place, _PRIORITY_BYTES * config.prioritized)
            return size

        with contextlib.suppress(UserError):
            return checked(_AMPLE)
        return checked(_TIGHT)

    def _build(self, layout: BatchLayout, rows: int = 0) -> Ring:
        config, seed, size = self.config, self._seed, self._size_for(layout, rows)
        ring = Ring(layout, size, on=config.buffer_on, device=self.device, folder=self._folder)
        if config.prioritized:
            alpha, eps = config.priority_alpha, config.priority_eps
            self.sampler = PrioritizedSampler(ring, alpha=alpha, eps=eps, seed=seed)
        else:
            self.sampler = UniformSampler(ring, seed=seed)
        self._reader = Transitions(ring, gamma=self.gamma, n_step=config.n_step)
        if config.hindsight != "none" and self._compute_reward is not None:
            strategy, share = config.hindsight, config.hindsight_share
            self._reader = Hindsight(
                self._reader, self._compute_reward, strategy=strategy, share=share, seed=seed
            )
        self.ring, self._room = ring, 0
        return ring
