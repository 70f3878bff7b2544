"""Detects wrappers that change observations by running statistics, which no policy would keep.

A user's own wrapper is tested by what it does. Two copies of it are shown different made-up
observations, and after a reset the same ones. The real env and the wrapper itself are not touched.
"""

import copy
import itertools
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rl_engine.envs import space_layout
from rl_engine.envs.seeding import seed_globals
from rl_engine.envs.wrappers import copies_have, is_a, layers
from rl_engine.errors import UserError
from rl_engine.runs.seeds import own_generators

_EPISODE_STEPS = 32  # long enough for a buffer of recent frames to forget the episode before
_PAST_EPISODES = 4
_COUNTER_JUMP = 10**7  # added to a wrapper's counters, to get past a warm-up
_MAX_DEPTH = 4
_MAX_ITEMS = 4096  # of one list or dict
_INHERITED = frozenset(vars(gymnasium.Wrapper(gymnasium.Env())))

Path = tuple[Any, ...]


def refuse_observation_statistics(name: str, env: Any) -> None:
    """Raise `UserError` if a wrapper of `env` changes observations by running statistics."""
    chain = layers(env)
    if isinstance(chain[-1], SyncVectorEnv):
        chain += layers(chain[-1].envs[0])
    found = [type(layer).__name__ for layer in chain if _learns_from_observations(layer)]
    if isinstance(vector := chain[-1], AsyncVectorEnv) and copies_have(vector, "obs_rms"):
        flag = "update_running_mean"
        if not copies_have(vector, flag) or any(vector.get_attr(flag)):
            found.append("NormalizeObservation")
    if found:
        raise UserError(
            f"env {name} is wrapped in {found[0]}, whose running statistics would not be saved, so "
            "the trained policy would meet other observations. Remove that wrapper, and use "
            "--normalize-observations (normalize_observations=True)"
        )


def _learns_from_observations(layer: Any) -> bool:
    own = getattr(layer, "__dict__", {})
    if "obs_rms" in own:
        return getattr(layer, "update_running_mean", True)
    if is_a(layer, "NormalizeObservations"):  # our own
        return layer.training
    if not isinstance(layer, gymnasium.Wrapper | VectorWrapper):
        return False
    if type(layer).__module__.startswith(("gymnasium.", "stable_baselines3.")):
        return False
    # A vector env may give tensors. A wrapper that needs more than a fake env cannot be tested.
    for as_tensors in (False, True) if isinstance(layer, VectorWrapper) else (False,):
        with own_generators(), warnings.catch_warnings(action="ignore"), suppress(Exception):
            return _remembers(layer, as_tensors)
    return False


def _remembers(wrapper: Any, as_tensors: bool) -> bool:
    """Return whether earlier episodes' observations stay in its floats and change its output."""
    if not _may_change_observations(wrapper, as_tensors):
        return False
    first = _WrapperCopy(wrapper, as_tensors)
    first.play(seed=0, steps=2)
    if not _differ(_floats(wrapper), _floats(first.wrapper)):
        return False
    second = _WrapperCopy(wrapper, as_tensors)
    second.play(seed=1, steps=2)
    for episode in range(_PAST_EPISODES):
        first.play(seed=2 + 2 * episode)
        second.play(seed=3 + 2 * episode)
    _advance_counters(wrapper, first.wrapper, second.wrapper)
    shown = [_floats_in(x.play(seed=100)) for x in (first, second)]
    kept = [_floats(x.wrapper) for x in (first, second)]
    shared = kept[0].keys() & kept[1].keys()
    return _differ(*shown) and _differ(*({key: x[key] for key in shared} for x in kept))


def _may_change_observations(wrapper: Any, as_tensors: bool) -> bool:
    """Return whether it holds an array of floats, or uses the observation of a reset.

    Other wrappers are not given made-up steps, which one that logs would write down.
    """
    before = _floats(wrapper)
    if any(x.ndim for x in before.values()):
        return True
    passes_on = type(wrapper).reset in (gymnasium.Wrapper.reset, VectorWrapper.reset)
    if passes_on or not any(_contents(wrapper)):
        return False
    trial = _WrapperCopy(wrapper, as_tensors)
    shown = trial.play(seed=0, steps=0)
    return shown is not trial.inner.first or _differ(before, _floats(trial.wrapper))


class _WrapperCopy:
    """A copy of a wrapper, around a fake of the env inside it."""

    def __init__(self, wrapper: Any, as_tensors: bool) -> None:
        kind = _FakeVectorEnv if isinstance(wrapper, VectorWrapper) else _FakeSingleEnv
        self.inner = kind(wrapper.env, as_tensors)
        memo: dict[int, Any] = {id(x): self.inner for x in layers(wrapper.env)}
        for _, _, value in _contents(wrapper):
            if isinstance(value, torch.nn.Module):  # An encoder's weights may be large.
                memo |= {id(x): x for x in value.parameters()}
        self.wrapper = memo[id(wrapper)] = object.__new__(type(wrapper))
        vars(self.wrapper).update(copy.deepcopy(vars(wrapper), memo))
        self._actions = copy.deepcopy(wrapper.action_space)

    def play(self, seed: int, steps: int = _EPISODE_STEPS) -> Any:
        """Play an episode whose observations follow `seed`, and return the last of them."""
        seed_globals(0)
        self._actions.seed(0)
        self.inner.draw(seed)
        observation, _ = self.wrapper.reset(seed=0)
        action = self.inner.converted(self._actions.sample())
        for _ in range(steps):
            observation = self.wrapper.step(copy.deepcopy(action))[0]
        return observation


