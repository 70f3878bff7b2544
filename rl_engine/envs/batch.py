"""Steps a list of envs into arrays, in this process or in a worker. It imports no torch."""

import abc
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space

from rl_engine.envs import masking, space_layout, wrappers
from rl_engine.envs.buffers import Allocator, Buffers, action_splitter, env_buffers, row_writer
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.source import EnvSource
from rl_engine.envs.space_layout import EnvError, number
from rl_engine.envs.wrappers import ScoreReader, reported_return
from rl_engine.errors import UserError
from rl_engine.nested import Nested, leaves
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]


def close_all(envs: list[Any]) -> None:
    """Close the envs and empty the list.

    A failure is only logged, since raising it would lose a trained policy or hide another error.
    """
    failures = {}
    while envs:
        env = envs.pop()
        try:
            env.close()
        except Exception as error:
            failures[describe(error)] = type(getattr(env, "unwrapped", env)).__name__
    for cause, name in failures.items():
        _log.warning("env %s: close() raised %s", name, cause)


def describe_failure(error: BaseException) -> str:
    """Say what an env's method did wrong, in words that follow the method's name."""
    return f"gave {error}" if isinstance(error, EnvError) else f"raised {describe(error)}"


def different_spaces(name: str, first: str, other: str) -> UserError:
    """Return the error for two copies of an env whose signatures differ."""
    return UserError(f"the copies of env {name} have different spaces: {first}; and {other}")


class BufferPlan(NamedTuple):
    """How the buffers of an env's copies are laid out."""

    signature: str
    """All that the layout depends on, for comparing the copies in different processes."""
    make: Callable[[int, Allocator], Buffers]
    """Makes the buffers for a number of rows."""


class EnvCopies(abc.ABC):
    """Copies of an env that are stepped one after another, each into its row of `arrays`.

    They are the rows from `first` on of a whole batch. A subclass speaks one library's API.
    """

    library: ClassVar[str]

    def __init__(
        self, name: str, envs: list[Any], first: int, arrays: dict[str, Nested], config: Any
    ) -> None:
        self._name, self._envs, self._first, self._arrays = name, envs, first, arrays

    @classmethod
    def build(
        cls, source: EnvSource, config: Any, count: int, made: Sequence[Any] = ()
    ) -> list[Any]:
        """Make `count` envs with equal spaces, starting with those `made`. An error closes all."""
        envs, name = list(made), source.name
        try:
            while len(envs) < count:
                env = source.build(config)
                if not cls.accepts(env):
                    raise UserError(f"env {name} made a {cls.library} env, and then {env!r:.200}")
                if any(getattr(env, "unwrapped", env) is getattr(x, "unwrapped", x) for x in envs):
                    raise UserError(f"env {name} must make a new env each time that it is called")
                envs.append(env)
                cls.check_alike(name, envs[0], env, config)
        except BaseException:
            close_all(envs)
            raise
        return envs

    @staticmethod
    @abc.abstractmethod
    def accepts(env: Any) -> bool:
        """Return whether `env` has this library's API."""

    @staticmethod
    @abc.abstractmethod
    def check_alike(name: str, first: Any, other: Any, config: Any) -> None:
        """Raise `UserError` if two copies cannot be in one batch."""

    @staticmethod
    @abc.abstractmethod
    def plan(name: str, env: Any, config: Any) -> BufferPlan:
        """Return the layout of the buffers for copies of `env`."""

    def render(self) -> Any:
        """Return the first copy's frame."""
        try:
            return self._envs[0].render()
        except Exception as error:
            raise self._error(0, "render", error) from error

    def close(self) -> None:
        close_all(self._envs)

    def _error(self, row: int, method: str, error: BaseException) -> UserError:
        copy = self._first + row
        return UserError(f"env {self._name} (copy {copy}): {method}() {describe_failure(error)}")


