"""The env of a run that learns from data: the user's, or else the one that the data names."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium

from rl_engine.datasets import Dataset
from rl_engine.datasets.dataset import common_space
from rl_engine.datasets.header import DatasetHeader, read_header
from rl_engine.envs import EnvConfig
from rl_engine.envs import source as _source
from rl_engine.errors import UserError
from rl_engine.recipes import _saved, _setup, _task

NO_ENV = "no env"
_HARMLESS_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "HumanRendering")


def with_env(name: str, env: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The env, and `given` over the settings that make it the task of the data or the teacher."""
    # The other settings are checked later, since they may be valid only beside the preset's.
    named = _setup.exact(
        name, {k: given[k] for k in ("data", "teacher") if given.get(k) is not None}
    )
    data, teacher = named.further["data"].data, named.flat.get("teacher")
    if not data and not teacher:
        other = ", or --teacher, a run to distil" * ("teacher" in named.further)
        raise UserError(f"{name} needs --data, a Minari dataset's folder or id{other}")
    if not data:
        if env is None and (env := _env_of_run(teacher)) is None:
            raise UserError(f"the run in {teacher} does not say where its env is. Give --env")
        return env, _task.overridden(_task_of_run(teacher, env), given)
    headers = [read_header(source) for source in data]
    given = {"frame_skip": _frame_skip(headers), **given} if "frame_skip" not in given else given
    if env is not None:
        task = _task_of_data(headers, env, given)
        if task is None:
            task = _task_of_run(teacher, env) if teacher else {}
        return env, _task.overridden(task, given)
    optional = named.family in ("cloning", "offline")
    unscored = optional and given.get("eval_every") == 0
    try:
        env, task = _named_env(headers)
    except UserError:
        if not unscored:
            raise
        env, task = None, {}
    if env is not None and unscored and not _serves(env, task, headers):
        env, task = None, {}
    if env is None and teacher and (env := _env_of_run(teacher)):
        task = _task_of_run(teacher, env)
    if env is not None:
        return env, _task.overridden(task, given)
    if not optional or given.get("eval_every") or given.get("stop_at_return") is not None:
        raise UserError(f"dataset {headers[0].name} names no Gymnasium env. Give --env")
    return stand_in(data), {**given, "eval_every": 0}


def stand_in(data: tuple[str, ...]) -> Any:
    """A factory of an env that has the data's spaces, for a run that is never evaluated."""
    dataset = Dataset(data)

    def make(**_: Any) -> gymnasium.Env[Any, Any]:
        env = gymnasium.Env[Any, Any]()
        env.observation_space, env.action_space = dataset.observation_space, dataset.action_space
        return env

    make.__name__ = NO_ENV
    return make


def _serves(name: str, task: Mapping[str, Any], headers: list[DatasetHeader]) -> bool:
    """Whether that env can be made here, and has the data's spaces."""
    try:
        with gymnasium.make(name, **json.loads(task.get("env_kwargs", "{}"))) as env:
            common_space(headers, "observation", env.observation_space)
            common_space(headers, "action", env.action_space)
    except Exception:  # such as a simulator that is not installed
        return False
    return True


def _env_of_run(folder: Any) -> str | None:
    run = Path(str(folder))
    saved = _saved.description(run)
    _saved.admit(saved, run, "env")
    return saved["env"]


def _task_of_run(folder: Any, env: Any) -> dict[str, Any]:
    """The teacher's task if `env` is its env. In any env, its actions last as long as before."""
    run = Path(str(folder))
    saved = _saved.description(run)
    task = _task.settings_of(_saved.settings(saved, run))
    same = env == saved["env"] or _task.is_same_env(saved, env)
    return task if same else {"frame_skip": task["frame_skip"]}


def _task_of_data(
    headers: list[DatasetHeader], env: Any, given: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments and time limit of the datasets that were recorded in the user's own `env`.

    None if there are no such datasets, or if they disagree.
    """
    try:
        specs = [(header, spec) for header in headers if (spec := header.env_spec)]
    except UserError:  # Naming the env is the way round a spec that cannot be read.
        return None
    if not specs or (known := _source.resolve(env).spec) is None:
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
    """Only an id that is registered already, with no wrappers: a dataset could name any code."""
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
    """The settings in which `spec` differs from its registered id, less the `given` arguments.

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
