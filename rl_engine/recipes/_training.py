"""Starting and resuming a run in an env. What needs no network is checked before torch loads."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_engine.errors import UserError, as_path
from rl_engine.recipes import FROM_DATA, _saved, _setup
from rl_engine.runs import RunFolder, changes
from rl_engine.runs import trust as trusting
from rl_engine.runs.memory import check_fits
from rl_engine.user_code import with_variables

if TYPE_CHECKING:
    from rl_engine.loops import Policy
    from rl_engine.recipes._assembly import Outcome

CHANGES = changes.Rules(
    free={
        *("steps", "schedule_steps", "stop_at_return", "checkpoint_every", "keep_checkpoints"),
        *("eval_every", "eval_episodes", "eval_max_steps", "workers"),
        *("log_every", "buffer_on", "buffer_size"),
        *("store", "run_name", "backlog", "backlog_mb", "max_waiting", "publish_every"),
        "connect_seconds",
        *("collectors", "ray_address", "max_staleness", "send_steps", "collector_cpus"),
        *("collector_gpus", "collector_restarts", "collector_timeout"),
    },
    noted={
        *("device", "compile", "lr", "actor_lr", "critic_lr", "discriminator_lr"),
        "bonus_lr",
        *("schedule", "actor_schedule", "final_lr_fraction"),
    },
    movable={"data", "teacher", "init_from", "module"},
    secret={"env_kwargs", "stages"},
)


def train(
    algorithm: str,
    env: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    preset: bool = True,
    module: Any = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Any,
) -> "Policy":
    """Train in `env`, an id or a factory, and return the final policy.

    `settings` are the flags of `rl-engine train`, over the env's preset. Without `out` nothing is
    saved. `resume` continues the run in `out` if there is one, with its own settings where none are
    given. `module` is a network of your own: an `nn.Module`, a factory of one, or
    `file.py:factory`. With `data` or a `teacher`, the env is by default the one that they name.
    `trust` lets a run from elsewhere, to resume or to start from, run the code that it names.

    SIGINT and SIGTERM first save the run, and then take their usual effect.
    """
    if isinstance(module, str):
        settings, module = {**settings, "module": module}, None
    out = None if out is None else as_path(out, "out")
    if resume and out is None:
        raise UserError("resume=True needs out, the folder of the run")
    can_start = any(x is not None for x in (env, settings.get("data"), settings.get("teacher")))
    with trusting.granted(trust):
        if resume and out and ((out.expanduser() / "config.json").exists() or not can_start):
            outcome = proceed(algorithm, env, out, settings, module=module, quiet=quiet)
        else:
            if isinstance(algorithm, str) and algorithm in FROM_DATA:
                from rl_engine.recipes._data import with_env

                env, settings = with_env(algorithm, env, settings)
            setup = _setup.over_preset(algorithm, env, settings, preset=preset)
            outcome = start(setup, env, out, module=module, quiet=quiet)
    if outcome.stopped_by:  # or a script's loop over seeds would go on to the next
        signal.raise_signal(outcome.stopped_by)
    return outcome.policy


def start(
    setup: _setup.Setup, env: Any, out: Path | None, *, module: Any = None, quiet: bool = False
) -> "Outcome":
    if out is not None:
        RunFolder.check_free(out)
    _check_sizes(setup)
    _setup.check_sources(setup, env)

    from rl_engine.recipes._assembly import carry_out

    return carry_out(setup, env, out, module=module, quiet=quiet)


def proceed(
    algorithm: str,
    env: Any,
    run: Path,
    given: Mapping[str, Any],
    *,
    module: Any = None,
    quiet: bool = False,
) -> "Outcome":
    _setup.sections(algorithm)
    with RunFolder.open(run) as folder:
        saved = _saved.description(run)
        if saved["algorithm"] != algorithm:
            raise UserError(f"cannot resume a run of {saved['algorithm']} as {algorithm}")
        before = _saved.settings(saved, run)
        named = {*given, *["env"] * (env is not None), *["opponent"] * ("stages" in given)}
        trusting.check(saved, run, *{"env", "module", "opponent", *trusting.CONNECTIONS} - named)
        address = with_variables({k: v for k, v in before.flat.items() if k == "ray_address"})
        setup = _setup.resumed(before, saved["preset"], {**address, **given})
        CHANGES.compare(before.flat, setup.flat, "start a new run")
        if bool(before.store) != bool(setup.store):
            how = "with" if before.store else "without"
            raise UserError(f"cannot resume: the run began {how} a store")
        if bool(saved["custom"].get("module")) != (module is not None):
            was = saved["custom"].get("module")
            raise UserError(
                f"cannot resume: the run began with {f'the module {was}' if was else 'no module'} "
                f"in memory, and is now given {'none' if was else 'one'}"
            )
        if env is None:
            env = _env_of(saved, setup)
        _setup.check_sources(setup, env)

        from rl_engine.recipes._assembly import carry_out

        return carry_out(setup, env, folder, module=module, quiet=quiet)


def _env_of(saved: Mapping[str, Any], setup: _setup.Setup) -> Any:
    from rl_engine.recipes._data import NO_ENV, stand_in

    if saved["env_name"] != NO_ENV:
        return saved["env"]
    if setup.run.eval_every:
        raise UserError("eval_every needs an env, and this run has none")
    return stand_in(setup.further["data"].data)


def _check_sizes(setup: _setup.Setup) -> None:
    """The sizes are lower bounds, in bytes: of an env, a step in a rollout, and a process."""
    settings, count = setup.flat, setup.env.num_envs
    if not setup.collectors:
        check_fits("num_envs", count, 256)
        steps = count * settings.get("rollout_steps", 1)
        check_fits("num_envs times rollout_steps", steps, 0 if "cuda" in setup.run.device else 16)
    check_fits("num_envs times frame_stack", count * setup.env.frame_stack, 16)
    check_fits("workers", setup.env.workers, 10**7)
    check_fits("eval_episodes", setup.run.eval_episodes, 64)
