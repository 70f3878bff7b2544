"""Minari datasets: checked, loaded into replay, and written. torch loads on first use."""

from rl_engine.datasets.dataset import DataConfig, Dataset
from rl_engine.datasets.loading import load_replay

__all__ = ["DataConfig", "Dataset", "load_replay"]
