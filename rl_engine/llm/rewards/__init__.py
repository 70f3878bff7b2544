"""Built-in rewards, and the training progress that a reward function can ask for."""

from rl_engine.llm.rewards.builtin import ExactMatch, Length, MathAnswer, Regex
from rl_engine.llm.rewards.classifier import Classifier
from rl_engine.llm.rewards.functions import TrainerState

__all__ = ["Classifier", "ExactMatch", "Length", "MathAnswer", "Regex", "TrainerState"]
