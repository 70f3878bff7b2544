"""Finds the env that a run's data or teacher names, and loads the teacher."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import Tensor

from rl_engine import envs, nn
from rl_engine.algorithms import DQN
from rl_engine.datasets import Dataset
from rl_engine.datasets.dataset import common_space
from rl_engine.datasets.header import DatasetHeader, read_header
from rl_engine.datasets.loading import FingerprintCheck
from rl_engine.datasets.transforms import SequencePreprocessor
from rl_engine.envs import EnvConfig
from rl_engine.envs.source import resolve
from rl_engine.errors import UserError
from rl_engine.loops import policy_file
from rl_engine.loops.evaluation import check_spaces
from rl_engine.loops.imitation import TeacherConfig
from rl_engine.loops.offline import NO_ENV, Offline
from rl_engine.loops.policy import require_masks
from rl_engine.nested import Nested, apply
from rl_engine.nn.cloning import taught_outputs
from rl_engine.nn.squashed import SquashedGaussian
from rl_engine.recipes.registry import Method
from rl_engine.recipes.saved import (
    admit,
    check_order,
    is_same_env,
    load,
    overridden,
    read_env_run,
    saved_settings,
    task_settings,
)
from rl_engine.recipes.settings import from_flat

_ROWS = 2048  # in one pass, so that a long episode of images needs little memory
_VALUES_TEMPERATURE = 0.01  # Values differ far less than logits do (Rusu et al., 2016).
_HARMLESS_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "HumanRendering")


def with_env(method: Method, env: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the env, and `given` over the settings of the data's or the teacher's task."""
    # The other settings are checked later, since they may be valid only beside the preset's.
    named = from_flat(
        method, {k: given[k] for k in ("data", "teacher") if given.get(k) is not None}
    )
    data, teacher = named["data"], named.get("teacher")
    if not data and not teacher:
        other = ", or --teacher, a run to distil" if "teacher" in named.configs else ""
        raise UserError(f"{method.name} needs --data, a Minari dataset's folder or id{other}")
    if not data:
        if env is None and (env := _env_of_run(teacher)) is None:
            raise UserError(f"the run in {teacher} does not say where its env is. Give --env")
        return env, overridden(_task_of_run(teacher, env), given)
    headers = [read_header(source) for source in data]
    given = {"frame_skip": _frame_skip(headers), **given} if "frame_skip" not in given else given
    if env is not None:
        task = _task_of_data(headers, env, given)
        if task is None:
            task = _task_of_run(teacher, env) if teacher else {}
        return env, overridden(task, given)
    optional = issubclass(method.cls.loop, Offline)
    unscored = optional and given.get("eval_every") == 0
    try:
        env, task = _named_env(headers)
    except UserError:
        if not unscored:
            raise
        env, task = None, {}
    if env is not None and unscored and not _can_make(env, task, headers):
        env, task = None, {}
    if env is None and teacher and (env := _env_of_run(teacher)):
        task = _task_of_run(teacher, env)
    if env is not None:
        return env, overridden(task, given)
    if not optional or given.get("eval_every") or given.get("stop_at_return") is not None:
        raise UserError(f"dataset {headers[0].name} names no Gymnasium env. Give --env")
    return placeholder_env(data), {**given, "eval_every": 0}


def placeholder_env(data: tuple[str, ...]) -> Any:
    """Return a factory of an env that has the data's spaces, for a run that is never evaluated."""
    dataset = Dataset(data)

    def make(**_: Any) -> gymnasium.Env[Any, Any]:
        env = gymnasium.Env[Any, Any]()
        env.observation_space, env.action_space = dataset.observation_space, dataset.action_space
        return env

    make.__name__ = NO_ENV
    return make


def _can_make(name: str, task: Mapping[str, Any], headers: list[DatasetHeader]) -> bool:
    """Return whether that env can be made here, and has the data's spaces."""
    try:
        with gymnasium.make(name, **json.loads(task.get("env_kwargs", "{}"))) as env:
            common_space(headers, "observation", env.observation_space)
            common_space(headers, "action", env.action_space)
    except Exception:  # such as a simulator that is not installed
        return False
    return True


def _env_of_run(folder: Any) -> str | None:
    run = Path(str(folder))
    saved = read_env_run(run)
    admit(saved, run, "env")
    return saved["env"]


def _task_of_run(folder: Any, env: Any) -> dict[str, Any]:
    """Return the teacher's task if `env` is its env. In any other, only its frame skip."""
    run = Path(str(folder))
    saved = read_env_run(run)
    task = task_settings(saved_settings(run))
    same = env == saved["env"] or is_same_env(saved, env)
    return task if same else {"frame_skip": task["frame_skip"]}


