"""Collectors, evaluation and language-model rollouts in Ray's workers.

`RayCollector` and `RayWorkers` load on first use, so that starting Ray's head needs no torch and
transformers stays optional.
"""

from typing import TYPE_CHECKING

from rl_engine.distributed.ray.config import RayConfig, WorkerConfig
from rl_engine.distributed.ray.connection import cluster
from rl_engine.lazy import loader

if TYPE_CHECKING:
    from rl_engine.distributed.ray.collector import RayCollector
    from rl_engine.distributed.ray.llm import RayWorkers

__all__ = ["RayCollector", "RayConfig", "RayWorkers", "WorkerConfig", "cluster"]

__getattr__ = loader(__name__, {"collector": ["RayCollector"], "llm": ["RayWorkers"]})