class EnvBatch(EnvCopies):
    """Copies of a Gymnasium env. An episode that ends is reset within the same step."""

    library = "Gymnasium"

    def __init__(
        self, name: str, envs: list[Env], first: int, arrays: dict[str, Nested], config: EnvConfig
    ) -> None:
        super().__init__(name, envs, first, arrays, config)
        self._steps = [_step_function(env, config.frame_skip) for env in envs]
        space, self._action_space = envs[0].observation_space, envs[0].action_space
        self._write_current = row_writer(space, arrays["observations"], "an observation")
        self._write_next = row_writer(space, arrays["next_observations"], "an observation")
        self._pairs = list(
            zip(leaves(arrays["observations"]), leaves(arrays["next_observations"]), strict=True)
        )
        self._results = [arrays[x] for x in ("rewards", "terminated", "truncated", "starts")]
        self._flagged = True  # Whether any flag is set. On most steps none is.
        self._split = action_splitter(self._action_space)
        self._masks = _MaskReader(self._action_space, arrays, config.action_masks)
        self._readers = [ScoreReader(env) for env in envs]
        self._probes = [(row, x.probe) for row, x in enumerate(self._readers) if x.probe]
        self._scores = [arrays[x] for x in ("episode_ends", "episode_returns", "scored")]

    @staticmethod
    def accepts(env: Any) -> bool:
        return isinstance(env, gymnasium.Env)

    @staticmethod
    def check_alike(name: str, first: Env, other: Env, config: EnvConfig) -> None:
        if _signature(other) != _signature(first):
            raise different_spaces(name, _signature(first), _signature(other))

    @staticmethod
    def plan(name: str, env: Env, config: EnvConfig) -> BufferPlan:
        make = partial(env_buffers, env.observation_space, env.action_space)
        return BufferPlan(_signature(env), make)

    def reset(self, seed: int | None) -> list[str]:
        """Reset every row, and return the dotted paths of the parts of the actions with masks."""
        self._arrays["starts"][:] = True
        return self.restart(seed)

    def restart(self, seed: int | None = None) -> list[str]:
        """Like `reset`, for the rows that the array `starts` marks."""
        self._flagged = True
        for row in np.flatnonzero(self._arrays["starts"]).tolist():
            own = {} if seed is None else {"seed": seed + self._first + row}
            self._begin(row, partial(self._readers[row].reset, **own))
        return self._masks.paths

    def step(self, actions: Nested) -> None:
        """Step every env with its row of the `[B, ...]` arrays `actions`."""
        rewards, terminations, truncations, starts = self._results
        write, masks, ended = self._write_next, self._masks, []
        if self._flagged:
            terminations[:] = truncations[:] = starts[:] = self._flagged = False
            self._clear_scores()
        for row, action in enumerate(self._split(actions)):
            try:
                result = self._steps[row](action)
                if type(result) is not tuple or len(result) != 5:
                    result = _as_tuple(result, 5)
                observation, reward, terminated, truncated, info = result
                write(row, observation)
                rewards[row] = reward if isinstance(reward, float) else number(reward)
                if terminated or truncated:
                    terminations[row], truncations[row] = bool(terminated), bool(truncated)
                    starts[row] = self._flagged = True
                    ended.append((row, bool(terminated), reported_return(info)))
                    if masks.paths:
                        masks.read_final(row, self._envs[row], observation, info, bool(terminated))
                elif info or masks.paths:
                    masks.read(row, self._envs[row], observation, info)
            except (Exception, SystemExit) as error:
                raise self._error(row, "step", error) from error
        for current, following in self._pairs:
            current[...] = following
        for path in masks.paths:
            masks.following[path][...] = masks.current[path]
        if ended or self._probes:
            self._end_episodes(ended)

    def saved_moments(self) -> list[Any]:
        """Return the statistics of each copy's reward normalisers."""
        return [wrappers.saved_moments(wrappers.reward_normalizers(env)) for env in self._envs]

    def load_moments(self, saved: list[Any]) -> None:
        """Restore these rows' statistics from the `saved_moments` of the whole batch."""
        for env, own in zip(self._envs, saved[self._first :], strict=False):
            wrappers.load_moments(wrappers.reward_normalizers(env), own)

    def _clear_scores(self) -> None:
        ends, returns, scored = self._scores
        ends.fill(False)
        returns.fill(math.nan)
        scored.fill(bool(self._probes))

    def _end_episodes(self, ended: list[tuple[int, bool, float | None]]) -> None:
        """Reset the rows that ended, and write the true returns of their games."""
        ends, returns, scored = self._scores
        for row, probe in self._probes:
            returns[row] = probe.total
        for row, terminated, reported in ended:
            self._begin(row, self._envs[row].reset)
            over, score = ends[row], returns[row] = self._readers[row].end(terminated, reported)
            if not (over and math.isnan(score)):
                scored[row] = True

    def _begin(self, row: int, reset: Callable[[], Any]) -> None:
        env = self._envs[row]
        try:
            observation, info = _as_tuple(reset(), 2)
            self._write_current(row, observation)
            self._masks.find(env, observation, info)
            self._masks.read(row, env, observation, info)
        except (Exception, SystemExit) as error:
            raise self._error(row, "reset", error) from error


