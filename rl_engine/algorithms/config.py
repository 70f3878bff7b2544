"""Settings of the algorithms for envs. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal

from rl_engine.nn.config import NetworkConfig, ValueConfig
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(NetworkConfig):
    rollout_steps: int = 128
    """Steps of each env between updates."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 3e-4
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of it that is left at the end."""
    adam_eps: float = 1e-5
    """Adam's epsilon."""
    max_grad_norm: float | None = 0.5
    """The gradient is scaled down to this norm."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    normalize_advantages: bool = False
    """Standardise the advantages of each gradient step."""
    sequence_length: int = 16
    """With a memory, how many steps gradients flow back through."""
    compile: ChangeIsReported[bool] = False
    """Run the networks and the loss under torch.compile, on a GPU with CUDA graphs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "rollout_steps", "sequence_length")
        self._at_least(0, "lr", "value_coef", "entropy_coef")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("gamma", "final_lr_fraction")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ValueConfig, ActorCriticConfig):
    """PPO's settings."""

    minibatch_size: int = 128
    """Steps in each gradient step."""
    epochs: int = 10
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""
    clip: float | None = 0.2
    """The policy gains nothing by moving a probability ratio further than this from 1."""
    dual_clip: float | None = None
    """The largest ratio that a negative advantage is multiplied by (Ye et al., 2020)."""
    value_clip: float | None = None
    """The critic gains nothing by moving further than this from the rollout's values."""
    kl_coef: float = 0.0
    """The weight of a penalty on the KL divergence from the rollout's policy."""
    adaptive_kl: float | None = None
    """Double or halve that weight after each update, to keep the divergence near this."""
    target_kl: float | None = None
    """End an update when a minibatch's divergence exceeds 1.5 times this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "minibatch_size", "epochs")
        self._at_least(0, "kl_coef")
        self._above(0, "clip", "value_clip", "adaptive_kl", "target_kl")
        self._above(1, "dual_clip")
        self._fraction("gae_lambda")
        plain = self.value_head == "scalar" and self.discount_heads == 1
        self._require("value_clip", plain or self.value_clip is None, "unset with value heads")
        adapts = self.adaptive_kl is not None
        self._require("kl_coef", self.kl_coef > 0 or not adapts, "above 0 with adaptive_kl")


@dataclass(frozen=True, kw_only=True)
class A2CConfig(ActorCriticConfig):
    """A2C's settings."""

    rollout_steps: int = 8
    """Steps of each env between updates."""
    lr: ChangeIsReported[float] = 7e-4
    """Adam's learning rate."""
    gae_lambda: float = 1.0
    """GAE's lambda; 1 gives n-step returns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fraction("gae_lambda")


@dataclass(frozen=True, kw_only=True)
class REINFORCEConfig(ActorCriticConfig):
    """REINFORCE's settings."""

    rollout_steps: int = 32
    """Steps of each env between looks at whether they have all ended an episode."""
    lr: ChangeIsReported[float] = 3e-3
    """Adam's learning rate."""
    normalize_advantages: bool = True
    """Standardise the advantages of each gradient step."""
    baseline: bool = True
    """Learn a value for each state, and subtract it from the return."""
    max_wait_steps: int = 2000
    """After this many steps of each env, learn from unfinished episodes as if they were cut off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_wait_steps")
        self._require("privileged", self.baseline or not self.privileged, "unset with no baseline")


@dataclass(frozen=True, kw_only=True)
class IMPALAConfig(ActorCriticConfig):
    """IMPALA's settings."""

    rollout_steps: int = 20
    """Steps of each env between updates."""
    lr: ChangeIsReported[float] = 7e-4
    """Adam's learning rate."""
    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    epochs: int = 2
    """Gradient steps on each rollout, with V-trace worked out anew for each."""
    vtrace_lambda: float = 1.0
    """V-trace's lambda."""
    rho_clip: float = 1.0
    """The largest importance weight of a step's own error."""
    c_clip: float = 1.0
    """The largest importance weight in the trace."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "epochs")
        self._above(0, "rho_clip", "c_clip")
        self._fraction("vtrace_lambda")
