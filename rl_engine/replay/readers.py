"""Readers, which turn a ring's slots into n-step transitions or into sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.replay import checks
from rl_engine.replay.index import START, TERMINATED, TRUNCATED
from rl_engine.replay.layout import Key, nested
from rl_engine.replay.ring import Ring
from rl_engine.replay.storage import bits, host_zeros, raw_bytes, rows_of

Gamma = float | Sequence[float]


def checked_gamma(gamma: Gamma) -> float | tuple[float, ...]:
    if not isinstance(gamma, Sequence) or isinstance(gamma, str):
        return checks.number("gamma", gamma, 1)
    if not gamma:
        raise UserError("gamma must be a number or at least one of them, got none")
    return tuple(checks.number("gamma", each, 1) for each in gamma)


class Transitions:
    """Reads n-step transitions from a ring.

    A transition runs for k steps: `n_step`, or fewer at an episode's end or the newest step. Its
    "rewards" are `sum(gamma ** i * reward[i] for i in range(k))` and its "discounts" are `gamma **
    k`, or 0 if the episode terminated. So a target is `rewards + discounts * value` of its
    "next_observations". If `gamma` is G numbers, both have an axis of G after N.
    """

    def __init__(self, ring: Ring, *, gamma: Gamma, n_step: int = 1) -> None:
        self.ring, gammas = ring, np.array(checked_gamma(gamma))
        self.n_step = min(checks.count("n_step", n_step), ring.index.rows)
        self._heads = gammas.shape
        self._powers = gammas.reshape(-1) ** np.arange(self.n_step + 1)[:, None]
        self._rewards = ring.storage.tensors["rewards"]
        self._n = -1

    def read(self, slots: Any) -> dict[str, Nested]:
        """Read [N, ...] tensors on the storage's device. The next call may overwrite them."""
        ring = self.ring
        if not ring.copies_natively:
            slots = ring._steps_at(slots)
            return self._read_windows(slots, ring.index.windows(slots, self.n_step))
        if self._n < 0 or not self._native.read(slots, None):
            slots = ring._steps_at(slots)
            self._prepare(len(slots))
            self._native.read(slots, None)
        return self._sample

    def _read_windows(self, slots: np.ndarray, lengths: np.ndarray) -> dict[str, Nested]:
        """Read checked slots, with a given number of steps for each."""
        index = self.ring.index
        if self.ring.copies_natively:
            self._prepare(len(slots))
            self._native.read(slots, lengths)
            return self._sample
        steps = torch.from_numpy(index.moved(slots[:, None], np.arange(self.n_step)))
        rewards = rows_of(self._rewards, steps.to(self._rewards.device))
        terminated = index.flags[index.moved(slots, lengths - 1)] & TERMINATED != 0
        sample = nested(self.ring.gather(slots, index.moved(slots, lengths)).items())
        sample["rewards"], sample["discounts"] = self._summed(rewards, lengths, terminated)
        return sample

    def _summed(
        self, rewards: Tensor, lengths: np.ndarray, terminated: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Compute the "rewards" and "discounts" of windows from [N, n_step, ...] rewards."""
        n, each, device = len(rewards), rewards.shape[2:], rewards.device
        wide = torch.float32 if device.type == "mps" else torch.float64
        inside = torch.from_numpy(np.arange(self.n_step) < lengths[:, None]).to(device)
        terms = rewards.reshape(n, self.n_step, each.numel()).where(inside[..., None], 0).to(wide)
        total = torch.from_numpy(self._powers[:-1].T).to(device, wide) @ terms
        discounts = (self._powers[lengths] * ~terminated[:, None]).astype(np.float32)
        return (
            total.float().view(n, *self._heads, *each),
            torch.from_numpy(discounts).to(device).view(n, *self._heads),
        )

    def _prepare(self, n: int) -> None:
        """Allocate the tensors that the native reader fills."""
        if n == self._n:
            return
        ring, each = self.ring, self._rewards.shape[1:]
        assert ring.extension is not None
        tensors: dict[Key, Tensor] = {}

        def output(key: Key | None, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
            if key is None:
                return None
            tensors[key] = host_zeros((n, *shape), dtype)
            return raw_bytes(tensors[key])

        arrays = {
            "stored": raw_bytes(self._rewards),
            "powers": self._powers,
            "rewards": output(("rewards",), (*self._heads, *each), torch.float32),
            "discounts": output(("discounts",), self._heads, torch.float32),
        }
        sizes = n, self.n_step, self._powers.shape[1], each.numel()
        self._native = ring.extension.ReplayReader(ring.native, arrays, *sizes)
        for i, (column, _) in enumerate(ring.columns):
            if column.key != ("rewards",):
                keys = column.key, column.next_key
                self._native.output(i, *(output(k, column.shape, column.dtype) for k in keys))
        self._n, self._sample = n, nested(tensors.items())


class Sequences:
    """Reads sequences of up to `length` steps of one env, laid out as a collector's batch is.

    A sequence continues into the next episode, whose first step has "starts", unless
    `within_episode`. Where it runs out of steps, "valid" is false, action masks allow everything
    and all else is 0.
    """

    def __init__(self, ring: Ring, length: int, *, within_episode: bool = False) -> None:
        self.ring, self.length = ring, checks.count("length", length)
        self.within_episode = within_episode

    def read(self, slots: Any) -> dict[str, Nested]:
        """Read new [length, N, ...] tensors on the storage's device, beginning at [N] `slots`."""
        ring, index, device = self.ring, self.ring.index, self.ring.storage.device
        slots = ring._steps_at(slots)
        offsets, valid = self._offsets(slots)
        steps = index.moved(slots, offsets)
        padding = None if valid.all() else torch.from_numpy(~valid).to(device)
        batch = {}
        for key, x in ring.gather(steps.ravel(), index.moved(steps, 1).ravel()).items():
            batch[key] = x = x.unflatten(0, steps.shape)
            if padding is not None:
                bits(x)[padding] = int(key[0] in ("action_masks", "next_action_masks"))
        flags = index.flags[steps] * valid
        marks = {"starts": START, "terminated": TERMINATED, "truncated": TRUNCATED}
        found = {name: flags & bit != 0 for name, bit in marks.items()} | {"valid": valid}
        return nested(batch.items()) | {k: torch.from_numpy(x).to(device) for k, x in found.items()}

    def _offsets(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each step's distance in rows from its first slot, and whether it exists.

        Both are [length, N].
        """
        index, places = self.ring.index, np.arange(self.length)[:, None]
        if self.within_episode:
            valid = places < index.windows(slots, self.length)
            return places * valid, valid
        # Between two steps lie at most a final observation and the older frames of a first one.
        reach = np.arange(self.length * (self.ring.layout.history + 1))[:, None]
        steps = index.is_step(index.moved(slots, reach)) & (reach < index.newer(slots))
        valid = places < steps.sum(0)
        return np.argsort(~steps, axis=0, kind="stable")[: self.length] * valid, valid
