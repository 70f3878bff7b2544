"""Post-training for language models. torch and transformers load on first use."""

from typing import TYPE_CHECKING

from rl_engine.lazy import loader
from rl_engine.llm.method_configs import DPOConfig, GRPOConfig, PPOConfig, SFTConfig

if TYPE_CHECKING:
    from rl_engine.llm.evaluation import Evaluation, evaluate
    from rl_engine.llm.grpo import GRPOTrainer
    from rl_engine.llm.model.head import ModelHead
    from rl_engine.llm.ppo import PPOTrainer
    from rl_engine.llm.supervised import DPOTrainer, SFTTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "Evaluation",
    "GRPOConfig",
    "GRPOTrainer",
    "ModelHead",
    "PPOConfig",
    "PPOTrainer",
    "SFTConfig",
    "SFTTrainer",
    "evaluate",
]

__getattr__ = loader(
    __name__,
    {
        "evaluation": ["Evaluation", "evaluate"],
        "grpo": ["GRPOTrainer"],
        "head": ["ModelHead"],
        "ppo": ["PPOTrainer"],
        "supervised": ["DPOTrainer", "SFTTrainer"],
    },
    needs=("transformers", "llm"),
)
