"""The settings of each method, and GRPO's published variants. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Any, Literal

from rl_engine.errors import UserError
from rl_engine.llm.config import LoopConfig, RolloutConfig
from rl_engine.settings import ChangeIsReported, MayMove

PRESETS: dict[str, dict[str, Any]] = {
    # Shao et al., 2024
    "grpo": {"reduction": "sequence_mean", "kl_coef": 0.04},
    # Liu et al., 2025
    "dr-grpo": {"advantage_scale": "none", "reduction": "constant"},
    # Yu et al., 2025. `from_preset` adds the overlong penalty, which depends on max_new_tokens.
    "dapo": {"clip_high": 0.28, "resample_rounds": 9},
    # Zheng et al., 2025. `from_preset` gives each update its own part of the rollout.
    "gspo": {
        **{"objective": "gspo", "reduction": "sequence_mean"},
        **{"clip_low": 3e-4, "clip_high": 4e-4, "updates_per_rollout": 4},
    },
    # MiniMax, 2025, which gives no upper bound; 5 is that of Khatri et al., 2025.
    "cispo": {"objective": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    # Ahmadian et al., 2024
    "rloo": {
        **{"baseline": "leave_one_out", "advantage_scale": "none", "reduction": "sequence_sum"},
        **{"kl_coef": 0.05, "kl": "k1", "kl_in_reward": True},
    },
    # Hu et al., 2025
    "reinforce++": {
        **{"baseline": "none", "advantage_scale": "tokens"},
        **{"kl_coef": 0.01, "kl": "k1", "kl_in_reward": True},
    },
}


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RolloutConfig):
    """Group relative policy optimisation (Shao et al., 2024), and its relatives."""

    baseline: Literal["mean", "leave_one_out", "none"] = "mean"
    """What is taken off each reward: its group's mean, or the mean of the others."""
    advantage_scale: Literal["group", "batch", "tokens", "none"] = "group"
    """Whose standard deviation divides the advantages; tokens standardises over all of those."""
    objective: Literal["clip", "gspo", "cispo"] = "clip"
    """The surrogate of the policy gradient."""
    reduction: Literal["token_mean", "sequence_mean", "sequence_sum", "constant"] = "token_mean"
    """Average over tokens, completions' means or their sums, or max_new_tokens for each."""
    kl: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of the KL."""
    kl_importance: bool = False
    """Multiply the KL by the ratio."""
    kl_in_reward: bool = False
    """Take the KL off the reward, where otherwise it is a term of the loss."""
    resample_rounds: int = 0
    """Replace groups whose rewards are all equal, in up to this many further rollouts."""

    @classmethod
    def from_preset(cls, name: str, /, **settings: Any) -> "GRPOConfig":
        """`settings` over those of a published variant, which is a key of `PRESETS`."""
        if name not in PRESETS:
            raise UserError(f"preset must be one of {', '.join(PRESETS)}, got {name!r}")
        preset = dict(PRESETS[name])
        if name == "dapo":  # The paper's last 4,096 tokens of 20,480.
            longest = cls(max_new_tokens=settings.get("max_new_tokens", cls.max_new_tokens))
            preset["overlong_tokens"] = longest.max_new_tokens // 5
        if name == "gspo":
            sizes = cls(**preset | settings)
            completions = sizes.prompts_per_step * sizes.group_size
            preset["minibatches"] = min(sizes.updates_per_rollout, completions)
        return cls(**preset | settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "resample_rounds")
        if self.baseline == "none":
            scaled = self.advantage_scale in ("tokens", "none")
            self._require("advantage_scale", scaled, "tokens or none with no baseline")
        if self.baseline != "none" or self.resample_rounds:
            self._require("group_size", self.group_size >= 2, "at least 2 to compare completions")
        if self.dual_clip is not None:
            self._require("dual_clip", self.objective != "cispo", "unset with objective cispo")
        both = self.kl_importance and self.kl_in_reward
        self._require("kl_importance", not both, "off with kl_in_reward")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RolloutConfig):
    """Proximal policy optimisation with a critic, as in Ziegler et al. (2019)."""

    prompts_per_step: int = 32
    """Prompts in each rollout."""
    group_size: int = 1
    """Completions sampled for each prompt."""
    updates_per_rollout: int = 2
    """Optimiser steps on each rollout."""
    kl_coef: float = 0.05
    """Weight of each token's KL to the reference, in its reward; with 0, no reference is kept."""
    kl: Literal["k1", "k2", "k3"] = "k1"
    """The estimator of that KL."""
    kl_target: float | None = None
    """Adapt kl_coef to keep the KL of a whole completion near this."""
    kl_horizon: int = 10_000
    """Over about this many completions, kl_coef changes by its relative error."""
    gamma: float = 1.0
    """The discount from one of the model's tokens to its next."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    normalize_advantages: bool = True
    """Standardise the advantages over the rollout's tokens."""

    critic: MayMove[str] = "shared"
    """Where the value head sits: shared (on the policy), copy (on a copy), or a model's name."""
    value_coef: float = 0.1
    """Weight of half the critic's squared error."""
    value_clip: float | None = 0.2
    """The critic gains nothing by moving further than this from the rollout's values."""
    critic_lr: ChangeIsReported[float | None] = None
    """Peak learning rate of the value head and the critic's own model; 10 times lr by default."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "kl_horizon")
        self._at_least(0, "value_coef", "critic_lr")
        self._above(0, "kl_target", "value_clip")
        self._fraction("gamma", "gae_lambda")
        self._require("critic", bool(self.critic), "shared, copy or a model")
        self._require("kl_coef", self.kl_coef > 0 or not self.kl_target, "above 0 with kl_target")


@dataclass(frozen=True, kw_only=True)
class SFTConfig(LoopConfig):
    """Supervised fine-tuning on completions, or on the assistant's turns of a chat."""

    lr: ChangeIsReported[float] = 2e-5
    """Peak learning rate of AdamW."""
    max_tokens: ChangeIsReported[int | None] = None
    """Longest row allowed; the model's context is always a limit. long_prompts applies to it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(2, "max_tokens")


@dataclass(frozen=True, kw_only=True)
class DPOConfig(LoopConfig):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    beta: float = 0.1
    """How strongly the policy is held to the reference, which is the starting model."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """DPO's own loss, SLiC's hinge, or IPO's square on the mean log-ratio of a token."""
    label_smoothing: float = 0.0
    """With the sigmoid loss, the chance that a pair is labelled the wrong way round."""
    sft_coef: float = 0.0
    """Weight of the supervised loss on the chosen completions."""
    ref_sync_every: int = 0
    """Steps between moves of the reference towards the policy; with 0 it never moves."""
    ref_sync_mix: float = 1.0
    """The policy's share in the reference after such a move."""
    max_tokens: ChangeIsReported[int | None] = None
    """Longest prompt and completion allowed; the model's context is always a limit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(2, "max_tokens")
        self._at_least(0, "sft_coef", "ref_sync_every")
        self._above(0, "beta")
        self._fraction("ref_sync_mix")
        self._require("label_smoothing", 0 <= self.label_smoothing < 0.5, "from 0 to below 0.5")
        smooths = self.loss == "sigmoid" or not self.label_smoothing
        self._require("label_smoothing", smooths, "0 unless the loss is sigmoid")