class _FakeEnv:
    """An env with random observations, no rewards and no ends, and another's plain attributes."""

    def __init__(self, env: Any, as_tensors: bool) -> None:
        self._layers, self._as_tensors = layers(env), as_tensors
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)

    def __getattr__(self, name: str) -> Any:
        plain = int | float | str | np.ndarray | np.generic | gymnasium.Space | torch.device
        for layer in vars(self).get("_layers", ()):
            if isinstance(value := getattr(layer, name, None), plain):
                return copy.deepcopy(value)
        raise AttributeError(name)

    def draw(self, seed: int) -> None:
        self.observation_space.seed(seed)
        self._drawn = itertools.cycle([self.observation_space.sample() for _ in range(3)])

    def converted(self, value: Any) -> Any:
        if not self._as_tensors:
            return copy.deepcopy(value)
        if isinstance(value, dict):
            return {key: self.converted(x) for key, x in value.items()}
        return torch.tensor(value, device=getattr(self, "device", None))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._np_random: Any = np.random.default_rng(0)
        self.first = self.converted(next(self._drawn))
        return self.first, defaultdict(float)


class _FakeSingleEnv(_FakeEnv, gymnasium.Env[Any, Any]):
    def step(self, action: Any) -> Any:
        return self.converted(next(self._drawn)), 0.0, False, False, defaultdict(float)


class _FakeVectorEnv(_FakeEnv, VectorEnv[Any, Any, Any]):
    def step(self, actions: Any) -> Any:
        zeros = (np.zeros(self.num_envs, kind) for kind in (np.float32, bool, bool))
        return *map(self.converted, (next(self._drawn), *zeros)), defaultdict(float)


def _contents(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Yield everything that `value` holds, each after its path and its container."""
    if isinstance(value, dict | list | tuple | deque):
        holder = value
    else:
        holder = getattr(value, "__dict__", {})
    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
    foreign = gymnasium.Env | VectorEnv | gymnasium.Space | type | ModuleType | FunctionType
    for key, item in itertools.islice(items, _MAX_ITEMS):
        if isinstance(item, foreign | torch.nn.Parameter) or (not path and key in _INHERITED):
            continue
        yield (*path, key), holder, item
        if len(path) < _MAX_DEPTH:
            yield from _contents(item, (*path, key))


def _floats_in(value: Any) -> dict[Path, np.ndarray]:
    """Return the numbers of an observation, as floats."""
    numbers = np.ndarray | np.number | torch.Tensor | float | int
    return {path: _array(x) for path, _, x in _contents([value]) if isinstance(x, numbers)}


def _floats(wrapper: Any) -> dict[Path, np.ndarray]:
    """Return the floats that a wrapper holds in the shape of an observation, or some axes of it."""
    shapes = [
        leaf.shape
        for space in (wrapper.observation_space, wrapper.env.observation_space)
        for _, leaf in space_layout.leaf_spaces(space, "")
        if isinstance(leaf, Box)
    ]
    found = {}
    for path, _, x in _contents(wrapper):
        is_float = isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "f"
        is_float |= isinstance(x, float) or (isinstance(x, torch.Tensor) and x.is_floating_point())
        if is_float and any(_fits(np.shape(x), shape) for shape in shapes):
            found[path] = _array(x)
    return found


def _fits(own: tuple[int, ...], observed: tuple[int, ...]) -> bool:
    """Return whether a shape has a number for each feature, each channel or all, or such rows."""
    sizes = {1, *observed, *(math.prod(observed[i:]) for i in range(len(observed)))}
    return math.prod(own) in sizes or (len(own) > 1 and own[-len(observed) :] == observed)


def _array(x: Any) -> np.ndarray:
    return x.double().numpy(force=True) if isinstance(x, torch.Tensor) else np.array(x, np.float64)


def _differ(first: dict[Path, np.ndarray], second: dict[Path, np.ndarray]) -> bool:
    return first.keys() != second.keys() or not all(
        x.shape == second[key].shape and np.allclose(x, second[key], 1e-6, 1e-9, equal_nan=True)
        for key, x in first.items()
    )


def _advance_counters(original: Any, *copies: Any) -> None:
    """Move on each number that counts steps across episodes, and so is the same in both copies."""
    before, first, second = (
        {path: (holder, x) for path, holder, x in _contents(w) if type(x) in (int, float)}
        for w in (original, *copies)
    )
    for path in before.keys() & first.keys() & second.keys():
        grown = first[path][1] - before[path][1]
        if first[path][1] == second[path][1] and grown > _EPISODE_STEPS + 1:
            for holder, x in (first[path], second[path]):
                if isinstance(holder, dict):
                    holder[path[-1]] = x + _COUNTER_JUMP
