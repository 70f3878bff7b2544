"""The wrappers that a user's env comes in, and the statistics that they keep. Needs no torch."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorObservationWrapper, VectorWrapper

from rl_engine._fingerprint import fingerprint
from rl_engine.errors import UserError

_STATISTICS = re.compile("mean|var|variance|std|rms|avg|average|moments|stats|normali[sz]er|scaler")
_EXTREMES = re.compile("min|max|low|high")
_MOMENTS = ("mean", "var", "count")


def layers(env: Any) -> list[Any]:
    """`env` and each env inside it, outermost first."""
    found = [env]
    while hasattr(inner := getattr(found[-1], "__dict__", {}).get("env"), "step"):
        if any(inner is layer for layer in found):
            break
        found.append(inner)
    return found


def copies_have(vector: Any, name: str) -> bool:
    """Whether this is one of Gymnasium's vectors of single envs, and each has the attribute."""
    of_copies = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
    return of_copies and all(vector.call("has_wrapper_attr", name))


def refuse_observation_statistics(name: str, env: Any) -> None:
    """Raise if a wrapper changes observations by running statistics, which no policy would keep."""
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
    if "NormalizeObservations" in {kind.__name__ for kind in type(layer).__mro__}:  # our own
        return layer.training
    if not isinstance(layer, gymnasium.Wrapper | VectorWrapper):
        return False
    if type(layer).__module__.startswith(("gymnasium.", "stable_baselines3.")):
        return False
    return bool(_statistics(layer)) and _drifts(layer)


def _statistics(wrapper: Any) -> dict[str, Any]:
    """The attributes that may be statistics of observations, going by a word of their names."""

    def named(pattern: re.Pattern[str], key: str) -> bool:
        return any(map(pattern.fullmatch, key.lower().split("_")))

    return {
        key: x
        for key, x in vars(wrapper).items()
        if named(_STATISTICS, key) or (isinstance(x, np.ndarray) and named(_EXTREMES, key))
    }


def _drifts(wrapper: Any) -> bool:
    """Whether a wrapper's statistics move in a short episode, and change what a replay shows."""

    def repeats(env: Any) -> bool:
        return _opening(env) == _opening(env)

    before = fingerprint(_statistics(wrapper))
    if repeats(wrapper) or fingerprint(_statistics(wrapper)) == before:
        return False
    observes = isinstance(wrapper, gymnasium.ObservationWrapper | VectorObservationWrapper)
    return observes or repeats(wrapper.env)


def _opening(env: Any) -> list[str]:
    """The hashes of the first two observations, under a fixed seed and action."""
    seen = []
    with suppress(Exception):  # The action may be illegal. Any real fault is named in training.
        seen.append(fingerprint(env.reset(seed=0)[0]))
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        seen.append(fingerprint(env.step(actions.sample())[0]))
    return seen


def reward_normalizers(env: Any) -> list[Any]:
    """The running moments of each wrapper like Gymnasium's `NormalizeReward` around `env`."""
    found = (getattr(layer, "__dict__", {}).get("return_rms") for layer in layers(env))
    return [x for x in found if all(hasattr(x, name) for name in _MOMENTS)]


def saved_moments(normalizers: Sequence[Any]) -> list[Any]:
    """Their statistics as JSON values."""
    return [[np.asarray(getattr(x, name)).tolist() for name in _MOMENTS] for x in normalizers]


def load_moments(normalizers: Sequence[Any], saved: Sequence[Any]) -> None:
    for normalizer, values in zip(normalizers, saved, strict=False):
        for name, value in zip(_MOMENTS, values, strict=True):
            setattr(normalizer, name, np.array(value, np.float64)[()])
