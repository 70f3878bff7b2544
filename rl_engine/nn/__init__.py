"""Parts of training that every algorithm shares."""

from rl_engine.nn.optimizer import NonFiniteGradientError, Optimizer, Schedule

__all__ = ["NonFiniteGradientError", "Optimizer", "Schedule"]
