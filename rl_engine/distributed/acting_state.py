"""Decides what a sampler needs from the trainer to act as the trainer's algorithm would.

A built-in algorithm acts by its actor alone, so only those weights are sent. The `act` of a user's
class may read anything on `self`, such as a critic or a number that `update` lowers, so its whole
state is sent. Each sampler keeps only its own random generators and our exploration's state.

Nothing travels back but trajectories. A class whose `act` changes any other state is therefore
refused, since the trainer would never see the change and the next weights would undo it.
"""

import copy
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.algorithms.algorithm import Algorithm
from rl_engine.collect import Explorer
from rl_engine.errors import UserError
from rl_engine.nn.sampler import ActionSampler
from rl_engine.runs.attributes import GENERATORS, generator_state, set_generator_state
from rl_engine.runs.seeds import own_generators


def is_user_class(algorithm: Any) -> bool:
    """Whether this is a user's own `Algorithm`, or their subclass of a built-in one."""
    is_built_in = type(algorithm).__module__.startswith("rl_engine.")
    return isinstance(algorithm, Algorithm) and not is_built_in


def behavior_of(algorithm: Any) -> Any:
    """Return the object whose state each sampler keeps, such as an `Explorer`, or None."""
    if not isinstance(algorithm, Algorithm):
        return algorithm.act
    if is_user_class(algorithm) and not isinstance(algorithm.behavior, Explorer | ActionSampler):
        return None  # `update` may change a user's own, so it is sent with the rest.
    return algorithm.behavior


def set_env_steps(algorithm: Any, env_steps: int) -> None:
    """Give the run's count of env steps to the exploration and learning-rate schedules."""
    if isinstance(behavior := behavior_of(algorithm), Explorer):
        behavior.steps = env_steps


def acting_network(algorithm: Any) -> torch.nn.Module:
    """Return the actor, or for a recurrent one also the critic, whose memory a batch holds too."""
    actor = algorithm.actor
    is_recurrent = hasattr(actor, "initial_state") and actor.initial_state(1) is not None
    return getattr(algorithm, "network", actor) if is_recurrent else actor


def export_state(algorithm: Any) -> dict[str, Any] | None:
    """Return the name and the state of a user's class, or None for a built-in algorithm."""
    if not is_user_class(algorithm):
        return None
    return {"class": type(algorithm).__name__, "state": algorithm.state_dict()}


def import_state(algorithm: Any, exported: Mapping[str, Any] | None) -> None:
    """Load what `export_state` gave into a sampler's algorithm, which must be of the same class."""
    theirs = "a built-in algorithm" if exported is None else f"the class {exported['class']!s:.100}"
    ours = type(algorithm).__name__
    if theirs != (f"the class {ours}" if is_user_class(algorithm) else "a built-in algorithm"):
        raise UserError(f"the trainer runs {theirs}, and this sampler would act as {ours}")
    if exported is None:
        return
    state = dict(exported["state"])
    if behavior_of(algorithm) is not None:
        own = algorithm.state_dict()
        if key := _stored_keys(algorithm).get("behavior"):
            state[key] = own[key]
        else:
            behavior = own["attributes"]["behavior"]
            state["attributes"] = state["attributes"] | {"behavior": behavior}
    generators = generator_states(algorithm)
    algorithm.load_state_dict(state)
    set_generator_states(algorithm, generators)


def generator_states(algorithm: Any) -> dict[str, Any]:
    """Return the state of every random generator that the algorithm holds, by its path."""
    return {path: generator_state(x) for path, x in _generators(algorithm, "self", set())}


def set_generator_states(algorithm: Any, states: Mapping[str, Any]) -> None:
    for path, generator in _generators(algorithm, "self", set()):
        if path in states:
            set_generator_state(generator, states[path])


@contextmanager
def trial_acting(algorithm: Any) -> Iterator[None]:
    """Let the trainer's algorithm act in the block, then undo its draws and its exploration."""
    behavior = behavior_of(algorithm)
    before = None if behavior is None else copy.deepcopy(behavior.state_dict())
    generators = generator_states(algorithm) if is_user_class(algorithm) else {}
    with own_generators(), refusing_changes(algorithm):
        yield
    if behavior is not None:
        behavior.load_state_dict(before)
    if generators:
        set_generator_states(algorithm, generators)


@contextmanager
def refusing_changes(algorithm: Any) -> Iterator[None]:
    """Raise if acting in the block changes state of a user's class that only the trainer owns."""
    if not is_user_class(algorithm):
        yield
        return
    first, before = generator_states(algorithm), copy.deepcopy(_trainer_state(algorithm))
    yield
    last = generator_states(algorithm)
    set_generator_states(algorithm, first)
    after = _trainer_state(algorithm)
    set_generator_states(algorithm, last)
    if changed := [name for name in before | after if not _same(before.get(name), after.get(name))]:
        raise UserError(
            f"{type(algorithm).__name__}.act changes self.{changed[0]}, which cannot be combined "
            "with --collectors: act then runs in the workers, and the trainer would never see the "
            "change. Change it in update instead, or if each worker may keep its own, "
            f"add `not_saved = ({changed[0]!r},)` to the class"
        )


def _stored_keys(algorithm: Any) -> dict[str, str]:
    """Return the keys that a built-in algorithm's attributes have in its state."""
    return {name: key for key, name in algorithm._stored.items()}


def _trainer_state(algorithm: Any) -> dict[str, Any]:
    """Return the algorithm's state by attribute, without the behavior that a sampler keeps."""
    names = {key: name for name, key in _stored_keys(algorithm).items()}
    names["changed_settings"] = "config"
    state = {names.get(key, key): x for key, x in algorithm.state_dict().items()}
    state |= state.pop("attributes", {})
    if behavior_of(algorithm) is not None:
        state.pop("behavior", None)
    return state


def _same(a: Any, b: Any) -> bool:
    """Compare two states. Switching a network between train and eval mode is no change."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        ignored = {"training"} if a.get("kind") == "module" else set()
        return a.keys() == b.keys() and all(_same(a[k], b[k]) for k in a.keys() - ignored)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if type(a) is not type(b) or getattr(a, "shape", None) != getattr(b, "shape", None):
        return False
    equal = (a == b) | ((a != a) & (b != b))  # NaN counts as equal to itself.
    return bool(equal.all() if isinstance(a, Tensor | np.ndarray) else equal)


def _generators(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, type | Tensor):
        return
    seen.add(id(value))
    if isinstance(value, GENERATORS):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _generators(
                item, f"{path}.{key if isinstance(key, str | int) else ''}", seen
            )
    elif isinstance(value, list | tuple | deque):
        for i, item in enumerate(value):
            yield from _generators(item, f"{path}.{i}", seen)
    elif hasattr(value, "__dict__") and not (inspect.ismodule(value) or inspect.isroutine(value)):
        yield from _generators(vars(value), path, seen)
