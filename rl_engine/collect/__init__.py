"""Collects a policy's experience in an env as `[T, B]` batches, with exploration and bonuses."""

from rl_engine.collect.bonuses import Bonus, BonusConfig
from rl_engine.collect.collector import Collector
from rl_engine.collect.exploration import ExplorationConfig, Explorer
from rl_engine.collect.tensordicts import from_tensordict, to_tensordict, to_torchrl

__all__ = [
    "Bonus",
    "BonusConfig",
    "Collector",
    "ExplorationConfig",
    "Explorer",
    "from_tensordict",
    "to_tensordict",
    "to_torchrl",
]
