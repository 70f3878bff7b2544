"""Puts a run in an env together, and takes it to its end."""

import dataclasses
import logging
import shlex
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Any, NamedTuple

import gymnasium

from rl_engine import backends, envs
from rl_engine.distributed.ray.collector import count_envs, probe_config
from rl_engine.distributed.store.connection import DEFAULT_NAME
from rl_engine.envs import spaces
from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprints
from rl_engine.loops import Policy, evaluate
from rl_engine.loops._driver import Driver, Job
from rl_engine.loops.evaluation import play_env_config
from rl_engine.recipes import _agents, _launch
from rl_engine.recipes._advice import advise, check_schedule
from rl_engine.recipes._jobs import Materials, make_job
from rl_engine.recipes._setup import Setup
from rl_engine.runs import RunFolder, dependencies, printable, seed_everything, trust
from rl_engine.runs.folder import read_description, stamped
from rl_engine.runs.memory import naming_lack_of_memory, reusing_memory
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import absolute_spec

_log = logging.getLogger(__name__)

_LESS_MEMORY = (
    "Lower num_envs, rollout_steps, batch_size, minibatch_size, frame_stack or hidden_sizes"
)


class Outcome(NamedTuple):
    policy: Policy
    reached: int
    """Of the env steps or updates that the run's `steps` are."""
    finished: bool
    stopped_by: Signals | None
    idle: str | None
    """Why nothing was learnt, if nothing was."""


def carry_out(
    setup: Setup, source: Any, out: Path | RunFolder | None, *, module: Any, quiet: bool
) -> Outcome:
    """`out` is where a new run goes, if anywhere, or the open folder of one to resume."""
    _launch.check_backend()
    with own_generators(), naming_lack_of_memory(_LESS_MEMORY), ExitStack() as stack:
        seed_everything(setup.run.seed)
        used = stack.enter_context(backends.record())
        config = probe_config(setup.env) if setup.collectors else _agents.env_config(setup)
        env = stack.enter_context(closing(envs.make(source, config)))
        _agents.check_kind(setup, env)
        description = _describe(setup, source, env, module)
        description["files"] = dependencies.hashes(description)
        folder = out if isinstance(out, RunFolder) else None
        old = read_description(folder.path) if folder else {}
        if folder:
            description = _resumed(old, description)
        path = out.path if isinstance(out, RunFolder) else out
        horizon = description["schedule_horizon"]
        job = make_job(Materials(setup, source, env, module, horizon, path), stack)
        if setup.run.eval_every and not (job.evaluate or job.evaluator):
            job = _evaluated(job, setup, source, stack)
        if job.policy().device.type == "cpu":
            stack.enter_context(reusing_memory())

        def opened() -> RunFolder:
            nonlocal folder
            if folder is None:
                assert isinstance(out, Path)
                policy = job.policy()
                late = {"device": str(policy.device), "masked": policy.masked}
                config = stamped(description | late, out)
                folder = stack.enter_context(RunFolder.create(out, config))
            folder._note_backends(used)
            return folder

        driver = Driver(job, setup.run, None if out is None else opened)
        if folder:
            driver.resume(folder, comparable=_scores_compare(old, description))
        if not driver.finished:
            check_schedule(setup.flat, horizon)
        if folder:
            # An env in memory leaves the old one's name standing, which nobody has vouched for.
            unchecked = () if isinstance(source, str) else trust.untrusted(old, ["env"])
            folder.update_config(stamped(description, folder.path, unchecked))
        if not quiet:
            _announce(setup, env, driver, job)
        if not driver.finished:
            advise(setup, resumed=bool(old))
        stopped_by = driver.run(quiet=quiet)
        idle = _why_idle(driver.last, setup, resumed=bool(old))
        return Outcome(job.policy(), driver.last[job.counter], driver.finished, stopped_by, idle)


