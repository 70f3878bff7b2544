"""Runs a language model's rollouts and rewards in Ray's workers."""

import dataclasses
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from rl_engine.distributed.ray.config import RayConfig, WorkerConfig
from rl_engine.distributed.ray.connection import check_resources, cluster
from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rewards.scoring import RewardCaller, Rewards
from rl_engine.llm.rollout.protocol import Rollout

if TYPE_CHECKING:
    from rl_engine.distributed.ray.payload import WorkerPayload
    from rl_engine.distributed.ray.workers import RayWorker, WorkerPool


class RayWorkers:
    """The `workers` of a `GRPOTrainer` or `PPOTrainer`. They live as long as the `with` block.

    The weights are sent before each rollout, so no sample is stale. A worker that dies is
    restarted, and its share is done again with the same seed, so the run's result does not change.
    """

    def __init__(self, config: WorkerConfig) -> None:
        if not isinstance(config, WorkerConfig):
            raise UserError(f"config must be a WorkerConfig; got {config!r}")
        self.config = config
        self._stack = ExitStack()
        self._ray: Any = None

    def __enter__(self) -> "RayWorkers":
        self._ray = self._stack.enter_context(cluster(self.config.ray_address))
        return self

    def __exit__(self, *exception: object) -> None:
        self._ray = None
        self._stack.close()

    @property
    def description(self) -> dict[str, Any]:
        """The settings, as a run records them."""
        return dataclasses.asdict(self.config)

    def rewards(self, rewards: Rewards, config: RolloutConfig) -> RewardCaller | None:
        """Start the reward workers and return their caller, or None if there are to be none."""
        self._check(config)
        if not (self.config.reward_workers and rewards.names):
            return None
        from rl_engine.distributed.ray import reward_workers as remote

        count, gpus = self.config.reward_workers, self.config.reward_gpus
        payload = remote.pack_rewards(rewards, config, self._threads(count))
        pool = self._start_pool("reward worker", remote.RewardWorker, payload, count, gpus)
        return partial(remote.RayScoring, pool, rewards.names, config.seed)

    def rollout(
        self, policy: LanguagePolicy, tokenizer: Any, config: RolloutConfig
    ) -> Rollout | None:
        """Start the collectors and return their `Rollout`, or None if there are to be none."""
        self._check(config)
        if not self.config.collectors:
            return None
        from rl_engine.distributed.ray import rollout_workers as remote

        count, gpus = self.config.collectors, self.config.collector_gpus
        payload = remote.pack_policy(policy, tokenizer, config, self._threads(count))
        pool = self._start_pool("collector", remote.RolloutWorker, payload, count, gpus)
        return remote.RayRollout(pool, policy)

    def _check(self, config: RolloutConfig) -> None:
        if self._ray is None:
            raise UserError("make and use the trainer inside `with RayWorkers(...) as workers:`")
        c = self.config
        c._check_fits(config.rollout)
        cpus = c.collector_cpus * (c.collectors + c.reward_workers)
        gpus = c.collector_gpus * c.collectors + c.reward_gpus * c.reward_workers
        check_resources(self._ray, c.ray_address, cpus, gpus)

    def _threads(self, count: int) -> int:
        """Return the threads for each of `count` workers.

        Sampling, scoring and the update mostly take turns, so each may use all of the cores.
        """
        cpus = [node["Resources"].get("CPU", 0) for node in self._ray.nodes() if node["Alive"]]
        return max(int(self.config.collector_cpus or min(sum(cpus) / count, max(cpus))), 1)

    def _start_pool(
        self, label: str, kind: "type[RayWorker]", payload: "WorkerPayload", count: int, gpus: float
    ) -> "WorkerPool":
        from rl_engine.distributed.ray.workers import WorkerPool

        c = self.config
        each = RayConfig(
            collectors=count,
            collector_cpus=c.collector_cpus,
            collector_gpus=gpus,
            collector_restarts=c.collector_restarts,
            collector_timeout=c.collector_timeout,
        )
        pool = WorkerPool(label, kind, payload, each)
        self._stack.callback(pool.close)
        return pool
