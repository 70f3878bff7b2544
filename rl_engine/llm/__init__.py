"""Post-training for language models. transformers loads only with a name that needs it."""

from typing import TYPE_CHECKING, Any

from rl_engine.lazy import loader

if TYPE_CHECKING:
    from rl_engine.llm.config import RolloutConfig, SupervisedConfig
    from rl_engine.llm.evaluation import Evaluation, evaluate
    from rl_engine.llm.model.head import ModelHead
    from rl_engine.llm.objectives.dpo import DPOConfig
    from rl_engine.llm.objectives.grpo import GRPOConfig
    from rl_engine.llm.objectives.objective import Objective
    from rl_engine.llm.objectives.ppo import PPOConfig
    from rl_engine.llm.objectives.sft import SFTConfig
    from rl_engine.llm.trainer import DPOTrainer, GRPOTrainer, PPOTrainer, SFTTrainer, Trainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "Evaluation",
    "GRPOConfig",
    "GRPOTrainer",
    "ModelHead",
    "Objective",
    "PPOConfig",
    "PPOTrainer",
    "RolloutConfig",
    "SFTConfig",
    "SFTTrainer",
    "SupervisedConfig",
    "Trainer",
    "evaluate",
]

_WITHOUT_TRANSFORMERS = {
    "config": ["RolloutConfig", "SupervisedConfig"],
    "objectives.dpo": ["DPOConfig"],
    "objectives.grpo": ["GRPOConfig"],
    "objectives.objective": ["Objective"],
    "objectives.ppo": ["PPOConfig"],
    "objectives.sft": ["SFTConfig"],
}
_WITH_TRANSFORMERS = {
    "evaluation": ["Evaluation", "evaluate"],
    "model.head": ["ModelHead"],
    "trainer": ["DPOTrainer", "GRPOTrainer", "PPOTrainer", "SFTTrainer", "Trainer"],
}


def __getattr__(name: str) -> Any:
    if any(name in names for names in _WITHOUT_TRANSFORMERS.values()):
        return loader(__name__, _WITHOUT_TRANSFORMERS)(name)
    return loader(__name__, _WITH_TRANSFORMERS, needs=("transformers", "llm"))(name)
