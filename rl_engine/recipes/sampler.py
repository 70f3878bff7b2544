"""Joins a run in a store, to send it trajectories, to score its weights or to fetch the best.

Whoever can write to the database can write the run's description. So nothing in it that names code,
or that is handed to the env's code, is ever used.
"""

import json
import os
import secrets
import uuid
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rl_engine.collect.exploration import ExplorationConfig
from rl_engine.distributed.env_runner import EnvRunner
from rl_engine.distributed.run import sampler_spec
from rl_engine.distributed.store import Store, connection, schema
from rl_engine.distributed.store.connection import DEFAULT_NAME, connect_within
from rl_engine.distributed.store.sampler import (
    Replaced,
    SamplerClient,
    Stopped,
    check_env,
    send_trajectories,
    validate_weights,
)
from rl_engine.envs import EnvConfig
from rl_engine.envs.source import resolve
from rl_engine.errors import UserError
from rl_engine.loops.loop import RunSettings
from rl_engine.recipes.recipe import check_backend
from rl_engine.recipes.registry import METHODS, find
from rl_engine.recipes.settings import from_flat, sections
from rl_engine.runs import checkpoints, printable
from rl_engine.runs.disk import write_file
from rl_engine.settings import Settings
from rl_engine.user_code import load_object

_NEEDED = {
    "algorithm": str,
    "config": dict,
    "env_name": str,
    "custom": dict,
    "masked": list,
    "observation_space": dict,
    "action_space": dict,
    "num_envs": int,
    "schedule_horizon": int,
}
REPLAYED_STEPS = 32


@dataclass(frozen=True, kw_only=True)
class StoreAddress(Settings):
    """Where a run is in a store."""

    store: str | None = None
    """The trainer's redis:// or mongodb:// URL; by default RL_ENGINE_STORE."""
    run_name: str = DEFAULT_NAME
    """The name that the trainer was given."""
    connect_seconds: float = 10.0
    """How long to try to reach the database at first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "connect_seconds")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(StoreAddress):
    """Step envs for a trainer that was given --store, until its run ends or is told to stop.

    What is not set here is as in the run.
    """

    env: str
    """A Gymnasium id, module:Id, or file.py:factory, with the spaces of the run's env."""
    env_kwargs: str | None = None
    """Keyword arguments of the env or its factory, as a JSON object. Never taken from the run."""
    module: str | None = None
    """file.py:factory, if the run has a network of your own. Never taken from the run."""
    num_envs: int | None = None
    """Copies of the env that step together."""
    workers: int = 0
    """Processes that share the Gymnasium envs between them; 0 steps them in this one."""
    native_env: bool = True
    """Step the native version of the Gymnasium env, where there is one and the run does."""
    seed: int | None = None
    """Seeds the envs and the actions; by default a random one, which is printed."""
    trajectory_steps: int | None = None
    """Steps of each env in a trajectory; by default 32, or IMPALA's rollout_steps."""
    steps: int | None = None
    """Leave after sending this many env steps."""

    exploration: tuple[str, ...] = ()
    """policy, greedy, epsilon-greedy, boltzmann, gaussian, ornstein-uhlenbeck or parameter-noise.
    Several are assigned to the envs in turn."""
    epsilon: float | None = None
    """The chance of a random action. It stays so, unless final_epsilon is given too."""
    final_epsilon: float | None = None
    """That chance in the end."""
    boltzmann_temperature: float | None = None
    """The temperature of Boltzmann exploration, which stays in the same way."""
    final_boltzmann_temperature: float | None = None
    """That temperature in the end."""
    noise_std: float | None = None
    """The std of the noise on real actions, which stays in the same way."""
    final_noise_std: float | None = None
    """That std in the end."""
    noise_reversion: float | None = None
    """The share of Ornstein-Uhlenbeck noise that fades at each step."""
    parameter_noise_std: float | None = None
    """The std of the noise on the weights at first."""
    exploration_fraction: float | None = None
    """The share of the run over which those reach their final values."""

    validate: bool = False
    """Send no steps. Score the newest weights instead, and keep the best in the store."""
    episodes: int | None = None
    """With validate: episodes for each score, on fixed seeds; by default eval_episodes."""
    keep_best: int = 3
    """With validate: how many weights are kept, for `rl-engine store best`."""
    validate_every: int = 0
    """With validate: the trainer's env steps between scores, at least."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "num_envs", "trajectory_steps", "steps", "episodes", "keep_best")
        self._at_least(0, "workers", "seed", "validate_every")
        self._require("seed", (self.seed or 0) < 2**62, "below 2**62")
        self._require("env", bool(self.env), "an id or file.py:factory")
        ExplorationConfig(**self.explored)
        EnvConfig(env_kwargs=self.env_kwargs or "{}")
        sending = {"steps", "trajectory_steps", *self.explored}
        idle = sending if self.validate else {"episodes", "keep_best", "validate_every"}
        for field in fields(self):
            if field.name in idle and getattr(self, field.name) != field.default:
                when = "without" if self.validate else "with"
                raise UserError(f"{field.name} applies only {when} --validate")

    @property
    def explored(self) -> dict[str, Any]:
        """The settings of exploration that replace the run's."""
        own = {field.name: getattr(self, field.name, None) for field in fields(ExplorationConfig)}
        given = {name: value for name, value in own.items() if value not in (None, ())}
        return {f"final_{name}": None for name in given if f"final_{name}" in own} | given


