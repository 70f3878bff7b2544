"""The objectives: each is one file with its config. Importing them does not load transformers."""

from rl_engine.llm.objectives.dpo import DPO
from rl_engine.llm.objectives.grpo import GRPO
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.objectives.ppo import PPO
from rl_engine.llm.objectives.sft import SFT

__all__ = ["DPO", "GRPO", "PPO", "SFT", "Objective"]