class _MaskReader:
    """Copies the envs' action masks into the buffers.

    The first reset settles whether the env has masks, and where it keeps them.
    """

    def __init__(self, space: Space[Any], arrays: Nested, wanted: bool) -> None:
        self.paths: list[str] = []
        self._space = space
        self.current, self.following = (
            {path: x for path, _, x in masking.masked_leaves(space, arrays[name], "actions")}
            for name in ("action_masks", "next_action_masks")
        )
        self._leaves = dict(space_layout.leaf_spaces(space, "actions"))
        self._wanted = wanted and any(x.shape[1] for x in self.current.values())
        self._settled = not self._wanted
        self._fetch: Callable[[Env, Any, Any], Any] | None = None

    def find(self, env: Env, observation: Any, info: Any) -> None:
        """Look for masks in the results of the first reset."""
        if self._settled:
            return
        if key := masking.key_in(info):
            self._fetch = lambda _env, _observation, info: info.get(key)
        elif env.has_wrapper_attr("action_masks"):
            self._fetch = lambda env, _observation, _info: masking.result_of(
                env.get_wrapper_attr("action_masks")
            )
        elif key := masking.key_in(observation):
            self._fetch = lambda _env, observation, _info: observation[key]
        if self._fetch:
            self.paths = list(self._flat(self._fetch(env, observation, info)))
        self._settled = True

    def read(self, row: int, env: Env, observation: Any, info: Any) -> None:
        if not self.paths:
            if self._wanted and (key := masking.key_in(info)) and info[key] is not None:
                raise EnvError(f"info[{key!r}], which its first reset() did not give")
            return
        assert self._fetch is not None
        given = self._flat(self._fetch(env, observation, info))
        if list(given) != self.paths:
            raise EnvError(f"action masks for {list(given)}, and at first for {self.paths}")
        for path, mask in given.items():
            self.current[path][row] = mask

    def read_final(self, row: int, env: Env, observation: Any, info: Any, terminated: bool) -> None:
        """Read the mask of a final state. No action is taken there, so the env may have none."""
        for path in self.paths:
            self.current[path][row] = True
        if not terminated:
            with suppress(Exception):
                self.read(row, env, observation, info)
            for path in self.paths:
                mask = self.current[path][row : row + 1]
                mask |= masking.dead_ends(self._leaves[path], mask)

    def _flat(self, given: Any) -> dict[str, np.ndarray]:
        masks = masking.flatten(self._space, given, (), "an action mask")
        found = [] if masks is None else masking.masked_leaves(self._space, masks, "actions")
        return {path: mask for path, _, mask in found}


def _signature(env: Env) -> str:
    """Describe what copies must share: how observations are laid out, and the legal actions."""
    shown = [
        f"{name} {x.dtype}{list(x.shape)}" if hasattr(x, "low") else f"{name} {x}"
        for name, x in space_layout.leaf_spaces(env.observation_space, "observations")
    ]
    return f"{', '.join(shown)}, actions {env.action_space}"


def _step_function(env: Env, count: int) -> Callable[[Any], Any]:
    """Return the env's `step`, which repeats each action `count` times and sums the rewards."""

    def step(action: Any) -> Any:
        total = 0.0
        for _ in range(count):
            observation, reward, terminated, truncated, info = _as_tuple(env.step(action), 5)
            total += number(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info

    return env.step if count == 1 else step


def _as_tuple(result: Any, count: int) -> tuple[Any, ...]:
    is_sequence = isinstance(result, tuple | list)
    if is_sequence and len(result) == count:
        return tuple(result)
    wanted = (
        "(observation, reward, terminated, truncated, info)"
        if count == 5
        else "(observation, info)"
    )
    got = f"{len(result)} values" if is_sequence else f"a {type(result).__name__}"
    raise EnvError(f"{got}, where Gymnasium's API has {wanted}")
