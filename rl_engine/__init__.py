"""Reinforcement learning on fast, checked kernels. torch loads on first use."""

from typing import TYPE_CHECKING

from rl_engine.lazy import loader
from rl_engine.version import __version__

if TYPE_CHECKING:
    from rl_engine.algorithms import Algorithm, AlgorithmConfig
    from rl_engine.llm.objectives.objective import Objective
    from rl_engine.loops import Policy
    from rl_engine.recipes.saved import load
    from rl_engine.recipes.training import train
    from rl_engine.settings import ChangeIsReported, MayChange

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "ChangeIsReported",
    "MayChange",
    "Objective",
    "Policy",
    "__version__",
    "load",
    "train",
]

__getattr__ = loader(
    __name__,
    {
        "algorithms": ["Algorithm", "AlgorithmConfig"],
        "llm.objectives.objective": ["Objective"],
        "loops": ["Policy"],
        "recipes.saved": ["load"],
        "recipes.training": ["train"],
        "settings": ["ChangeIsReported", "MayChange"],
    },
)
