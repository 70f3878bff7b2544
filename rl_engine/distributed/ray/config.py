"""Settings of the workers on Ray. Every run reads them, so nothing here imports Ray."""

import os
from dataclasses import dataclass
from typing import Annotated

from rl_engine.settings import MayChange, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class RayConfig(Settings):
    """Steps the envs, and evaluates, in Ray's workers."""

    collectors: MayChange[int] = 0
    """Workers that share the num_envs envs, each with a copy of the policy; 0 uses no Ray."""
    ray_address: Annotated[MayChange[str | None], Needs("collectors")] = None
    """A running cluster's HOST:PORT, or auto; by default, or with local, Ray is started here."""
    max_staleness: Annotated[MayChange[int | None], Needs("collectors")] = None
    """How many batches the trainer may be ahead of the weights that made one. With 0 it waits for
    every collector. By default 4 for IMPALA and the off-policy algorithms; the others need 0."""
    send_steps: Annotated[MayChange[int], Needs("collectors")] = 16
    """For an off-policy algorithm, the fewest steps of each env that a collector sends at once."""
    collector_cpus: Annotated[MayChange[float | None], Needs("collectors")] = None
    """CPUs that Ray reserves for each worker; by default 1 if the cluster has enough, or else 0."""
    collector_gpus: Annotated[MayChange[float], Needs("collectors")] = 0.0
    """GPUs that Ray reserves for each worker, for an env that needs one."""
    collector_restarts: MayChange[int] = 3
    """How many times in a row to restart a worker that dies before it delivers anything."""
    collector_timeout: Annotated[MayChange[float | None], Needs("collectors")] = None
    """Restart a collector that takes more than this many seconds for a trajectory. The evaluator
    gets longer, in proportion to the steps that it may have to make."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "collectors", "max_staleness", "collector_restarts")
        self._at_least(0, "collector_cpus", "collector_gpus")
        self._at_least(1, "send_steps")
        self._above(0, "collector_timeout")
        self._require("ray_address", self.ray_address != "", "an address")

    def _check_fits(self, num_envs: int) -> None:
        self._require("collectors", self.collectors <= num_envs, f"at most num_envs ({num_envs})")

    def _check_staleness(self, algorithm: str, *, corrects: bool) -> None:
        rule = f"0 for {algorithm}, which learns only from its present policy's steps"
        self._require("max_staleness", corrects or not self.max_staleness, rule)


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(Settings):
    """Samples and scores a language model's completions in Ray's workers."""

    collectors: MayChange[int] = 0
    """Workers that share the prompts, each with a copy of the model; with 0 the trainer samples."""
    reward_workers: MayChange[int] = 0
    """Workers that share the groups, each with all the rewards; with 0 the trainer scores."""
    ray_address: MayChange[str | None] = None
    """A running cluster's HOST:PORT, or auto; by default, or with local, Ray is started here."""
    collector_cpus: MayChange[float] = 0.0
    """CPUs that Ray reserves for each worker of either kind; with 0 they share a machine's."""
    collector_gpus: MayChange[float] = 0.0
    """GPUs that Ray reserves for each collector; with 0 it samples on the CPU."""
    reward_gpus: MayChange[float] = 0.0
    """GPUs that Ray reserves for each reward worker, for reward models."""
    collector_restarts: MayChange[int] = 3
    """How many times in a row to restart a worker that dies before it delivers anything."""
    collector_timeout: MayChange[float | None] = None
    """Restart a worker that takes more than this many seconds to answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "collectors", "reward_workers", "collector_restarts")
        self._at_least(0, "collector_cpus", "collector_gpus", "reward_gpus")
        self._above(0, "collector_timeout")
        self._require("ray_address", self.ray_address != "", "an address")

    @property
    def _wanted(self) -> bool:
        return self.collectors + self.reward_workers > 0

    def _check_fits(self, rollout: str) -> None:
        rule = f"0 with rollout {rollout}; for more of vLLM, start more servers"
        self._require("collectors", rollout == "builtin" or not self.collectors, rule)
        alone = os.environ.get("WORLD_SIZE", "1") == "1"
        for name in ("collectors", "reward_workers"):
            rule = "0 under torchrun, whose ranks share that work already"
            self._require(name, alone or not getattr(self, name), rule)
