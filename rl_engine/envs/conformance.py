"""Tests an env against the `Env` protocol, by playing it at random."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import masking, space_layout
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.factory import make
from rl_engine.envs.protocol import Step
from rl_engine.envs.transforms import NormalizeObservations, NormalizeRewards, Transform
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.runs import serialization
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import describe

_REPLAYED_STEPS = 20


@own_generators()
def check(env: Any, *, steps: int = 300, seed: int = 0) -> None:
    """Raise `UserError` for the first rule that `env` breaks, and warn of what looks wrong.

    `env` is whatever `make` takes, or an env itself of any kind, which is left open and needs a
    reset afterwards. Give enough `steps` for some episodes to end.
    """
    if isinstance(env, str) or (
        callable(env) and (isinstance(env, type) or not hasattr(env, "step"))
    ):
        with closing(make(env, EnvConfig(num_envs=3, native_env=False))) as made:
            return _ConformanceTest(made, seed).run(steps)
    with _frozen(env):
        return _ConformanceTest(_as_batch(env), seed).run(steps)


@contextmanager
def _frozen(env: Any) -> Iterator[None]:
    """Freeze the normalisers around `env`, or the same seed would not give the same steps."""
    learning = []
    while isinstance(env, Transform):
        if isinstance(env, NormalizeObservations | NormalizeRewards) and env.training:
            learning.append(env)
        env = env.env
    try:
        for each in learning:
            each.training = False
        yield
    finally:
        for each in learning:
            each.training = True


def _as_batch(env: Any) -> Any:
    """Pass an env that is already made through `make`."""

    def factory() -> Any:
        return env

    spec = getattr(env, "spec", None)
    inner = env.unwrapped if isinstance(env, gymnasium.Env) else env
    factory.__name__ = str(getattr(env, "name", spec.id if spec else type(inner).__name__))
    return make(factory, EnvConfig(num_envs=1))


def random_actions(
    space: Space[Any], masks: Nested | None, rows: int, generator: np.random.Generator
) -> Nested:
    """Draw [rows, ...] actions on the CPU, within the bounds and the masks."""
    if (named := space_layout.parts(space)) is not None:
        return {
            key: random_actions(part, masks and masks.get(key), rows, generator)
            for key, part in named.items()
        }
    shape, (low, high) = (rows, *(space.shape or ())), space_layout.bounds(space)
    if isinstance(space, Box):
        low, high = low.astype(np.float64), high.astype(np.float64)
        low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
        high = np.where(np.isfinite(high), high, np.maximum(low, -1) + 2)
        return torch.from_numpy(generator.uniform(low, high, shape)).float()
    sizes = masking.choices(space)
    scores = torch.from_numpy(generator.random((rows, sum(sizes))))
    if masks is not None:
        scores += masks.cpu()
    picks = torch.stack([x.argmax(1) for x in scores.split(sizes, 1)], 1)
    return picks.reshape(shape) + torch.tensor(low)


class _ConformanceTest:
    """The checks of one env. `make` has already put those of shapes and NaN around it."""

    def __init__(self, env: Any, seed: int) -> None:
        self._env, self._seed = env, seed
        self._generator = np.random.default_rng(seed)
        self._waiting = torch.zeros(env.num_envs, dtype=torch.bool)  # ended, and not yet restarted
        self._always_valid: bool | None = None
        self._warned_of_bounds = False
        self._ends = self._ends_like_starts = self._moves = 0

    def run(self, steps: int) -> None:
        first = self._reset()
        played = list(self._play(first, steps))
        self._require(_same(self._reset(), first), "the same seed gave other first observations")
        self._replay(played[: _REPLAYED_STEPS * 5], "the same seed and actions gave other results")
        self._check_restart(self._check_state())
        if not self._ends:
            self._warn(f"no episode ended in {steps} steps, so the ends were not checked")
        elif self._ends == self._ends_like_starts >= 5 and self._moves:
            self._warn(
                "at every end, next_observations was the first observation of the next episode. It "
                "must be the final one of the episode that ended"
            )

    def _reset(self) -> Step:
        step = _copy(self._env.reset(self._seed))
        self._require(step.starts.all(), "reset() must set starts in every row")
        self._waiting = torch.zeros_like(self._waiting)
        self._check_bounds(step.observations)
        return step

    def _play(self, step: Step, count: int) -> Iterator[tuple[Nested, Step]]:
        space, rows = self._env.action_space, self._env.num_envs
        for _ in range(count):
            actions = random_actions(space, step.action_masks, rows, self._generator)
            before, step = step, self._step(actions)
            self._check_transition(before, step)
            yield actions, step

    def _replay(self, played: list[tuple[Nested, Step]], fault: str) -> None:
        for index, (actions, wanted) in enumerate(played):
            step = self._step(actions)
            self._require(_same(step, wanted), f"{fault}, at step {index + 1}")
            self._waiting = _waiting_after(self._waiting, step)

    def _step(self, actions: Nested) -> Step:
        given = apply(lambda x: x.to(self._env.device, copy=True), actions)
        step = _copy(self._env.step(given))
        kept = all(leaves(apply(lambda a, b: a.cpu().equal(b), given, actions)))
        self._require(kept, "step() must not change the actions that it is given")
        return step

    def _check_transition(self, before: Step, step: Step) -> None:
        require = self._require
        require(
            self._always_valid in (None, step.valid is None),
            "step() must give valid as None always or never",
        )
        self._always_valid = step.valid is None
        require(
            _paths(step.action_masks) == _paths(before.action_masks),
            "the same parts of the action space must have masks on every step",
        )
        valid = torch.ones_like(step.starts) if step.valid is None else step.valid
        ended = step.terminated | step.truncated
        require(
            not (~valid & (ended | (step.rewards != 0))).any(),
            "a row that is not valid must have a reward of 0, and neither flag set",
        )
        require(
            not (self._waiting & valid).any(),
            "an episode ended, and the next transition came with no start in between. Set starts "
            "on the first observation of an episode, and valid to false on a step spent resetting",
        )
        require(
            not (step.starts & ~ended & ~self._waiting).any(),
            "starts was set in a row whose episode had not ended",
        )
        unchanged = _equal_rows(step.observations, step.next_observations)
        require(
            not (valid & ~ended & ~unchanged).any(),
            "within an episode, observations and next_observations must be equal",
        )
        self._waiting = _waiting_after(self._waiting, step)
        self._ends += int(ended.sum())
        self._ends_like_starts += int((ended & step.starts & unchanged).sum())
        self._moves += int((~ended & ~_equal_rows(before.observations, step.observations)).sum())
        self._check_bounds(step.next_observations)

    def _check_bounds(self, observations: Nested) -> None:
        values = named_leaves(observations, "observations")
        for path, leaf in space_layout.leaf_spaces(self._env.observation_space, "observations"):
            x = values[path].numpy()
            low, high = (np.asarray(bound).astype(x.dtype) for bound in space_layout.bounds(leaf))
            if not self._warned_of_bounds and ((x < low) | (x > high)).any():
                self._warned_of_bounds = True
                self._warn(f"{path}, from {x.min():g} to {x.max():g}, are outside {leaf}")

    def _check_state(self) -> Step:
        """Save through files, as a checkpoint does, and load after the env has moved on."""
        *_, (_, last) = self._play(self._reset(), 3)
        waiting = self._waiting
        try:
            state = self._env.state_dict()
        except Exception as error:
            raise self._fault(f"state_dict() raised {describe(error)}") from error
        played = list(self._play(last, _REPLAYED_STEPS))
        with tempfile.TemporaryDirectory() as folder:
            try:
                serialization.write(Path(folder), state)
            except TypeError as error:
                raise self._fault(str(error)) from None
            step = _copy(self._env.load_state_dict(serialization.read(Path(folder), copy=True)))
        if step.starts.any():
            self._require(step.starts.all(), "load_state_dict() must start every row or none")
            self._waiting = torch.zeros_like(waiting)
            return step
        fault = "load_state_dict() set no starts, so it claims to restore its episodes, but "
        restored = _equal_rows(step.observations, last.observations).all()
        self._require(restored, fault + "it gave other observations. Is state_dict() a copy?")
        self._waiting = waiting
        self._replay(played, fault + "the same actions then gave other results")
        return played[-1][1]

    def _check_restart(self, before: Step) -> None:
        if not hasattr(self._env, "restart"):
            return
        rows = torch.arange(self._env.num_envs) % 2 == 0
        step = _copy(self._env.restart(rows.to(self._env.device, copy=True)))
        self._require(step.starts.equal(rows), "restart(rows) must set starts in those rows alone")
        kept = _equal_rows(step.observations, before.observations)
        self._require((kept | rows).all(), "restart(rows) must leave the other rows as they were")
        self._waiting = self._waiting & ~rows
        list(self._play(step, 3))

    def _require(self, holds: Any, rule: str) -> None:
        if not holds:
            raise self._fault(rule)

    def _fault(self, text: str) -> UserError:
        return UserError(f"env {self._env.name}: {text}")

    def _warn(self, text: str) -> None:
        warnings.warn(f"env {self._env.name}: {text}", stacklevel=2)


def _waiting_after(waiting: Tensor, step: Step) -> Tensor:
    return (waiting | step.terminated | step.truncated) & ~step.starts


def _copy(step: Step) -> Step:
    return Step._make(
        None if x is None else apply(lambda t: t.to("cpu", copy=True), x) for x in step
    )


def _paths(masks: Nested | None) -> set[str]:
    return set() if masks is None else set(named_leaves(masks, "masks"))


def _equal_rows(a: Nested, b: Nested) -> Tensor:
    rows = apply(lambda x, y: (x == y).reshape(len(x), -1).all(1), a, b)
    return torch.stack(leaves(rows)).all(0)


def _same(a: Step, b: Step) -> bool:
    """Compare two steps to within rounding, since a GPU simulator may add in any order."""
    ours, theirs = (named_leaves(step._asdict(), "") for step in (a, b))
    return ours.keys() == theirs.keys() and all(
        x is y if x is None or y is None else torch.allclose(x, y, 1e-4, 1e-5, equal_nan=True)
        for x, y in ((ours[key], theirs[key]) for key in ours)
    )