def sample(config: SampleConfig) -> None:
    """Serve the run until it stops. If a new run takes its name, the sampler joins that."""
    resolve(config.env)
    if config.module is not None:
        load_object(config.module, "module")
    with closing(open_store(config)) as store:
        while True:
            try:
                return _serve(SamplerClient(store, _say), config)
            except Replaced:
                _say("another run has taken the name")
            except Stopped:
                return _say("the run has stopped")


def _serve(client: SamplerClient, config: SampleConfig) -> None:
    description = client.description
    settings = _sampler_settings(description, config)

    check_backend()
    steps = config.trajectory_steps or (REPLAYED_STEPS if "replay" in settings.configs else None)
    spec = sampler_spec(settings, config.env, description["schedule_horizon"], steps=steps)
    seed = secrets.randbelow(2**31) if config.seed is None else config.seed
    name = f"{client.run.id}-{uuid.uuid4().hex[:12]}"
    with closing(EnvRunner(spec, name=name, seed=seed)) as runner:
        task = runner.task
        check_env(task, description)
        doing = "validating" if config.validate else f"sampling with seed {seed}"
        _say(f"{doing} in {task.num_envs} x {task.name}, for {settings.name}")
        if config.validate:
            validate_weights(
                client,
                runner,
                episodes=config.episodes or settings.run.eval_episodes,
                max_steps=settings.run.eval_max_steps,
                every=config.validate_every,
                keep=config.keep_best,
            )
        else:
            send_trajectories(client, runner, config.steps)


def _sampler_settings(description: Mapping[str, Any], config: SampleConfig) -> RunSettings:
    run = _stored_settings(description, {})
    if bool(description["custom"].get("module")) != (config.module is not None):
        raise UserError(
            "the run has no network of its own, so leave out --module"
            if config.module
            else "the run has a network of its own. Name it with --module file.py:factory; a "
            "sampler runs no code that the database names"
        )
    theirs = description["config"].get("env_kwargs", "{}")
    if config.env_kwargs is None and theirs != "{}":
        raise UserError(
            f"the run's env has the arguments {theirs!s:.300}. Give this one's with --env-kwargs, "
            "or '{}' for none; a sampler takes none from the database"
        )
    if config.explored and not hasattr(run.algorithm, "exploration"):
        raise UserError(f"{run.name} explores by its policy alone, so only its seed can differ")
    count = config.num_envs or max(run.env.num_envs, config.workers)
    if config.validate:
        count = min(count, config.episodes or run.run.eval_episodes)
    own = {
        "module": config.module,
        "env_kwargs": config.env_kwargs or "{}",
        "num_envs": count,
        "workers": min(config.workers, count) if config.validate else config.workers,
        # As `rl-engine eval` does, so that the two give one score.
        "native_env": config.native_env and run.env.native_env and not config.validate,
    }
    if ways := getattr(run.algorithm, "exploration", ()):
        own["exploration"] = ways[:count]
    return _stored_settings(description, own | config.explored)


def open_store(where: StoreAddress) -> Store:
    url = os.environ.get(connection.URL_VARIABLE) if where.store is None else where.store
    if not url:
        raise UserError(f"give the database's URL with --store, or in {connection.URL_VARIABLE}")
    return connect_within(url, where.run_name, where.connect_seconds)


def _stored_settings(description: Mapping[str, Any], own: Mapping[str, Any]) -> RunSettings:
    """Return the run's settings under `own`, which alone gives `module` and `env_kwargs`."""
    if bad := [k for k, kind in _NEEDED.items() if not isinstance(description.get(k), kind)]:
        raise UserError(f"the run's description in the store lacks a valid {', '.join(bad)}")
    name = description["algorithm"]
    in_env = name in METHODS and METHODS[name].in_env
    if not (in_env and "store" in sections(find(name))):
        raise UserError(f"the store holds a run of {name!r:.100}, which takes no samplers")
    never = {"module": None, "env_kwargs": "{}", "workers": 0}
    return from_flat(find(name), {**description["config"], **never, **own})


def write_best(store: Store, out: Path) -> list[tuple[schema.ValidationScore, Path]]:
    """Write each of the kept weights to a folder that reads as a run's does, best first."""
    kept, found = schema.kept(store.notes()), store.fetch(schema.DESCRIPTION)
    if not kept or not found:
        raise UserError(
            "the run has no validated weights; `rl-engine sample --validate` keeps them"
        )
    description = schema.description(found[1])
    settings, env = _stored_settings(description, {}), description.get("env")
    is_plain = isinstance(env, str) and ":" not in env
    config = {
        **{key: description[key] for key in _NEEDED},
        "env": env if is_plain and description["config"].get("env_kwargs") == "{}" else None,
        "config": settings.flat,
        "preset": {},
        "backends": {},
        "versions": {},
        "format_version": checkpoints.FORMAT_VERSION,
    }
    written = []
    for score in kept:
        folder = out.expanduser() / f"steps-{score.env_steps}"
        if weights := store.fetch(score.name):  # unless better ones have just replaced them
            file = folder / "policy.safetensors"
            if any(folder.glob("*")) and not (file.exists() and file.read_bytes() == weights[1]):
                raise UserError(f"{folder} already holds something else. Choose another folder")
            write_file(file, weights[1])
            write_file(folder / "config.json", json.dumps(config, indent=2).encode() + b"\n")
            written.append((score, folder))
    return written


def _say(text: str) -> None:
    print(printable(text), flush=True)
