"""GRPO and its relatives: a sample's advantage comes from the rewards of its group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.errors import UserError
from rl_engine.llm.model.batching import MicroBatch
from rl_engine.llm.objectives import custom, surrogate
from rl_engine.llm.objectives.objective import Metrics, Objective, Targets, widened
from rl_engine.llm.objectives.surrogate import SurrogateConfig
from rl_engine.llm.samples import Experience, Sample, by_prompt

if TYPE_CHECKING:
    from rl_engine.llm.model.policy import LanguagePolicy

PRESETS: dict[str, dict[str, Any]] = {
    # Shao et al., 2024
    "grpo": {"reduction": "sequence_mean", "kl_coef": 0.04},
    # Liu et al., 2025
    "dr-grpo": {"advantage_scale": "none", "reduction": "constant"},
    # Yu et al., 2025. `from_preset` adds the overlong penalty, which depends on max_new_tokens.
    "dapo": {"clip_high": 0.28, "resample_rounds": 9},
    # Zheng et al., 2025. `from_preset` gives each update its own part of the rollout.
    "gspo": {
        "objective": "gspo",
        "reduction": "sequence_mean",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "updates_per_rollout": 4,
    },
    # MiniMax, 2025, which gives no upper bound; 5 is that of Khatri et al., 2025.
    "cispo": {"objective": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    # Ahmadian et al., 2024
    "rloo": {
        "baseline": "leave_one_out",
        "advantage_scale": "none",
        "reduction": "sequence_sum",
        "kl_coef": 0.05,
        "kl": "k1",
        "kl_in_reward": True,
    },
    # Hu et al., 2025
    "reinforce++": {
        "baseline": "none",
        "advantage_scale": "tokens",
        "kl_coef": 0.01,
        "kl": "k1",
        "kl_in_reward": True,
    },
}


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(SurrogateConfig):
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
    def from_preset(cls, name: str, /, **settings: Any) -> GRPOConfig:
        """Make the config of a published variant, such as "dapo", with `settings` over its own."""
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


class GRPO(Objective):
    """Samples a group of completions for each prompt, and moves towards the better ones.

    `advantage_fn` and `loss_fn` are as for `GRPOTrainer`.
    """

    Config = GRPOConfig
    data = "prompts"
    not_saved = ("_advantage_fn", "_custom_loss")
    config: GRPOConfig
    _name = "grpo"
    _stat_names = surrogate.STAT_NAMES

    def __init__(
        self,
        config: GRPOConfig | None = None,
        *,
        advantage_fn: custom.AdvantageFn | None = None,
        loss_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(config)
        self._arguments = custom.checked(advantage_fn=advantage_fn, loss_fn=loss_fn)
        self._advantage_fn = advantage_fn
        by_sequence = self.config.reduction == "sequence_mean"
        self._custom_loss = None if loss_fn is None else custom.CustomLoss(loss_fn, by_sequence)

    @property
    def average_over(self) -> str:  # type: ignore[override]
        return "tokens" if self.config.reduction == "token_mean" else "samples"

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.config.kl_coef > 0

    def prepare(self, experience: Experience) -> tuple[Targets, Metrics]:
        """Return the `advantages` of each token, and the targets of `rollout_targets`."""
        config, rewards = self.config, experience.rewards
        targets = surrogate.rollout_targets(self, experience)
        scored = experience.repeat(~rewards.isnan())
        metrics, already_paid = {}, torch.zeros(())
        if config.kl_coef and config.kl_in_reward:
            kl = surrogate.kl_estimates(targets, config.kl).cpu()
            costs = (config.kl_coef * kl.double()).split(experience.lengths.tolist())
            rewards = rewards - torch.stack([cost.sum() for cost in costs]).view_as(rewards)
            metrics["kl"] = float(kl.mean())
            if config.baseline == "none":  # A token answers only for the KL from itself on.
                already_paid = torch.cat([cost.cumsum(0) - cost for cost in costs]) * scored

        advantages = experience.repeat(self._advantages(rewards)) + already_paid
        if config.advantage_scale == "tokens" and self._advantage_fn is None:
            advantages = surrogate.whiten(advantages, scored & targets["kept"].cpu())
        return targets | {"advantages": advantages.float()}, metrics

    def loss(
        self, policy: LanguagePolicy, batch: MicroBatch, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean of the clipped loss over the micro-batch, and its stats."""
        config, tokens = self.config, len(batch.tokens)
        count = tokens if config.reduction == "token_mean" else len(batch.samples)
        scale = config.max_new_tokens if config.reduction == "constant" else 1
        if self._custom_loss is not None:
            return self._custom_loss(policy, batch, targets, count, scale)
        kl_coef = self._kl_in_loss
        total, stats = policy.loss(
            batch,
            targets.get("old_logprobs"),
            targets["advantages"],
            offsets=batch.offsets,
            objective=config.objective,
            ref_logprobs=targets["ref_logprobs"] if kl_coef else None,
            kl_coef=kl_coef,
            kl=config.kl,
            kl_importance=config.kl_importance,
            reduction="sequence_mean" if config.reduction == "sequence_mean" else "token_mean",
            normalizer=1,
            **surrogate.clip_options(config, targets),
        )
        if not kl_coef:
            del stats["kl"]
        if config.reduction != "token_mean":  # The stats are still means over the tokens.
            stats = {name: value.expand(tokens) for name, value in stats.items()}
        return widened(total) / (count * scale), stats

    @property
    def _kl_in_loss(self) -> float:
        return 0.0 if self.config.kl_in_reward else self.config.kl_coef

    def _advantages(self, rewards: Tensor) -> Tensor:
        if self._advantage_fn is not None:
            return custom.advantages(self._advantage_fn, rewards)
        baseline, scale = self.config.baseline, self.config.advantage_scale
        if baseline == "none":
            return rewards.nan_to_num(0.0)
        by_tokens = scale == "tokens"
        return ops.group_advantages(
            rewards, baseline=baseline, scale="none" if by_tokens else scale
        )

    def _select(
        self, samples: Sequence[Sample], targets: Targets
    ) -> tuple[Sequence[Sample], int | None]:
        """Skip masked samples, and groups that add exactly 0. If all do, one runs for metrics."""
        places = surrogate.kept_places(samples, targets)
        count = sum(map(len, places.values())) if self.average_over == "tokens" else None
        replaced = self._custom_loss or getattr(self.loss, "__func__", None) is not GRPO.loss
        regularised = self.config.entropy_coef or self.config.router_aux_loss_coef
        if self._kl_in_loss or regularised or replaced:
            return list(places), count
        if len(targets["advantages"]) != len(targets["kept"]):  # A subclass gave one a sample.
            return list(places), count
        values, groups = targets["advantages"].tolist(), by_prompt(places)
        useful = [group for group in groups if any(values[i] for s in group for i in places[s])]
        return [sample for group in useful or groups[:1] for sample in group], count
