"""Collectors and evaluation in Ray's workers. Ray and torch load on first use."""

from typing import TYPE_CHECKING

from rl_engine.distributed.ray.config import RayConfig, WorkerConfig
from rl_engine.distributed.ray.connection import cluster
from rl_engine.lazy import loader

if TYPE_CHECKING:
    from rl_engine.distributed.ray.collector import RayCollector
    from rl_engine.distributed.ray.llm import RayWorkers

__all__ = ["RayCollector", "RayConfig", "RayWorkers", "WorkerConfig", "cluster"]

__getattr__ = loader(__name__, {"collector": ["RayCollector"], "llm": ["RayWorkers"]})
