"""Settings of the algorithms whose agents learn as one team. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal

from rl_engine.settings import ChangeIsReported, MayMove, Settings


@dataclass(frozen=True, kw_only=True)
class CooperativeConfig(Settings):
    team_reward: Literal["mean", "sum"] = "mean"
    """How the rewards of the agents in the game become the one that all of them learn from."""
    agent_ids: bool = True
    """Tell agents that share a network which of them each one is."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder of an agent's observations."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 5e-4
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of it that is left at the end."""
    adam_eps: float = 1e-5
    """Adam's epsilon."""
    max_grad_norm: float | None = 10.0
    """The gradient is scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "lr")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("gamma", "final_lr_fraction")


@dataclass(frozen=True, kw_only=True)
class MATConfig(CooperativeConfig):
    """MAT's settings."""

    embedding_size: int = 64
    """The width of the transformer."""
    attention_heads: int = 1
    """The heads of each attention."""
    blocks: int = 1
    """The blocks of the encoder, and those of the decoder."""
    log_std_init: float = 0.0
    """The log of each Gaussian's std at first. Bounded actions are drawn on a scale of -1 to 1."""
    squash: bool = False
    """Bring Gaussian actions within their bounds by tanh, where otherwise they are clipped."""
    rollout_steps: int = 128
    """Steps of each env between updates."""
    minibatch_size: int = 256
    """Env steps in each gradient step, each with all of its agents."""
    epochs: int = 5
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    clip: float | None = 0.2
    """An agent gains nothing by moving a probability ratio further than this from 1."""
    value_clip: float | None = None
    """The critic gains nothing by moving further than this from the rollout's values."""
    target_kl: float | None = None
    """End an update when a minibatch's divergence exceeds 1.5 times this."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    normalize_advantages: bool = True
    """Standardise the advantages of each rollout."""
    normalize_values: bool = True
    """The critic learns returns that are standardised by their running mean and variance."""
    max_grad_norm: float | None = 0.5
    """The gradient is scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "attention_heads", "blocks", "rollout_steps", "minibatch_size", "epochs")
        self._at_least(2, "embedding_size")
        self._at_least(0, "value_coef", "entropy_coef")
        self._above(0, "clip", "value_clip", "target_kl")
        self._fraction("gae_lambda")
        self._require("log_std_init", -20 <= self.log_std_init <= 2, "between -20 and 2")
        heads, rule = self.attention_heads, "a multiple of attention_heads"
        self._require("embedding_size", self.embedding_size % heads == 0, f"{rule} ({heads})")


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
