"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.replay import checks
from rl_engine.replay.index import TERMINATED
from rl_engine.replay.layout import BatchLayout
from rl_engine.replay.readers import Transitions
from rl_engine.replay.samplers import SplitMix64
from rl_engine.replay.storage import bits, rows_of

ComputeReward = Callable[[Nested, Nested], Any]
STRATEGIES = ("future", "final", "episode")
_SIDES = ("observations", "next_observations")


def check_goals(layout: BatchLayout) -> None:
    """Raise unless the observations have an achieved and a desired goal of the same form."""
    achieved, desired = (
        {c.key[2:]: c[1:] for c in layout.columns if c.key[:2] == ("observations", name)}
        for name in ("achieved_goal", "desired_goal")
    )
    if not achieved or not desired:
        raise UserError("hindsight needs Dict observations with achieved_goal and desired_goal")
    if achieved != desired:
        raise UserError("hindsight needs achieved_goal and desired_goal of one shape and dtype")


class Hindsight:
    """Reads `transitions`, and relabels a `share` of them with a goal that their episode achieved.

    That goal is from this step or a later one ("future"), the last one stored ("final"), or any
    ("episode"). `compute_reward(achieved, desired)` takes [M, ...] goals and returns [M] rewards,
    or those and [M] bools that say where the episode would terminate.
    """

    def __init__(
        self,
        transitions: Transitions,
        compute_reward: ComputeReward,
        *,
        strategy: str = "future",
        share: float = 0.8,
        seed: int = 0,
    ) -> None:
        if strategy not in STRATEGIES:
            raise UserError(f"strategy must be one of {', '.join(STRATEGIES)}; got {strategy!r}")
        if not callable(compute_reward):
            raise UserError(f"compute_reward must be a function, got {compute_reward!r}")
        ring = self.ring = transitions.ring
        check_goals(ring.layout)
        self._transitions, self._compute_reward = transitions, compute_reward
        self._strategy, self._share = strategy, checks.number("share", share, 1)
        self._random = SplitMix64(seed, "goals")
        self._observations = ring.storage.tensors["observations"]
        self._desired = [
            c for c, _ in ring.columns if c.key[:2] == ("observations", "desired_goal")
        ]

    def read(self, slots: Any) -> dict[str, Nested]:
        """Read as `Transitions.read` does. Every reward of an n-step window uses the new goal."""
        index, transitions = self.ring.index, self._transitions
        slots = self.ring._steps_at(slots)
        lengths = index.windows(slots, transitions.n_step)
        chosen, places = self._random.units(2 * len(slots)).reshape(2, -1)
        rows = np.flatnonzero(chosen < self._share)
        if not len(rows):
            return transitions._read_windows(slots, lengths)
        goals = self._goal_slots(slots[rows], places[rows])
        rewards, lengths[rows], terminated = self._relabel(slots[rows], lengths[rows], goals)

        sample = transitions._read_windows(slots, lengths)
        relabelled = self._on_device(rows)
        summed = transitions._summed(rewards, lengths[rows], terminated)
        sample["rewards"][relabelled], sample["discounts"][relabelled] = summed
        achieved = self._read("achieved_goal", goals)
        for column in self._desired:
            goal, now, then = achieved, *(sample[k]["desired_goal"] for k in _SIDES)
            for name in column.key[2:]:
                goal, now, then = goal[name], now[name], then[name]
            stack = column.joined(bits(goal)[:, None].expand(-1, column.frames, *goal.shape[1:]))
            bits(now)[relabelled] = bits(then)[relabelled] = stack
        return sample

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.state.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._random.state[:] = state["random"]

    def _goal_slots(self, slots: np.ndarray, places: np.ndarray) -> np.ndarray:
        index = self.ring.index
        newer, ahead = index.newer(slots), index.ahead[slots]
        later = np.where(ahead > 0, ahead, newer)
        if self._strategy == "final":
            return index.moved(slots, later)
        earlier = np.zeros_like(later)
        if self._strategy == "episode":
            earlier = np.minimum(index.behind[slots], index.rows - 1 - newer)
        return index.moved(slots, 1 - earlier + (places * (earlier + later)).astype(np.int64))

    def _relabel(
        self, slots: np.ndarray, lengths: np.ndarray, goals: np.ndarray
    ) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Return the [M, n_step, ...] rewards and [M] lengths and terminations under new goals."""
        index, n_step = self.ring.index, self._transitions.n_step
        steps = index.moved(slots[:, None], np.minimum(np.arange(n_step), lengths[:, None] - 1))
        reached = index.moved(steps.ravel(), 1)
        rewards, ends = self._rewards_for(
            reached, self._read("achieved_goal", goals.repeat(n_step))
        )
        terminated = index.flags[steps.ravel()] & TERMINATED != 0
        if ends is not None:
            # An end that the real goal does not explain, such as a fall, is kept.
            if terminated.any():
                real = self._read("desired_goal", steps.ravel()[terminated])
                explained: Any = self._rewards_for(reached[terminated], real)[1]
                terminated[terminated] = ~explained
            terminated |= ends
        terminated = terminated.reshape(steps.shape)
        ended = terminated.any(1)
        lengths = np.where(ended, terminated.argmax(1) + 1, lengths)
        return rewards.unflatten(0, steps.shape), lengths, ended

    def _rewards_for(
        self, reached: np.ndarray, desired: Nested
    ) -> tuple[Tensor, np.ndarray | None]:
        result = self._compute_reward(self._read("achieved_goal", reached), desired)
        rewards, ends = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        stored = self.ring.storage.tensors["rewards"]
        rewards = _checked("rewards", rewards, (len(reached), *stored.shape[1:])).to(stored)
        if ends is not None:
            ends = _checked("terminations", ends, reached.shape).bool().numpy(force=True)
        return rewards, ends

    def _read(self, name: str, slots: np.ndarray) -> Nested:
        relabelled = self._on_device(slots)
        return apply(lambda column: rows_of(column, relabelled), self._observations[name])

    def _on_device(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(self.ring.storage.device)


def _checked(name: str, values: Any, shape: tuple[int, ...]) -> Tensor:
    x = checks.tensor(f"the {name} from compute_reward", values)
    if x.shape != shape:
        raise UserError(
            f"compute_reward must give {name} of shape {list(shape)} for {shape[0]} goals, "
            f"got {list(x.shape)}"
        )
    return x
