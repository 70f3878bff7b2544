"""Reinforcement learning on fast, checked kernels. torch loads on first use."""

from typing import TYPE_CHECKING

from rl_engine.lazy import loader

if TYPE_CHECKING:
    from rl_engine.loops import Policy
    from rl_engine.recipes._saved import load
    from rl_engine.recipes._training import train

__version__ = "0.1.0"
__all__ = ["Policy", "__version__", "load", "train"]

__getattr__ = loader(
    __name__, {"loops": ["Policy"], "recipes._saved": ["load"], "recipes._training": ["train"]}
)
