"""Steps a list of Gymnasium envs into arrays, here or in a worker. Needs no torch."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from rl_engine.envs import masking, space_layout, wrappers
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.source import Source
from rl_engine.envs.space_layout import EnvError, number
from rl_engine.envs.wrappers import ScoreReader, reported_return
from rl_engine.errors import UserError
from rl_engine.nested import Nested, leaves
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]


def build_copies(
    source: Source, config: EnvConfig, count: int, made: Sequence[Env] = ()
) -> list[Env]:
    """`count` envs with equal spaces, beginning with those `made`. On an error all are closed."""
    envs = list(made)
    try:
        while len(envs) < count:
            env = source.build(config)
            if not isinstance(env, gymnasium.Env):
                raise UserError(f"env {source.name} made a Gymnasium env, and then {env!r:.200}")
            if any(env.unwrapped is other.unwrapped for other in envs):
                raise UserError(
                    f"env {source.name} must make a new env each time that it is called"
                )
            envs.append(env)
            if signature(env) != signature(envs[0]):
                raise different_spaces(source.name, signature(envs[0]), signature(env))
    except BaseException:
        close_all(envs)
        raise
    return envs


def signature(env: Any) -> str:
    """What copies of an env must share: how observations are laid out, and the legal actions."""
    shapes = space_layout.leaf_spaces(env.observation_space, "observations")
    shown = [
        f"{name} {x.dtype}{list(x.shape)}" if hasattr(x, "low") else f"{name} {x}"
        for name, x in shapes
    ]
    return f"{', '.join(shown)}, actions {env.action_space}"


def different_spaces(name: str, first: str, other: str) -> UserError:
    return UserError(f"the copies of env {name} have different spaces: {first}; and {other}")


def close_all(envs: list[Any]) -> None:
    """Only warns of a failure, which would otherwise cost a trained policy or hide an error."""
    failures = {}
    while envs:
        env = envs.pop()
        try:
            env.close()
        except Exception as error:
            failures[describe(error)] = type(getattr(env, "unwrapped", env)).__name__
    for cause, name in failures.items():
        _log.warning("env %s: close() raised %s", name, cause)


class EnvBatch:
    """Rows `first` onwards of a batch. `arrays` are those rows of its `Buffers`."""

    def __init__(
        self, name: str, envs: list[Env], first: int, arrays: dict[str, Nested], config: EnvConfig
    ) -> None:
        self._name, self._envs, self._first, self._arrays = name, envs, first, arrays
        self._steps = [_skipping(env, config.frame_skip) for env in envs]
        space, self._action_space = envs[0].observation_space, envs[0].action_space
        self._write_current = _writer(space, arrays["observations"], "an observation")
        self._write_next = _writer(space, arrays["next_observations"], "an observation")
        self._pairs = list(
            zip(leaves(arrays["observations"]), leaves(arrays["next_observations"]), strict=True)
        )
        self._results = [arrays[x] for x in ("rewards", "terminated", "truncated", "starts")]
        self._flagged = True  # whether any flag is set; on most steps none is
        self._split = _splitter(self._action_space)
        self._masks = _MaskReader(self._action_space, arrays, config.action_masks)
        self._readers = [ScoreReader(env) for env in envs]
        self._probes = [(row, x.probe) for row, x in enumerate(self._readers) if x.probe]
        self._scores = [arrays[x] for x in ("episode_ends", "episode_returns", "scored")]

    def reset(self, seed: int | None) -> list[str]:
        """Returns the dotted paths of the parts of the action space that have masks."""
        self._arrays["starts"][:] = True
        return self.restart(seed)

    def restart(self, seed: int | None = None) -> list[str]:
        """Resets the rows that `starts` marks."""
        self._flagged = True
        for row in np.flatnonzero(self._arrays["starts"]).tolist():
            own = {} if seed is None else {"seed": seed + self._first + row}
            self._begin(row, partial(self._readers[row].reset, **own))
        return self._masks.paths

    def step(self, actions: Nested) -> None:
        """Takes [B, ...] arrays."""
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
                raise self._blame(row, "step", error) from error
        for current, following in self._pairs:
            current[...] = following
        for path in masks.paths:
            masks.following[path][...] = masks.current[path]
        if ended or self._probes:
            self._end_episodes(ended)

    def saved_moments(self) -> list[Any]:
        """The statistics of each copy's reward normalisers."""
        return [wrappers.saved_moments(wrappers.reward_normalizers(env)) for env in self._envs]

    def load_moments(self, saved: list[Any]) -> None:
        """Takes `saved_moments` of the whole batch."""
        for env, own in zip(self._envs, saved[self._first :], strict=False):
            wrappers.load_moments(wrappers.reward_normalizers(env), own)

    def render(self) -> Any:
        try:
            return self._envs[0].render()
        except Exception as error:
            raise self._blame(0, "render", error) from error

    def close(self) -> None:
        close_all(self._envs)

    def _clear_scores(self) -> None:
        ends, returns, scored = self._scores
        ends.fill(False)
        returns.fill(math.nan)
        scored.fill(bool(self._probes))

    def _end_episodes(self, ended: list[tuple[int, bool, float | None]]) -> None:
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
            raise self._blame(row, "reset", error) from error

    def _blame(self, row: int, method: str, error: BaseException) -> UserError:
        what = f"gave {error}" if isinstance(error, EnvError) else f"raised {describe(error)}"
        return UserError(f"env {self._name} (copy {self._first + row}): {method}() {what}")


