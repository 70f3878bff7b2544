"""Reads and checks Minari datasets, loads them into replay, and writes them."""

from rl_engine.datasets.dataset import DataConfig, Dataset
from rl_engine.datasets.loading import load_replay

__all__ = ["DataConfig", "Dataset", "load_replay"]
