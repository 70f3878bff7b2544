"""Checks that a trajectory from a database is one that the run can learn from."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary

from rl_engine.collect import Collector
from rl_engine.distributed import acting_state
from rl_engine.distributed.messages import PayloadError, Trajectory
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.distributed.store.protocol import check_size
from rl_engine.distributed.store.schema import key_of
from rl_engine.envs import Env, masking, space_layout
from rl_engine.errors import UserError
from rl_engine.nested import Nested, named_leaves
from rl_engine.replay.layout import BatchLayout

_ROUNDING = 1e-5  # the rounding allowed in a real action, relative to its bound


class TrajectoryChecker:
    """Checks trajectories against one step of `env`, which must have transforms of its own.

    With `history=k`, observations go to a replay buffer as stacks of k frames.
    """

    def __init__(self, env: Env, algorithm: Any, *, history: int = 1) -> None:
        with acting_state.trial_acting(algorithm):
            example = next(Collector(env, algorithm.act, steps=1, seed=0))
        self._forms = _forms(example, lead=2) | {"valid": ((), torch.bool)}
        self._statistics = _forms(SharedMoments(env).state_dict(), lead=0)
        self._actions, self._head, self._history = env.action_space, algorithm.actor.head, history
        self._ranges = dict(_ranges(env.action_space, "actions", reals=True))
        for name in ("observations", "next_observations"):
            self._ranges |= _ranges(env.observation_space, name, reals=False)

    def read(self, key: str, payload: bytes, run: str) -> Trajectory:
        """Decode and check a trajectory, or raise `PayloadError` with the reason."""
        try:
            check_size("it", payload)
            found = Trajectory.decode(payload)
            if key != key_of(found.sampler, found.sequence):
                raise PayloadError("it is not the trajectory that its key names")
            if not found.sampler.startswith(run):
                raise PayloadError("it was made for another run of this name")
            self._check(found)
        except (UserError, RecursionError, OverflowError) as error:
            raise PayloadError(str(error)) from None
        return found

    def _check(self, found: Trajectory) -> None:
        batch = {"valid": torch.ones(found.batch["starts"].shape, dtype=torch.bool), **found.batch}
        _compare(_forms(batch, lead=2), self._forms)
        _compare(_forms(found.statistics, lead=0), self._statistics)
        arrays = {name: _array(x) for name, x in named_leaves(batch, "").items()}
        statistics = {k: _array(x) for k, x in named_leaves(found.statistics, "statistics").items()}
        scores = {"returns": np.array([*found.returns, *found.lengths, *found.sums], np.float64)}
        for name, x in (arrays | statistics | scores).items():
            if x.dtype.kind == "f" and not space_layout.all_finite(x):
                raise PayloadError(f"{name} holds NaN or infinity")
        for name, x in statistics.items():
            if not name.endswith(".mean") and (x < 0).any():
                raise PayloadError(f"{name} is negative")
        for name, (low, high) in self._ranges.items():
            if ((arrays[name] < low) | (arrays[name] > high)).any():
                raise PayloadError(f"{name} holds values outside its space")
        if found.episodes > arrays["valid"].size:
            raise PayloadError("it counts more episodes than steps")
        if "draws" in batch and (count := self._head.layout.discrete):
            chosen = self._head.draws(batch["actions"])[:, :count]
            if not torch.equal(chosen, batch["draws"].flatten(0, 1)[:, :count]):
                raise PayloadError("its draws are not those of its actions")
        self._check_masks(batch, arrays)
        if self._history > 1:
            BatchLayout.of(batch, self._history)  # raises unless the frames slide

    def _check_masks(self, batch: Mapping[str, Nested], arrays: Mapping[str, np.ndarray]) -> None:
        valid = arrays["valid"]
        for side in ("action_masks", "next_action_masks"):
            if side not in batch or not valid.any():
                continue
            for name, space, _ in masking.masked_leaves(self._actions, batch[side], side):
                mask = arrays[name][valid]
                if masking.dead_ends(space, mask).any():
                    raise PayloadError(f"{name} allows no action")
                if side == "action_masks":
                    actions = arrays[name.replace(side, "actions", 1)][valid]
                    choices = (actions - getattr(space, "start", 0)).reshape(len(mask), -1)
                    offsets = np.cumsum([0, *masking.choices(space)[:-1]])
                    if not np.take_along_axis(mask, choices + offsets, 1).all():
                        raise PayloadError(f"it takes an action that {name} forbids")


def _array(x: torch.Tensor) -> np.ndarray:
    return (x.float() if x.dtype is torch.bfloat16 else x).numpy()


def _forms(tree: Mapping[str, Nested], *, lead: int) -> dict[str, Any]:
    """Return each leaf's shape after the first `lead` axes, and its dtype."""
    forms = {}
    for name, x in named_leaves(tree, "").items():
        if not isinstance(x, torch.Tensor):
            raise PayloadError(f"{name} is not a tensor")
        forms[name] = tuple(x.shape[lead:]), x.dtype
    return forms


def _compare(forms: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if odd := sorted(map(str, forms.keys() ^ wanted.keys())):
        raise PayloadError(f"it {'lacks' if odd[0] in wanted else 'has a stray'} {odd[0]:.100}")
    for name, form in forms.items():
        if form != wanted[name]:
            got, want = (f"{dtype} {list(shape)}" for shape, dtype in (form, wanted[name]))
            raise PayloadError(f"{name} is {got}, and the run's is {want}")


def _ranges(space: Any, name: str, *, reals: bool) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield the least and greatest value of each part of a space.

    A Box counts only with `reals`, since observations often leave their bounds.
    """
    for path, leaf in space_layout.leaf_spaces(space, name):
        if isinstance(leaf, MultiBinary):
            yield path, (0, 1)
        elif not isinstance(leaf, Box):
            sizes = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
            first = np.asarray(leaf.start, np.int64)
            yield path, (first, first + sizes - 1)
        elif reals:
            low, high = (np.asarray(x, np.float64) for x in (leaf.low, leaf.high))
            slack = _ROUNDING * (1 + sum(np.where(np.isfinite(x), abs(x), 0) for x in (low, high)))
            yield path, (low - slack, high + slack)
