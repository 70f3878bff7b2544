"""Reinforcement learning on fast, checked kernels."""

__version__ = "0.1.0"
