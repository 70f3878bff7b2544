"""A collector whose envs are stepped by Ray's workers."""

import dataclasses
from contextlib import ExitStack, closing
from typing import Any

from rl_engine import envs
from rl_engine.algorithms import IMPALA
from rl_engine.collect import Bonus, Explorer
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import WorkerSpec
from rl_engine.distributed.ray.config import RayConfig
from rl_engine.distributed.ray.connection import cluster
from rl_engine.errors import UserError
from rl_engine.loops import Policy, RunConfig
from rl_engine.loops.evaluation import play_env_config
from rl_engine.nested import Nested, named_leaves

_STALENESS = 4


class RayCollector(RemoteCollector):
    """An endless iterator of `[T, B, ...]` batches, to stand in for a `Collector`. Close it, or use
    it as a context manager.

    `env` is an id or a factory. The workers share `env_config.num_envs` copies of it, under that
    config's transforms, and act by copies of `algorithm` that get its weights before each batch.
    `module` is the one that the algorithm was made with, if any.

    With a `max_staleness`, a batch is whichever trajectories were ready. For an off-policy
    algorithm they lie in `num_envs` lanes as `Replay` takes them, with "valid" marking the steps.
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
            raise UserError("a RayCollector needs collectors of at least 1; else use a Collector")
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
        """Ends the workers, and Ray if this started it."""
        self._stack.close()

    def policy(self) -> Policy:
        """The algorithm's actor, with the statistics that all workers have gathered."""
        spaces = self._task.observation_space, self._task.action_space
        actor, config = self._algorithm.actor, self._plan.env_config
        return Policy(actor, *spaces, config, envs.pipeline_state(self.env), masked=self._masked)

    def standardize(self, observations: Nested) -> Nested:
        """For an off-policy algorithm, whose batches hold raw observations: `[N, ...]` of those as
        its networks take them. It changes nothing without `normalize_observations`."""
        return self._normalizer.standardize(observations) if self._normalizer else observations


def probe_config(config: envs.EnvConfig) -> envs.EnvConfig:
    """For the trainer's own env, which only shows the spaces and the masks."""
    return play_env_config(config, 1, workers=0)


def count_envs(probe: envs.Env, env_config: envs.EnvConfig, config: RayConfig) -> int:
    """Over all workers. A factory that makes a batch of its own size does so in each."""
    return env_config.num_envs if probe.num_envs == 1 else probe.num_envs * config.collectors


def worker_spec(
    algorithm: Any, env: Any, env_config: envs.EnvConfig, config: RayConfig, module: Any
) -> WorkerSpec:
    replayed, own = isinstance(algorithm.act, Explorer), algorithm.config
    steps = max(own.rollout_steps, config.send_steps) if replayed else own.rollout_steps
    horizon = getattr(algorithm, "_horizon", None)
    return WorkerSpec(env, env_config, type(algorithm), own, horizon, steps, replayed, module)


def start_workers(
    spec: WorkerSpec,
    config: RayConfig,
    stack: ExitStack,
    *,
    seed: int,
    evaluated: RunConfig | None = None,
) -> tuple[Any, Any]:
    """The collectors, and an evaluator if one is wanted, started side by side."""
    corrects = spec.replayed or issubclass(spec.algorithm, IMPALA)
    config._check_staleness(spec.algorithm.__name__, corrects=corrects)
    staleness = _STALENESS * corrects if config.max_staleness is None else config.max_staleness
    ray = stack.enter_context(cluster(config.ray_address))

    from rl_engine.distributed.ray.env_workers import CollectorPool, RemoteEvaluator
    from rl_engine.distributed.ray.payload import pack_spec
    from rl_engine.distributed.ray.workers import stop_workers, wait_until_started

    payload, num_envs = pack_spec(spec), spec.env_config.num_envs
    if config.collector_cpus is None:
        enough = ray.available_resources().get("CPU", 0) >= config.collectors + bool(evaluated)
        config = dataclasses.replace(config, collector_cpus=float(enough))
    if config.ray_address in (None, "local"):  # Any other cluster may still grow.
        _check_resources(ray.cluster_resources(), config, config.collectors + bool(evaluated))
    pool = CollectorPool(payload, config, num_envs=num_envs, staleness=staleness, seed=seed)
    workers = list(pool.workers)
    stack.callback(stop_workers, workers)
    evaluator = None
    if evaluated:
        if timeout := config.collector_timeout:  # It is for a trajectory, and episodes are longer.
            most = evaluated.eval_episodes * evaluated.eval_max_steps
            longer = max(most / (spec.steps * (num_envs // config.collectors)), 1)
            config = dataclasses.replace(config, collector_timeout=timeout * longer)
        evaluator = RemoteEvaluator(payload, config, evaluated, num_envs)
        workers.append(evaluator.worker)
    wait_until_started(workers)
    return pool, evaluator


def _check_resources(present: dict[str, float], config: RayConfig, workers: int) -> None:
    for kind, each in (("CPU", config.collector_cpus), ("GPU", config.collector_gpus)):
        if (each or 0) * workers > present.get(kind, 0):
            raise UserError(
                f"{workers} workers with collector_{kind.lower()}s {each:g} need more than the "
                f"{present.get(kind, 0):g} {kind}s that Ray has here"
            )
