"""GAIL's settings. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal

from rl_engine.algorithms.config import PPOConfig
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class GAILConfig(PPOConfig):
    """PPO's settings, and those of the discriminator that gives it its rewards."""

    reward_form: Literal["positive", "negative", "logit"] = "positive"
    """-log(1 - D), which favours long episodes; log D, which favours short ones; or their sum."""
    absorbing: bool = True
    """Reward the time after a termination too, by whether the expert's episodes end as often."""
    discriminator_sizes: tuple[int, ...] = (64, 64)
    """The widths of the discriminator's hidden layers."""
    discriminator_lr: ChangeIsReported[float] = 1e-3
    """Its learning rate, which follows no schedule."""
    discriminator_epochs: int = 1
    """Its passes over each rollout."""
    discriminator_batch_size: int = 256
    """The policy's steps in each of its gradient steps, beside as many of the expert's."""
    gradient_penalty: float = 0.1
    """The weight of a penalty on its slope, between the expert's steps and the policy's."""
    penalty_target: float = 0.0
    """The slope that costs nothing. 1 is that of WGAN-GP."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.discriminator_sizes
        self._require("discriminator_sizes", all(n >= 1 for n in sizes), "positive")
        self._at_least(1, "discriminator_epochs", "discriminator_batch_size")
        self._at_least(0, "discriminator_lr", "gradient_penalty", "penalty_target")
        self._require(
            "gamma", self.gamma < 1 or not self.absorbing, "below 1 unless absorbing is off"
        )
