"""The wrappers that a user's env comes in, and their statistics of rewards. Needs no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

_MOMENTS = ("mean", "var", "count")


def layers(env: Any) -> list[Any]:
    """`env` and each env inside it, outermost first."""
    found = [env]
    while hasattr(inner := getattr(found[-1], "__dict__", {}).get("env"), "step"):
        if any(inner is layer for layer in found):
            break
        found.append(inner)
    return found


def is_a(layer: Any, *names: str) -> bool:
    """Whether its class or a base has one of these names. No package need be imported for that."""
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def copies_have(vector: Any, name: str) -> bool:
    """Whether this is one of Gymnasium's vectors of single envs, and each has the attribute."""
    of_copies = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
    return of_copies and all(vector.call("has_wrapper_attr", name))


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
