"""Starts and resumes a run in an env: checks its settings, builds its loop and drives it."""

import dataclasses
import logging
import shlex
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from signal import Signals
from typing import Any, NamedTuple

import gymnasium
import torch

from rl_engine import backends, envs
from rl_engine.distributed.ray.collector import count_envs, probe_config
from rl_engine.distributed.ray.connection import check_installed
from rl_engine.distributed.run import RayRun, StoreRun
from rl_engine.distributed.store.connection import DEFAULT_NAME, connect_within
from rl_engine.envs import spaces
from rl_engine.envs.agents.teams import describe_mismatch, list_agents
from rl_engine.envs.source import resolve
from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprints
from rl_engine.loops import Policy
from rl_engine.loops.actor_check import check_actor
from rl_engine.loops.loop import RunSettings
from rl_engine.loops.offline import NO_ENV
from rl_engine.loops.run import EnvRun
from rl_engine.nn.entities import entity_sets
from rl_engine.recipes import init_from, offline, saved
from rl_engine.recipes.recipe import check_backend, check_filled, report_stop
from rl_engine.recipes.registry import METHODS, Method, find
from rl_engine.recipes.settings import (
    advise,
    check_schedule,
    how_to_allow,
    over_preset,
    resumed,
    sections,
)
from rl_engine.runs import (
    RunFolder,
    dependencies,
    driver,
    printable,
    read_config,
    seed_everything,
    trackers,
    trust,
)
from rl_engine.runs.folder import read_description, stamped
from rl_engine.runs.memory import check_fits, naming_lack_of_memory, reusing_memory
from rl_engine.runs.resume import changeable, compare
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import absolute_spec, load_object, with_variables

_log = logging.getLogger(__name__)

