"""Reads the wrappers around a user's env: their reward statistics, and the true returns.

The true return is `info["episode"]["r"]`, which a recorder (`RecordEpisodeStatistics` or SB3's
`Monitor`) gives when a game is over. It is missing before the end, and when a wrapper further out
ends the episode. So a probe follows the game at the recorder, or beneath the wrappers that change
rewards and ends for training. This module imports no torch.
"""

import math
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rl_engine.envs.space_layout import EnvError, number

_MOMENTS = ("mean", "var", "count")
GAME_OVER = "was_real_done"
"""The attribute by which `EpisodicLifeEnv` decides whether a reset begins a new game."""
RECORDERS = ("RecordEpisodeStatistics", "Monitor")


def layers(env: Any) -> list[Any]:
    """Return `env` and each env inside it, outermost first."""
    found = [env]
    while hasattr(inner := getattr(found[-1], "__dict__", {}).get("env"), "step"):
        if any(inner is layer for layer in found):
            break
        found.append(inner)
    return found


def is_a(layer: Any, *names: str) -> bool:
    """Return whether its class or a base has one of these names. That needs no import."""
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def copies_have(vector: Any, name: str) -> bool:
    """Return whether `vector` is a Gymnasium vector of single envs that all have an attribute."""
    of_copies = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
    return of_copies and all(vector.call("has_wrapper_attr", name))


def reward_normalizers(env: Any) -> list[Any]:
    """Return the running moments of each wrapper like Gymnasium's `NormalizeReward`."""
    found = (getattr(layer, "__dict__", {}).get("return_rms") for layer in layers(env))
    return [x for x in found if all(hasattr(x, name) for name in _MOMENTS)]


def saved_moments(normalizers: Sequence[Any]) -> list[Any]:
    """Return the statistics of reward normalisers as JSON values."""
    return [[np.asarray(getattr(x, name)).tolist() for name in _MOMENTS] for x in normalizers]


def load_moments(normalizers: Sequence[Any], saved: Sequence[Any]) -> None:
    """Restore what `saved_moments` gave."""
    for normalizer, values in zip(normalizers, saved, strict=False):
        for name, value in zip(_MOMENTS, values, strict=True):
            setattr(normalizer, name, np.array(value, np.float64)[()])


def is_recorder(layer: Any) -> bool:
    """Return whether a wrapper is one of the known recorders of episode returns."""
    return is_a(layer, *RECORDERS)


def _reports_by_itself(layer: Any) -> bool:
    """Return whether the code of its `step`, with the methods it calls, names a report's keys.

    The first report would show it too, but only after the first game's lives had been counted.
    """
    if not isinstance(layer, gymnasium.Env):
        return False
    names, constants = ["step"], set[Any]()
    for name in names:
        for kind in type(layer).__mro__:
            if isinstance(method := vars(kind).get(name), FunctionType):
                names += [x for x in method.__code__.co_names if x not in names]
                for x in method.__code__.co_consts:  # The keys of a dict may come as one tuple.
                    constants.update(x if isinstance(x, tuple) else [x])
    return {"episode", "r"} <= constants


def _is_training_wrapper(layer: Any) -> bool:
    return not {"return_rms", GAME_OVER}.isdisjoint(vars(layer)) or is_a(layer, "ClipRewardEnv")


def scoring_layer(env: Any) -> Any:
    """Return the layer whose rewards and ends are the game's, or None if `env`'s own are."""
    kind = VectorEnv if isinstance(env, VectorEnv) else gymnasium.Env
    chain = [layer for layer in layers(env) if isinstance(layer, kind)]
    below = max(
        (i for i, layer in enumerate(chain[:-1], 1) if _is_training_wrapper(layer)), default=0
    )
    inside = range(below, len(chain))
    own = (i for i in reversed(inside) if _reports_by_itself(chain[i]))
    at = next((i for i in inside if is_recorder(chain[i])), next(own, below))
    passive = all(type(x) in (TimeLimit, OrderEnforcing, PassiveEnvChecker) for x in chain[:at])
    return None if passive else chain[at]


def report_in(info: Any) -> Any:
    """Return `info["episode"]["r"]`, or None."""
    episode = info.get("episode") if isinstance(info, dict) else None
    return episode.get("r") if episode is not None and isinstance(episode, Mapping) else None


def reported_return(info: Any) -> float | None:
    """Like `report_in`, checked to be one finite number."""
    if (report := report_in(info)) is None:
        return None
    if not math.isfinite(score := number(report, 'an info["episode"]["r"]')):
        raise EnvError('an info["episode"]["r"] that is NaN or infinite')
    return score


class ReturnProbe:
    """Adds up the rewards that pass through one layer of an env.

    It replaces `step` and `reset` on the instance, since a further wrapper would hide the layer's
    attributes from the one around it.
    """

    def __init__(self, layer: Any) -> None:
        self.total = 0.0
        """The return of the game so far."""
        self.final: float | None = None
        """The return of the first game that has ended since this was last set to None."""
        self._step, self._reset = layer.step, layer.reset
        layer.step, layer.reset = self.step, self.reset

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, info = result = self._step(action)
        self.total += number(reward)
        if (terminated or truncated) and self.final is None:
            score = reported_return(info)
            self.final = self.total if score is None else score
        return result

    def reset(self, **options: Any) -> Any:
        if self.final is None:
            self.final = self.total
        result = self._reset(**options)
        self.total = 0.0
        return result


class ScoreReader:
    """Tells at each episode's end whether one env's game is over, and what it scored."""

    def __init__(self, env: Any) -> None:
        layer = scoring_layer(env)
        self.probe = None if layer is None else ReturnProbe(layer)
        self._env, self._layer = env, layer
        self._recorded = is_recorder(layer) or _reports_by_itself(layer)
        self._life_wrappers = [x for x in layers(env)[:-1] if GAME_OVER in vars(x)]

    def reset(self, **options: Any) -> Any:
        """Reset the env to a new game, even if the last one had lives left."""
        if self.probe is None:
            return self._env.reset(**options)
        for wrapper in self._life_wrappers:
            setattr(wrapper, GAME_OVER, True)
        self.probe.final = None
        result = self._env.reset(**options)
        if self.probe.final is None and self._recorded and self._is_attached():
            self.probe.reset(**options)  # A wrapper kept the reset to itself.
            result = self._env.reset(**options)
        self.probe.final = None
        return result

    def end(self, terminated: bool, reported: float | None) -> tuple[bool, float]:
        """Return whether the game is over, and its return so far: NaN for the sum of the rewards.

        Call it after the reset that follows the end, if possible: a game that is reset is over.
        """
        if (probe := self.probe) is None or not self._is_attached():
            return True, math.nan if reported is None else reported
        final, probe.final = probe.final, None
        if final is not None:
            return True, final
        if self._life_wrappers or (self._recorded and terminated):
            return False, probe.total
        score, probe.total = probe.total, 0.0
        return True, score

    def _is_attached(self) -> bool:
        """Return whether the probe still sees the game. A wrapper may make a new env at a reset."""
        attached = any(layer is self._layer for layer in layers(self._env))
        if self.probe and not attached:
            self.probe.total = math.nan
        return attached