def _task_of_data(
    headers: list[DatasetHeader], env: Any, given: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return the arguments and time limit of the datasets that were recorded in `env`.

    None if there are no such datasets, or if they disagree.
    """
    try:
        specs = [(header, spec) for header in headers if (spec := header.env_spec)]
    except UserError:  # Naming the env is the way round a spec that cannot be read.
        return None
    if not specs or (known := resolve(env).spec) is None:
        return None
    kwargs = None
    if "env_kwargs" in given:
        kwargs = json.loads(EnvConfig(env_kwargs=given["env_kwargs"]).env_kwargs)
    tasks = [
        _recorded_task(header, spec, kwargs) for header, spec in specs if spec["id"] == known.id
    ]
    return tasks[0] if tasks and tasks.count(tasks[0]) == len(tasks) else None


def _frame_skip(headers: list[DatasetHeader]) -> Any:
    skips = [header.notes.get("frame_skip", 1) for header in headers]
    if any(skip != skips[0] for skip in skips):
        raise UserError(f"the datasets were recorded with different frame_skip: {skips!r:.100}")
    return skips[0]


def _named_env(headers: list[DatasetHeader]) -> tuple[str | None, dict[str, Any]]:
    named = [(header, _registered(header, spec)) for header in headers if (spec := header.env_spec)]
    for header, task in named[1:]:
        if task != named[0][1]:
            raise UserError(
                f"datasets {named[0][0].name} and {header.name} come from different envs, "
                f"{named[0][1]} and {task}. Give --env"
            )
    return named[0][1] if named else (None, {})


def _registered(header: DatasetHeader, spec: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the id and its task. It must be registered and unwrapped, so that no code is run."""
    name, origin = spec["id"], f"dataset {header.name} comes from {spec['id']!r:.100}"
    if ":" in name or name not in gymnasium.registry:
        raise UserError(
            f"{origin}, which is not a registered env. If importing a module registers it, give "
            "--env module:Id; or give --eval-every 0 to train without an env"
        )
    own = {x.name for x in gymnasium.registry[name].additional_wrappers} | {*_HARMLESS_WRAPPERS}
    with _reading_spec(header):
        wrappers = [
            x["name"] for x in spec.get("additional_wrappers") or () if x["name"] not in own
        ]
    if wrappers:
        raise UserError(
            f"{origin} under the wrappers {wrappers!r:.200}, which are not run from a dataset. "
            "Give --env file.py:factory"
        )
    return name, _recorded_task(header, spec, None)


def _recorded_task(
    header: DatasetHeader, spec: Mapping[str, Any], given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the settings in which `spec` differs from its registered id, less the `given` ones.

    Only numbers and flags are taken as arguments, since a module or a path could name code.
    """
    name = spec["id"]
    known = gymnasium.registry[name]
    with _reading_spec(header):
        usual = json.loads(json.dumps(known.kwargs, default=repr))
        changed = {
            key: value
            for key, value in (spec.get("kwargs") or {}).items()
            if key != "render_mode" and usual.get(key, ...) != value
        }
    if given is not None:  # An empty object asks for the env's defaults.
        changed = {key: value for key, value in changed.items() if given and key not in given}
    if not all(map(_is_numeric, changed.values())):
        raise UserError(
            f"dataset {header.name} comes from {name!r:.100} with arguments that are not just "
            f"numbers. If you trust them, give --env {name} --env-kwargs '{json.dumps(changed)}'"
        )
    task: dict[str, Any] = {"env_kwargs": json.dumps(changed, sort_keys=True)} if changed else {}
    if (limit := spec.get("max_episode_steps")) not in (None, known.max_episode_steps):
        task["max_episode_steps"] = limit
    return task


@contextmanager
def _reading_spec(header: DatasetHeader) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError):
        raise UserError(
            f"dataset {header.name}: its env_spec cannot be read. Give --env file.py:factory"
        ) from None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)


class Teacher:
    """A trained policy that tells a student its distribution over the actions."""

    def __init__(self, config: TeacherConfig, task: envs.Env, student: Any) -> None:
        run = Path(str(config.teacher))
        has_values = issubclass(saved_settings(run).algorithm_class, DQN)
        policy = load(run, best=config.teacher_best, device=str(student.device))
        try:
            check_spaces(policy, task)
            check_order("action", policy.action_space, task.action_space)
        except UserError as error:
            raise UserError(f"the teacher in {run} does not fit: {error}") from None
        self._actor, self._layout = policy.actor, student.actor.head.layout
        plain = type(self._actor) in (nn.Actor, SquashedGaussian)
        if not plain or type(self._actor.head) is not nn.ActionHead:
            raise UserError(
                f"the teacher in {run} has no distribution that a KL divergence can be taken from. "
                "`rl-engine record` writes its episodes, which bc can clone with --data alone"
            )
        if type(student.actor.head) is not nn.ActionHead:
            raise UserError("a teacher needs a student with neither autoregressive nor pointer")
        self._temperature = config.teacher_temperature or (
            _VALUES_TEMPERATURE if has_values else 1.0
        )
        self.require_masks = partial(require_masks, policy)
        self._viewer, self._device = SequencePreprocessor(policy.pipeline), policy.device
        self._state: Tensor | None = None
        self.identity = FingerprintCheck(f"the teacher in {run}", policy_file.fingerprint(policy))

    @torch.no_grad()
    def __call__(self, observations: Nested, starts: Tensor) -> Tensor:
        """Return `[T, B, width]` for raw `[T, B, ...]` steps. Columns continue the last call."""
        span = max(_ROWS // starts.shape[1], 1)
        whole = {"observations": observations, "starts": starts}
        pieces = (
            apply(lambda x: x[t : t + span].to(self._device), whole)  # noqa: B023 (called at once)
            for t in range(0, len(starts), span)
        )
        return torch.cat([self._outputs(**piece) for piece in pieces])

    def state_dict(self) -> dict[str, Any]:
        return {"viewer": self._viewer.state_dict(), "state": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        there = apply(lambda x: x if x is None else x.to(self._device), state)
        self._viewer.load_state_dict(there["viewer"])
        self._state = there["state"]

    def _outputs(self, observations: Nested, starts: Tensor) -> Tensor:
        actor = self._actor
        seen = apply(lambda x: x.flatten(0, 1), self._viewer(observations, starts))
        state = actor.initial_state(starts.shape[1]) if self._state is None else self._state
        outputs, self._state = actor.tower(seen, state, starts.flatten())
        taught = taught_outputs(actor.head, outputs, self._layout, self._temperature)
        return taught.unflatten(0, starts.shape)