_LESS_MEMORY = (
    "Lower num_envs, rollout_steps, batch_size, minibatch_size, frame_stack or hidden_sizes"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    env: str
    """A Gymnasium id, module:Id, file.py:factory, or for several agents a PettingZoo module such as
    mpe2.simple_spread_v4. Its tuned preset applies under the flags."""
    out: str
    """Folder for the run."""
    preset: bool = True
    """Whether to apply that preset."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataInputs:
    out: str
    """Folder for the run."""
    env: str | None = None
    """A Gymnasium id, module:Id, or file.py:factory; by default the id that the data names. Its
    tuned preset applies under the flags."""
    preset: bool = True
    """Whether to apply that preset."""


class Outcome(NamedTuple):
    policy: Policy
    reached: int
    """The env steps or updates so far."""
    finished: bool
    stopped_by: Signals | None
    idle: str | None
    """Why nothing was learnt, if nothing was."""


class EnvRecipe:
    """The commands for an algorithm that trains in an env, or on data from one."""

    evaluate = staticmethod(saved.evaluate_run)
    export = staticmethod(saved.export_run)

    def __init__(self, method: Method) -> None:
        self._method, self._classes = method, sections(method)
        self._from_data = "data" in self._classes
        self.Inputs: type = DataInputs if self._from_data else Inputs
        self.sections: Mapping[str, type] = {
            method.name if title == "algorithm" else title: x for title, x in self._classes.items()
        }
        self.changeable: Collection[str] = {"env", *changeable(self._classes.values())}

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> RunSettings:
        if self._from_data:
            check_filled(inputs, "out", *([] if inputs.env is None else ["env"]))
        return self._configure(inputs.env, given, inputs.preset)[1]

    def train(self, inputs: Any, config: RunSettings) -> int:
        env, out = inputs.env, Path(inputs.out)
        if self._from_data:
            env, _ = offline.with_env(self._method, env, config.flat)
        else:
            check_filled(inputs, "env", "out")
        return _report(_start(config, env, out), out)

    def train_from_python(
        self, out: Path | None, given: Mapping[str, Any], *, resume: bool, preset: Any, quiet: bool
    ) -> tuple[Policy, Signals | None]:
        given = dict(given)
        env = given.pop("env", None)
        module = None if isinstance(given.get("module"), str) else given.pop("module", None)
        can_start = any(x is not None for x in (env, given.get("data"), given.get("teacher")))
        if resume and out and ((out.expanduser() / "config.json").exists() or not can_start):
            outcome = self._resume(out, env, given, module, quiet=quiet)
        else:
            env, settings = self._configure(env, given, preset)
            outcome = _start(settings, env, out, module, quiet=quiet)
        return outcome.policy, outcome.stopped_by

    def resume(self, run: Path, given: Mapping[str, Any]) -> int:
        with RunFolder.open(run):  # This fails now if the run is still going.
            old = saved.read_env_run(run)
        given = dict(given)
        env = given.pop("env", None)
        in_memory = [name for name, kind in old["custom"].items() if kind]
        if env is None and old["env"] is None and old["env_name"] != NO_ENV:
            in_memory.insert(0, "env")
        if in_memory:
            raise UserError(
                f"this run's {' and '.join(in_memory)} lived only in the memory of the script that "
                "started it. Run that script again with rl_engine.train(..., resume=True)"
            )
        return _report(self._resume(run, env, given), run)

    def _configure(
        self, env: Any, given: Mapping[str, Any], preset: bool
    ) -> tuple[Any, RunSettings]:
        """Return the env, which data may name, and the checked settings of a new run."""
        if self._from_data:
            env, given = offline.with_env(self._method, env, given)
        if given.get("init_from") is not None:
            given = init_from.with_inherited(self._method, env, given)
        return env, over_preset(self._method, env, given, preset=preset)

    def _resume(
        self,
        run: Path,
        env: Any,
        given: Mapping[str, Any],
        module: Any = None,
        *,
        quiet: bool = False,
    ) -> Outcome:
        with RunFolder.open(run) as folder:
            old = saved.read_env_run(run)
            self._method.check_is_that_of(old, "resume")
            before = saved.saved_settings(run, self._method)
            named = {*given, "env"} if env is not None else {*given}
            if "stages" in given:
                named.add("opponent")
            trust.check(old, run, *{"env", "module", "opponent", *trust.CONNECTIONS} - named)
            address = with_variables({k: v for k, v in before.flat.items() if k == "ray_address"})
            settings = resumed(before, old["preset"], {**address, **given})
            changed = [name for name, x in settings.flat.items() if before.get(name) != x]
            otherwise = "start a new run" + how_to_allow(self._classes.values(), changed)
            compare(self._classes.values(), before.flat, settings.flat, otherwise)
            if bool(before.get("store")) != bool(settings.get("store")):
                how = "with" if before.get("store") else "without"
                raise UserError(f"cannot resume: the run began {how} a store")
            if bool(was := old["custom"].get("module")) != (module is not None):
                then, now = (f"the module {was}", "none") if was else ("no module", "one")
                raise UserError(
                    f"cannot resume: the run began with {then} in memory, and is now given {now}"
                )
            if env is None and old["env_name"] == NO_ENV:
                if settings.run.eval_every:
                    raise UserError("eval_every needs an env, and this run has none")
                env = offline.placeholder_env(settings["data"])
            env = old["env"] if env is None else env
            _check_sources(settings, env)
            trackers.check(settings.run.report_to, old.get("trackers"))
            return _train(settings, env, folder, module, quiet=quiet)


def _start(
    settings: RunSettings, env: Any, out: Path | None, module: Any = None, *, quiet: bool = False
) -> Outcome:
    if out is not None:
        RunFolder.check_free(out)
    elif settings.run.report_to:
        raise UserError("report_to needs out, the folder whose metrics a tracker is given")
    _check_sizes(settings)
    _check_sources(settings, env)
    trackers.check(settings.run.report_to)
    return _train(settings, env, out, module, quiet=quiet)


def _train(
    settings: RunSettings, source: Any, out: Path | RunFolder | None, module: Any, *, quiet: bool
) -> Outcome:
    """Train to the end. `out` is a new run's path, the open folder of one to resume, or None."""
    check_backend()
    folder, path = (out, out.path) if isinstance(out, RunFolder) else (None, out)
    with own_generators(), naming_lack_of_memory(_LESS_MEMORY), ExitStack() as stack:
        seed_everything(settings.run.seed)
        used = stack.enter_context(backends.record())
        config = probe_config(settings.env) if settings.get("collectors") else settings.task_config
        task = stack.enter_context(closing(envs.make(source, config)))
        _check_agents(settings, task)
        description = _describe(settings, source, task, module)
        old = read_description(folder.path) if folder else {}
        if old:
            description = _describe_resumed(old, description)
        elif getattr(settings.algorithm, "entities", ()):
            _check_entity_masks(settings, task)
        horizon = description["schedule_horizon"]

        def open_folder() -> RunFolder:
            nonlocal folder
            if folder is None:
                assert path is not None
                late = {"device": str(loop.policy().device), "masked": loop.masked}
                folder = stack.enter_context(
                    RunFolder.create(path, stamped(description | late, path))
                )
            folder._note_backends(used)
            return folder

        loop = settings.algorithm_class.loop(
            settings, source, task, stack, module=module, horizon=horizon, out=path
        )
        _build(loop)
        run = _run_class(settings, resuming=bool(old))(loop, open_folder if path else None)
        check_actor(loop.policy())
        if loop.policy().device.type == "cpu":
            stack.enter_context(reusing_memory())
        if folder:
            driver.resume(run, folder)
            if not (run.finished or _scores_compare(old, description)):
                run.set_best_aside(folder)
        if not run.finished:
            check_schedule(settings, horizon)
        if folder:
            # An env in memory leaves the old one's name standing, which nobody has vouched for.
            unchecked = () if isinstance(source, str) else trust.untrusted(old, ["env"])
            folder.update_config(stamped(description, folder.path, unchecked))
        if not quiet:
            _announce(run)
        if not run.finished:
            advise(settings, resuming=bool(old))
        driving = driver.Driver(run, quiet=quiet, saves=path is not None)
        driving.train()
        idle = _why_idle(run.last, settings, resuming=bool(old))
        return Outcome(loop.policy(), run.count, run.finished, driving.stopped_by, idle)


def _build(loop: Any) -> None:
    """Build the loop's algorithm, and give it whatever it takes from other runs."""
    loop.build()
    if not isinstance(getattr(loop.algorithm, "actor", None), torch.nn.Module):
        raise UserError(
            f"{loop.settings.name}.build must set self.actor to the torch module that is "
            "evaluated, loaded and exported"
        )
    loop.notes += init_from.take_weights(loop)
    if "teacher" in loop.settings.configs and loop.settings["teacher"]:
        loop.teacher = offline.Teacher(loop.settings.configs["teacher"], loop.task, loop.algorithm)


def _run_class(settings: RunSettings, *, resuming: bool) -> type[EnvRun]:
    if settings.get("store"):
        return StoreRun
    return RayRun if "ray" in settings.configs and (resuming or settings["collectors"]) else EnvRun


def _check_sizes(settings: RunSettings) -> None:
    """Refuse counts that cannot fit in memory, by a lower bound on each item's bytes."""
    count = settings.env.num_envs
    if not settings.get("collectors"):
        check_fits("num_envs", count, 256)
        steps = count * settings.get("rollout_steps", 1)
        check_fits(
            "num_envs times rollout_steps", steps, 0 if "cuda" in settings.run.device else 16
        )
    check_fits("num_envs times frame_stack", count * settings.env.frame_stack, 16)
    check_fits("workers", settings.env.workers, 10**7)
    check_fits("eval_episodes", settings.run.eval_episodes, 64)


def _check_sources(settings: RunSettings, env: object) -> None:
    """Find the env and any module by name, so that a misspelt one starts no env or worker."""
    if settings.get("collectors"):
        check_installed()
    resolve(env)
    if settings.get("module") is not None:
        load_object(settings["module"], "module")
    if settings.get("store"):
        connect_within(settings["store"], settings["run_name"], settings["connect_seconds"]).close()


def _check_agents(settings: RunSettings, env: Any) -> None:
    if hasattr(env, "teams") and not settings.algorithm_class.multi_agent:
        in_envs = [name for name, entry in METHODS.items() if entry.in_env]
        able = [name for name in in_envs if find(name).cls.multi_agent]
        raise UserError(
            f"{settings.name} trains a single agent, and {env.name} is a PettingZoo env with the "
            f"agents {list_agents(env.agents)}. Train those with one of {', '.join(able)}"
        )
    if settings.algorithm_class.multi_agent and not hasattr(env, "teams"):
        raise UserError(
            f"{settings.name} trains several agents, and {env.name} has a single one. Give a "
            "PettingZoo env, such as mpe2.simple_spread_v4, or train this one with ppo"
        )


def _check_entity_masks(settings: RunSettings, env: Any) -> None:
    """Refuse to start a run whose empty slots might count as filled."""
    space, teams = env.observation_space, getattr(env, "teams", None)
    for observed in [space[team] for team in teams] if teams else [space]:
        entity_sets(observed, settings.algorithm, strict=True)


def _describe(settings: RunSettings, source: Any, env: Any, module: Any) -> dict[str, Any]:
    """Return the run's `config.json`."""
    method = settings.method
    in_memory = None if method.builtin or method.spec else method.cls
    description = {
        **method.description,
        "env": absolute_spec(source) if isinstance(source, str) else None,
        "env_name": env.name,
        "native_env": env.native,
        "num_envs": _count_envs(settings, env),
        "config": settings.flat,
        "preset": settings.preset,
        "custom": {"module": None if module is None else _name_of(module)},
        "fingerprints": fingerprints(env=source, module=module, algorithm=in_memory),
        "observation_space": spaces.to_json(env.observation_space),
        "action_space": spaces.to_json(env.action_space),
        **({"agents": env.spaces.to_json()} if hasattr(env, "teams") else {}),
        "schedule_horizon": settings.run.schedule_steps or settings.run.steps,
        "backends": {},
        "versions": {"gymnasium": gymnasium.__version__},
    }
    return description | {"files": dependencies.hashes(description)}


def _count_envs(settings: RunSettings, env: Any) -> int:
    return (
        count_envs(env, settings.env, settings.configs["ray"])
        if settings.get("collectors")
        else env.num_envs
    )


def _name_of(module: Any) -> str:
    return getattr(module, "__qualname__", type(module).__qualname__)


def _describe_resumed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the description of a run that began as `old` and goes on as `new`, if it can."""
    if "agents" in new:
        _check_same_agents(old, new)
    for key in ("observation_space", "action_space", "num_envs"):
        if old[key] != new[key]:
            was, now = (
                x[key] if key == "num_envs" else spaces.from_json(x[key]) for x in (old, new)
            )
            raise UserError(
                f"cannot resume in {new['env_name']}: its {key} is {now}, and the run's was {was}"
            )
    if old["env"] and new["env"] and old["env"] != new["env"]:
        _log.warning("the env was %s and is now %s", old["env"], new["env"])
    dependencies.report_changes(old, new)
    horizon = new["config"]["schedule_steps"] or old["schedule_horizon"]
    # Handing over the same env in memory does not make its source unknown.
    kept = {name: old[name] for name in ("backends", "versions")}
    kept["files"] = old.get("files", {}) | new["files"]
    return {**new, **kept, "schedule_horizon": horizon, "env": new["env"] or old["env"]}


def _check_same_agents(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    was, now = (envs.AgentSpaces.from_json(x.get("agents", {})) for x in (old, new))
    differs = describe_mismatch(was, now)
    if not differs and getattr(was.state_space, "shape", 0) != getattr(now.state_space, "shape", 0):
        differs = f"has the global state {now.state_space}, where the run had {was.state_space}"
    if differs:
        raise UserError(f"cannot resume in {new['env_name']}, which {differs}")


def _scores_compare(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether evaluations play the same env, for as long, as before."""
    same_file = old.get("files", {}).get("env") in (None, new["files"].get("env"))
    same_id = old["env_name"] == new["env_name"] or ":" in new["env_name"] or not new["env"]
    limit = old["config"].get("eval_max_steps")
    return same_file and same_id and limit in (None, new["config"]["eval_max_steps"])


def _sample_command(settings: RunSettings, env: Any) -> str:
    config = settings.configs["store"]
    named = "" if config.run_name == DEFAULT_NAME else f" --run-name {config.run_name}"
    return f"rl-engine sample --store {shlex.quote(config.store)}{named} --env {env.name}"


def _announce(run: EnvRun) -> None:
    settings, env = run.loop.settings, run.loop.task
    lines = [f"{settings.name} on {_count_envs(settings, env)} x {env.name}"]
    if collectors := settings.get("collectors"):
        lines[0] += f", in {collectors} of Ray's workers"
    if settings.get("store"):
        lines = [f"{settings.name} on {env.name}, from samplers: {_sample_command(settings, env)}"]
    elif env.native:
        maker = "the env" if hasattr(env, "teams") else "Gymnasium"
        lines.append(f"using the native env; --no-native-env steps {maker}'s own")
    if hasattr(env, "teams"):
        teams = "; ".join(f"{team} ({list_agents(x)})" for team, x in env.spaces.teams.items())
        kind = "turn-based" if env.spaces.turn_based else "parallel"
        lines.append(f"{kind}, with the teams: {teams}")
    lines += run.loop.notes
    if run.loop.masked:
        lines.append("keeping to its action masks; --no-action-masks ignores them")
    if settings.preset:
        lines.append(f"preset: {', '.join(f'{k} {v}' for k, v in settings.preset.items())}")
    if count := run.count:
        lines.append(f"resuming at {count:,} steps")
    if run.finished:
        goal = "total" if count >= settings.run.steps else "stop_at_return"
        lines.append(f"the run has already reached its {goal}")
    print(printable("\n".join(lines)), flush=True)


def _why_idle(last: dict[str, Any], settings: RunSettings, *, resuming: bool) -> str | None:
    if last.get("updates") == 0:
        return "it ended before its first update"
    rates = [settings.get(name) for name in ("lr", "actor_lr")]
    return "its learning rate is 0" if not resuming and 0 in rates and not any(rates) else None


def _report(outcome: Outcome, out: Path) -> int:
    """Say how the run ended, and return the exit code."""
    if outcome.stopped_by and not outcome.finished:
        return report_stop(outcome.stopped_by, outcome.reached, out)
    if outcome.idle:
        print(printable(f"nothing was learnt in {out}, since {outcome.idle}"))
        return 0
    command = "rl-engine eval" if read_config(out)["env"] else "rl-engine eval --env ENV"
    print(printable(f"the run is in {out}; `{command}` scores its policy"))
    return 0
