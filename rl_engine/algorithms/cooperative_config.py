"""Settings of the algorithms whose agents learn as one team. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal

from rl_engine.algorithms.cooperative import CooperativeConfig


@dataclass(frozen=True, kw_only=True)
class MixingConfig(CooperativeConfig):
    hidden_sizes: tuple[int, ...] = (64,)
    """The widths of each agent's layers before its memory."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """The function after each of those layers."""
    recurrent: Literal["none", "gru"] = "gru"
    """A memory that is carried from step to step, and cleared when an agent's episode begins."""
    memory_size: int = 64
    """The width of that memory."""
    last_action: bool = True
    """Show each agent its own last action."""
    sequence_length: int = 16
    """The steps of each sampled sequence that are learned from."""
    burn_in: int = 0
    """Earlier steps that only bring the memory that was stored with them up to date."""
    td_lambda: float = 0.0
    """Above 0 the target is the lambda-return within the sequence, which carries a reward back
    sooner, but values the exploring policy in part. 0 gives one-step Q-learning."""
    double: bool = True
    """The trained network picks the next actions, and the target values them."""
    huber: bool = False
    """Huber's loss, where otherwise it is the squared error."""
    tau: float = 1.0
    """How far the target networks move towards the trained ones; 1 copies them."""
    target_update_every: int | None = None
    """Updates between those moves: by default 100 if tau is 1, and else 1."""
    rollout_steps: int = 8
    """Steps of each env between rounds of updates."""
    learning_starts: int = 1000
    """Env steps of uniformly random actions before the first update."""
    epsilon: float = 1.0
    """Each agent's chance of a random action at first."""
    final_epsilon: float | None = 0.05
    """That chance in the end; with None it stays."""
    exploration_fraction: float = 0.2
    """The share of the run over which it gets there, in a straight line."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("hidden_sizes", all(n >= 1 for n in self.hidden_sizes), "positive")
        self._at_least(1, "memory_size", "sequence_length", "target_update_every", "rollout_steps")
        self._at_least(0, "burn_in", "learning_starts")
        self._above(0, "tau")
        self._fraction("td_lambda", "tau", "epsilon", "final_epsilon", "exploration_fraction")
        self._require("burn_in", self.recurrent != "none" or not self.burn_in, "0 with no memory")

    @property
    def _target_period(self) -> int:
        """`target_update_every`, or its default."""
        return self.target_update_every or (100 if self.tau == 1 else 1)


@dataclass(frozen=True, kw_only=True)
class VDNConfig(MixingConfig):
    """VDN's settings."""


@dataclass(frozen=True, kw_only=True)
class QMIXConfig(MixingConfig):
    """QMIX's settings."""

    mixer_size: int = 32
    """The width of the mixer's hidden layer."""
    hypernet_size: int = 64
    """The width of the networks that make the mixer's weights from the global state."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "mixer_size", "hypernet_size")