class _MaskReader:
    """The first reset settles whether the env has masks, and where it keeps them."""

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
        """Nobody acts on a final state, so an env need not be able to give its mask."""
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


def _skipping(env: Env, count: int) -> Callable[[Any], Any]:
    def step(action: Any) -> Any:
        total = 0.0
        for _ in range(count):
            observation, reward, terminated, truncated, info = _as_tuple(env.step(action), 5)
            total += number(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info

    return env.step if count == 1 else step


def _writer(space: Space[Any], arrays: Nested, name: str) -> Callable[[int, Any], None]:
    """A function that puts one env's observation in its row."""
    if (named := space_layout.parts(space)) is not None:
        joint = "." if " part " in name else "'s part "
        writers = {key: _writer(x, arrays[key], name + joint + key) for key, x in named.items()}

        def write_parts(row: int, value: Any) -> None:
            for key, write_part in writers.items():
                write_part(row, space_layout.part_of(space, value, key, name))

        return write_parts
    shape, holder = space.shape, space_layout.holding_dtype(space)
    dtype, is_choice = (
        space.dtype if isinstance(space, Box) else holder,
        isinstance(space, Discrete),
    )

    def write(row: int, value: Any) -> None:
        if type(value) is not np.ndarray or value.dtype is not dtype:
            if is_choice and type(value) is int:  # NumPy refuses one that overflows.
                arrays[row] = value
                return
            value = space_layout.numbers(value, space, name, holder)
        if value.shape != shape:  # NumPy would broadcast it
            raise EnvError(f"{name} of shape {value.shape}, where {space} needs {shape}")
        arrays[row] = value

    return write


def _splitter(space: Space[Any]) -> Callable[[Nested], Any]:
    """A function from a batch of actions to each env's own, which the env may keep or change."""
    if (named := space_layout.parts(space)) is None:
        if isinstance(space, Discrete):
            return np.ndarray.tolist
        if space.shape == ():  # iterating would give scalars, which such a Box does not contain
            return lambda actions: map(np.asarray, space_layout.in_own_dtype(space, actions))
        return lambda actions: space_layout.in_own_dtype(space, actions)
    splitters = {key: _splitter(part) for key, part in named.items()}

    def split(actions: Nested) -> Any:
        rows = zip(*(each(actions[key]) for key, each in splitters.items()), strict=True)
        if isinstance(space, gymnasium.spaces.Tuple):
            return rows
        return (dict(zip(named, row, strict=True)) for row in rows)

    return split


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
