"""A collector whose envs are stepped by Ray's workers."""

import dataclasses
from contextlib import ExitStack, closing
from typing import Any

from rl_engine import envs
from rl_engine.collect import Bonus, Explorer
from rl_engine.distributed.acting_state import behavior_of, is_user_class
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import WorkerSpec
from rl_engine.distributed.ray.config import RayConfig
from rl_engine.distributed.ray.connection import check_resources, cluster
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicy, Policy, RunConfig
from rl_engine.loops.evaluation import play_env_config
from rl_engine.nested import Nested, named_leaves

_DEFAULT_STALENESS = 4


class RayCollector(RemoteCollector):
    """A stand-in for a `Collector`, whose `[T, B, ...]` batches come from Ray's workers.

    Close it, or use it as a context manager. `env` is an id or a factory. The workers share
    `env_config.num_envs` copies of it, under that config's transforms. Each acts by a copy of
    `algorithm` that gets its weights before each batch, or its whole state if the class is your
    own. `module` is the one that the algorithm was made with, if any.

    With a `max_staleness`, a batch is whichever trajectories were ready. For an off-policy
    algorithm they are packed into `num_envs` columns as `Replay` takes them, and "valid" marks the
    steps.
    """

    def __init__(
        self,
        algorithm: Any,
        env: Any,
        env_config: envs.EnvConfig | None = None,
        config: RayConfig | None = None,
        *,
        seed: int = 0,
        module: Any = None,
        bonus: Bonus | None = None,
    ) -> None:
        env_config, config = env_config or envs.EnvConfig(), config or RayConfig(collectors=2)
        if not config.collectors:
            raise UserError(
                "a RayCollector needs collectors of at least 1. Otherwise use a Collector"
            )
        config._check_fits(env_config.num_envs)
        with ExitStack() as stack:
            self._task = stack.enter_context(closing(envs.make(env, probe_config(env_config))))
            masks = self._task.reset(seed).action_masks
            self._masked = () if masks is None else tuple(named_leaves(masks, "masks"))
            self._plan = worker_spec(algorithm, env, env_config, config, module)
            wrapped, self._normalizer = self._plan.wrap(self._task)
            pool, _ = start_workers(self._plan, config, stack, seed=seed)
            width = count_envs(self._task, env_config, config) if self._plan.replayed else None
            super().__init__(pool, algorithm, wrapped, replay_envs=width, bonus=bonus)
            self._stack = stack.pop_all()

    def __enter__(self) -> "RayCollector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers, and Ray if this collector started it."""
        self._stack.close()

    def policy(self) -> Policy:
        """Return the algorithm's actor, with the statistics that all workers have gathered."""
        spaces = self._task.observation_space, self._task.action_space
        actor, config = self._algorithm.actor, self._plan.env_config
        return Policy(actor, *spaces, config, envs.pipeline_state(self.env), masked=self._masked)

    def standardize(self, observations: Nested) -> Nested:
        """Normalise `[N, ...]` raw observations, which an off-policy algorithm's batches hold.

        It changes nothing without `normalize_observations`.
        """
        return self._normalizer.standardize(observations) if self._normalizer else observations


def probe_config(config: envs.EnvConfig) -> envs.EnvConfig:
    """Return the config of the trainer's own env, which only shows the spaces and the masks."""
    return play_env_config(config, 1, workers=0)


def count_envs(probe: envs.Env, env_config: envs.EnvConfig, config: RayConfig) -> int:
    """Count the envs of all workers. A factory with a batch size of its own keeps it in each."""
    return env_config.num_envs if probe.num_envs == 1 else probe.num_envs * config.collectors


def worker_spec(
    algorithm: Any,
    env: Any,
    env_config: envs.EnvConfig,
    config: RayConfig,
    module: Any,
    *,
    rollout_steps: int | None = None,
    gamma: float | None = None,
) -> WorkerSpec:
    """Describe the workers that collect for `algorithm`.

    `rollout_steps` and `gamma` are by default those of its config, or else its loop's defaults.
    """
    loop = getattr(algorithm, "loop", None)

    def default(name: str) -> Any:
        holders = algorithm.config, getattr(loop, "collection", None)
        if (holder := next((x for x in holders if hasattr(x, name)), None)) is None:
            raise UserError(f"{type(algorithm).__name__} needs a loop, or {name} in its config")
        return getattr(holder, name)

    if is_user_class(algorithm) and loop is not None:
        replayed = issubclass(loop, OffPolicy)
    else:
        replayed = isinstance(behavior_of(algorithm), Explorer)
    steps = rollout_steps or default("rollout_steps")
    return WorkerSpec(
        env=env,
        env_config=env_config,
        algorithm=type(algorithm),
        config=algorithm.config,
        horizon=getattr(algorithm, "horizon", None),
        steps=max(steps, config.send_steps) if replayed else steps,
        replayed=replayed,
        module=getattr(algorithm, "module", None) if module is None else module,
        gamma=default("gamma") if gamma is None else gamma,
    )


def start_workers(
    spec: WorkerSpec,
    config: RayConfig,
    stack: ExitStack,
    *,
    seed: int,
    evaluated: RunConfig | None = None,
) -> tuple[Any, Any]:
    """Start the collectors, and an evaluator if `evaluated` is given, and return both."""
    corrects = spec.replayed or getattr(spec.algorithm, "corrects_staleness", False)
    config._check_staleness(spec.algorithm.__name__, corrects=corrects)
    if (staleness := config.max_staleness) is None:
        staleness = _DEFAULT_STALENESS if corrects else 0
    ray = stack.enter_context(cluster(config.ray_address))

    # These import Ray, which is optional.
    from rl_engine.distributed.ray.env_workers import CollectorPool, RemoteEvaluator
    from rl_engine.distributed.ray.payload import pack_spec
    from rl_engine.distributed.ray.workers import stop_workers, wait_until_started

    payload, num_envs = pack_spec(spec), spec.env_config.num_envs
    count = config.collectors + (1 if evaluated else 0)
    if config.collector_cpus is None:
        enough = ray.available_resources().get("CPU", 0) >= count
        config = dataclasses.replace(config, collector_cpus=float(enough))
    cpus, gpus = count * (config.collector_cpus or 0), count * config.collector_gpus
    check_resources(ray, config.ray_address, cpus, gpus)
    pool = CollectorPool(payload, config, num_envs=num_envs, staleness=staleness, seed=seed)
    workers = list(pool.workers)
    stack.callback(stop_workers, workers)
    evaluator = None
    if evaluated:
        if timeout := config.collector_timeout:  # An evaluation is longer than a trajectory.
            most = evaluated.eval_episodes * evaluated.eval_max_steps
            longer = max(most / (spec.steps * (num_envs // config.collectors)), 1)
            config = dataclasses.replace(config, collector_timeout=timeout * longer)
        evaluator = RemoteEvaluator(payload, config, evaluated, num_envs)
        workers.append(evaluator.worker)
    wait_until_started(workers)
    return pool, evaluator
