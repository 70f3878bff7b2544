"""Proximal policy optimisation (Schulman et al., 2017)."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.algorithms.actor_critic import ActorCriticConfig, PolicyGradient
from rl_engine.algorithms.rollouts import Batch, estimate_values
from rl_engine.nn.values import ValueConfig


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


class PPO(PolicyGradient[PPOConfig]):
    """Several epochs of minibatch steps on each rollout, held near the policy that made it."""

    _config_type = PPOConfig
    _also_needs = ("logprobs",)
    _kl_doublings = 0

    def _learn(self, batch: Batch) -> dict[str, float]:
        c = self.config
        values, next_values = estimate_values(self.network, batch)
        advantages, returns = self._gae(batch, values, next_values)
        head = self.network.value_head
        advantages = head.combine(advantages) if head else advantages
        rows = self._rows(
            batch,
            advantages=advantages,
            returns=returns,
            old_logprobs=batch["logprobs"],
            old_values=values if c.value_clip else None,
        )
        kl_coef = c.kl_coef * 2.0**self._kl_doublings
        clips = {"clip": c.clip, "dual_clip": c.dual_clip, "value_clip": c.value_clip}
        epochs = (self._minibatches(rows, batch, c.minibatch_size) for _ in range(c.epochs))
        steps = 0
        for minibatch in itertools.chain.from_iterable(epochs):
            stats = self._descent.evaluate(minibatch, kl_coef=kl_coef, **clips)
            if c.target_kl and stats["approx_kl"] > 1.5 * c.target_kl:
                break
            self._descent.step()
            steps += 1

        metrics: dict[str, float] = {"gradient_steps": steps}
        if c.adaptive_kl:
            self._adapt(float(stats["approx_kl"]) / c.adaptive_kl)
            metrics["kl_coef"] = kl_coef
        returns = head.combine(returns) if head else returns
        if "valid" in batch:
            advantages, returns = advantages[batch["valid"]], returns[batch["valid"]]
        if returns.numel() > 1 and (spread := float(torch.var(returns))) > 0:
            metrics["explained_variance"] = 1 - float(torch.var(advantages)) / spread
        return metrics

    def _gae(self, batch: Batch, values: Tensor, next_values: Tensor) -> ops.AdvantagesReturns:
        """Shaped like the values: with discount heads, each has a scan at its own discount."""
        steps = [batch.get(key, None) for key in ("rewards", "terminated", "truncated", "valid")]
        gamma: float | Tensor = self.config.gamma
        if head := self.network.value_head:
            steps = [x if x is None else x[..., None].expand_as(values) for x in steps]
            gamma = values.new_tensor(head.gammas).view(1, 1, -1)
        rewards, terminated, truncated, mask = steps
        ends = {"terminated": terminated, "truncated": truncated, "mask": mask}
        lam = self.config.gae_lambda
        return ops.gae(
            rewards, values, dim=0, gamma=gamma, lam=lam, next_values=next_values, **ends
        )

    def _adapt(self, share_of_target: float) -> None:
        change = (share_of_target > 1.5) - (share_of_target < 1 / 1.5)
        # Bounded, so that a long quiet spell does not take as long to recover from.
        self._kl_doublings = max(-12, min(self._kl_doublings + change, 12))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "kl_doublings": self._kl_doublings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._kl_doublings = state["kl_doublings"]