def _why_idle(last: dict[str, Any], setup: Setup, *, resumed: bool) -> str | None:
    if last.get("updates") == 0:
        return "it ended before its first update"
    rates = [setup.flat.get(name) for name in ("lr", "actor_lr")]
    return "its learning rate is 0" if not resumed and 0 in rates and not any(rates) else None


def _evaluated(job: Job, setup: Setup, source: Any, stack: ExitStack) -> Job:
    """`job`, scored in envs of its own so that training's episodes go on undisturbed."""
    run = setup.run
    env = stack.enter_context(
        closing(envs.make(source, play_env_config(setup.env, run.eval_episodes)))
    )
    score = partial(evaluate, env=env, episodes=run.eval_episodes, max_steps=run.eval_max_steps)
    return dataclasses.replace(job, evaluate=score)


def _describe(setup: Setup, source: Any, env: Any, module: Any) -> dict[str, Any]:
    """The run's `config.json`."""
    return {
        "algorithm": setup.name,
        "env": absolute_spec(source) if isinstance(source, str) else None,
        "env_name": env.name,
        "native_env": env.native,
        "num_envs": _count_envs(setup, env),
        "config": setup.flat,
        "preset": setup.preset,
        "custom": {"module": None if module is None else _name_of(module)},
        "fingerprints": fingerprints(env=source, module=module),
        "observation_space": spaces.to_json(env.observation_space),
        "action_space": spaces.to_json(env.action_space),
        **({"agents": env.spaces.to_json()} if hasattr(env, "teams") else {}),
        "schedule_horizon": setup.run.schedule_steps or setup.run.steps,
        "backends": {},
        "versions": {"gymnasium": gymnasium.__version__},
    }


def _count_envs(setup: Setup, env: Any) -> int:
    return count_envs(env, setup.env, setup.further["ray"]) if setup.collectors else env.num_envs


def _name_of(module: Any) -> str:
    return getattr(module, "__qualname__", type(module).__qualname__)


def _resumed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The description of a run that began as `old` and goes on as `new`. Raises if it cannot."""
    if "agents" in new:
        _agents.check_resumable(old, new)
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


def _scores_compare(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether evaluations play the same env, for as long, as before."""
    same_file = old.get("files", {}).get("env") in (None, new["files"].get("env"))
    same_id = old["env_name"] == new["env_name"] or ":" in new["env_name"] or not new["env"]
    limit = old["config"].get("eval_max_steps")
    return same_file and same_id and limit in (None, new["config"]["eval_max_steps"])


def _sample_command(setup: Setup, env: Any) -> str:
    config = setup.further["store"]
    named = "" if config.run_name == DEFAULT_NAME else f" --run-name {config.run_name}"
    return f"rl-engine sample --store {shlex.quote(config.store)}{named} --env {env.name}"


def _announce(setup: Setup, env: Any, driver: Driver, job: Job) -> None:
    lines = [f"{setup.name} on {_count_envs(setup, env)} x {env.name}"]
    if setup.collectors:
        lines[0] += f", in {setup.collectors} of Ray's workers"
    if setup.store:
        lines = [f"{setup.name} on {env.name}, from samplers: {_sample_command(setup, env)}"]
    elif env.native:
        maker = "the env" if hasattr(env, "teams") else "Gymnasium"
        lines.append(f"stepping its native twin; --no-native-env steps {maker}'s own")
    if hasattr(env, "teams"):
        lines.append(_agents.roster(env.spaces))
    lines += job.notes
    if job.policy().masked:
        lines.append("keeping to its action masks; --no-action-masks ignores them")
    if setup.preset:
        lines.append(f"preset: {', '.join(f'{k} {v}' for k, v in setup.preset.items())}")
    if count := driver.last[job.counter]:
        lines.append(f"resuming at {count:,} steps")
    if driver.finished:
        goal = "total" if count >= setup.run.steps else "stop_at_return"
        lines.append(f"the run has already reached its {goal}")
    print(printable("\n".join(lines)), flush=True)
