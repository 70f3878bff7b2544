"""Settings of the algorithms that learn from recorded steps. Nothing here loads torch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from rl_engine.algorithms.off_policy_config import (
    ActorAndCriticsConfig,
    DeterministicConfig,
    SoftConfig,
)
from rl_engine.nn.config import NetworkConfig
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class BCConfig(NetworkConfig):
    """The settings of behaviour cloning and of distillation."""

    critic: ClassVar[str] = "auto"  # type: ignore[misc]  # There is none, so no flag.
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """The function between those layers."""
    squash: bool = True
    """Bring real actions within their bounds by tanh, as SAC does, if all of those are finite."""
    lr: ChangeIsReported[float] = 1e-3
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of it that is left at the end."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    weight_decay: float = 0.0
    """AdamW's decay of the matrices."""
    max_grad_norm: float | None = 10.0
    """The gradient is scaled down to this norm."""
    entropy_coef: float = 0.0
    """The weight of a bonus for entropy, in cloning."""
    sequence_length: int = 32
    """With a memory, how many steps gradients flow back through."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "sequence_length")
        self._at_least(0, "lr", "weight_decay", "entropy_coef")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("final_lr_fraction")


@dataclass(frozen=True, kw_only=True)
class IQLConfig(ActorAndCriticsConfig):
    """IQL's settings."""

    expectile: float = 0.7
    """Of the actions' values, which a state's value is fitted to: 0.5 is their mean, 1 the best."""
    beta: float = 3.0
    """The actor clones each action with a weight of exp(beta * advantage). With 0 this is BC."""
    max_weight: float = 100.0
    """The largest such weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("expectile", 0 < self.expectile < 1, "above 0 and below 1")
        self._at_least(0, "beta")
        self._above(0, "max_weight")


@dataclass(frozen=True, kw_only=True)
class CQLConfig(SoftConfig):
    """CQL's settings."""

    conservative_coef: float = 5.0
    """The weight of the penalty on the values of actions that are not in the data."""
    conservative_temperature: float = 1.0
    """The temperature of that penalty's soft maximum."""
    action_samples: int = 10
    """For real actions, it is taken over this many from each of three proposals."""
    backup_entropy: bool = False
    """Count the entropy in the critics' target, as SAC does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "conservative_coef")
        self._above(0, "conservative_temperature")
        self._at_least(1, "action_samples")


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(DeterministicConfig):
    """TD3+BC's settings."""

    lr: ChangeIsReported[float] = 3e-4
    """Adam's learning rate for the critics."""
    policy_delay: int = 2
    """Updates of the critics for each one of the actor."""
    target_noise: float = 0.2
    """The std of noise on the next action, on a scale of -1 to 1, which smooths the target."""
    q_coef: float = 2.5
    """The weight of the normalised value beside cloning; the paper's alpha. With 0 this is BC."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "q_coef")
