"""Engines that turn prompts into samples."""

from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.protocol import Rollout, Sampling

__all__ = ["PaddedRollout", "Rollout", "Sampling"]
