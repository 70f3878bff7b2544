"""PPO: each token's advantage comes from a critic, and its KL is part of its reward."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model.batching import MicroBatch
from rl_engine.llm.objectives import custom, surrogate
from rl_engine.llm.objectives.objective import (
    Loss,
    MakeOptimizer,
    Metrics,
    Objective,
    Targets,
    widened,
)
from rl_engine.llm.objectives.surrogate import SurrogateConfig
from rl_engine.llm.samples import Experience, Sample
from rl_engine.settings import ChangeIsReported, MayMove

if TYPE_CHECKING:
    from rl_engine.llm.model.critic import Critic
    from rl_engine.llm.model.policy import LanguagePolicy
    from rl_engine.llm.model.reference import Reference
    from rl_engine.nn import Optimizer


@dataclass(frozen=True, kw_only=True)
class PPOConfig(SurrogateConfig):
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


class PPO(Objective):
    """Learns a value for each token's place, so that rewards may be per token or per turn.

    The critic's own weights have their own optimiser, so neither gradient clips the other. The
    keywords are as for `PPOTrainer`.
    """

    Config = PPOConfig
    data = "prompts"
    average_over = "tokens"
    not_saved = (  # `state_dict` saves the last four under keys of their own.
        "_advantage_fn",
        "_custom_loss",
        "_given_critic",
        "_resumed",
        "_critic",
        "_optimizer",
        "_kl_coef",
        "_next_kl_coef",
    )
    config: PPOConfig
    _name = "llm-ppo"
    _stat_names = surrogate.STAT_NAMES

    def __init__(
        self,
        config: PPOConfig | None = None,
        *,
        critic: Any = None,
        advantage_fn: custom.AdvantageFn | None = None,
        loss_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(config)
        self._arguments = custom.checked(advantage_fn=advantage_fn, loss_fn=loss_fn)
        self._arguments["critic"] = None if isinstance(critic, str | os.PathLike) else critic
        self._advantage_fn, self._given_critic = advantage_fn, critic
        self._custom_loss = None if loss_fn is None else custom.CustomLoss(loss_fn, False)
        self._kl_coef = self._next_kl_coef = self.config.kl_coef
        self._resumed: Path | None = None
        self._critic: Critic

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.config.kl_coef > 0

    def prepare(self, experience: Experience) -> tuple[Targets, Metrics]:
        """Return each token's `advantages`, `returns` and `values`, with `rollout_targets`."""
        config, samples, device = self.config, experience.samples, self.policy.device
        targets = surrogate.rollout_targets(self, experience)
        scored = experience.repeat(~experience.rewards.isnan())
        kept = targets["kept"] = targets["kept"] & scored.to(device)
        last = torch.zeros_like(scored).index_fill(0, experience.lengths.cumsum(0) - 1, True)
        rewards = _token_rewards(experience, last).to(device)

        metrics = {}
        if config.kl_coef:
            kl = surrogate.kl_estimates(targets, config.kl)
            rewards = rewards - self._kl_coef * kl
            metrics = {"kl": float(kl.mean()), "kl_coef": self._kl_coef}

        critic, places = self._critic, surrogate.kept_places(samples, targets)
        critic.check_fits(places)
        with torch.no_grad():
            values = critic.body.for_each_token(places, critic.values, len(kept))
        # Only the model's own tokens are steps, so the trace runs straight across a tool's output.
        advantages, returns = ops.gae(
            rewards,
            values,
            dim=0,
            gamma=config.gamma,
            lam=config.gae_lambda,
            terminated=last.to(device),
            mask=kept,
        )
        if int(kept.sum()) > 1 and (spread := float(returns[kept].var())) > 0:
            metrics["explained_variance"] = 1 - float(advantages[kept].var()) / spread
        if self._advantage_fn is not None:
            advantages = experience.repeat(
                custom.advantages(self._advantage_fn, experience.rewards)
            )
        elif config.normalize_advantages:
            advantages = surrogate.whiten(advantages, kept)
        if config.kl_target:
            error = metrics["kl"] * len(kept) / len(samples) / config.kl_target - 1
            change = max(-0.2, min(error, 0.2)) * min(len(samples) / config.kl_horizon, 1)
            # It takes effect with the step, since a rollout may still be dropped before that.
            self._next_kl_coef = self._kl_coef * (1 + change)
        return targets | {"advantages": advantages, "returns": returns, "values": values}, metrics

    def loss(
        self, policy: LanguagePolicy, batch: MicroBatch, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean of the clipped loss, with the value loss if the critic is shared."""
        tokens = len(batch.tokens)
        watch: Any = policy.watching_head(batch) if self._critic.shared else nullcontext([])
        with watch as hidden:
            if self._custom_loss is not None:
                loss, stats = self._custom_loss(policy, batch, targets, tokens)
            else:
                total, stats = policy.loss(
                    batch,
                    targets.get("old_logprobs"),
                    targets["advantages"],
                    offsets=batch.offsets,
                    normalizer=1,
                    **surrogate.clip_options(self.config, targets),
                )
                loss = widened(total) / tokens
                del stats["kl"]
        if hidden:
            value_loss, own = self._value_loss(self._critic.read(torch.cat(hidden)), targets)
            loss, stats = loss + value_loss, stats | own
        return loss, stats

    def after_step(self, step: int) -> Metrics:
        """Update the critic and the KL's coefficient."""
        self._kl_coef = self._next_kl_coef
        return {"critic_grad_norm": self._optimizer.step()["grad_norm"]}

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "critic": self._critic.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "kl_coef": self._kl_coef,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._critic.load_state_dict(state["critic"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._kl_coef = self._next_kl_coef = state["kl_coef"]

    def _value_loss(self, values: Tensor, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        old, clip = targets["values"], self.config.value_clip
        loss = ops.value_loss(values, targets["returns"], old_values=old, clip=clip) / 2
        return self.config.value_coef * loss, {"value_loss": loss.detach()}

    def _own_optimizers(self) -> list[Optimizer]:
        return [*self._optimizers, self._optimizer]

    def _losses(self) -> list[tuple[LanguagePolicy, Loss]]:
        def of_critic(_: LanguagePolicy, batch: MicroBatch, targets: Targets) -> Any:
            return self._value_loss(self._critic.values(batch), targets)

        own = super()._losses()
        return own if self._critic.shared else [*own, (self._critic.body, of_critic)]

    def _select(
        self, samples: Sequence[Sample], targets: Targets
    ) -> tuple[Sequence[Sample], int | None]:
        places = surrogate.kept_places(samples, targets)
        return list(places), sum(map(len, places.values()))

    # Setting up the critic

    def _locate_files(self, resumed: Path | None) -> None:
        self._resumed = resumed
        if self._arguments["critic"] is None:
            is_kept = bool(_critics().kept_source(resumed))
            name = _critics().located(self._given_critic or self.config.critic, may_be_gone=is_kept)
            self.config = dataclasses.replace(self.config, critic=name)

    def _check_tokenizer(self, tokenizer: Any) -> None:
        kept = _critics().kept_source(self._resumed)
        _critics().check_source(self._arguments["critic"] or kept or self.config.critic, tokenizer)

    def _before_sharding(self, policy: LanguagePolicy) -> None:
        config, loaded = self.config, self._arguments["critic"]
        self._critic = _critics().Critic(policy, config, config.critic, loaded, self._resumed)

    def _attach(
        self, policy: LanguagePolicy, reference: Reference | None, make_optimizer: MakeOptimizer
    ) -> None:
        super()._attach(policy, reference, make_optimizer)
        lr = 10 * self.config.lr if self.config.critic_lr is None else self.config.critic_lr
        self._optimizer = make_optimizer(self._critic.named_parameters(), lr)

    def _keep_files(self, tokenizer: Any, run: Path) -> None:
        self._critic.keep_base(tokenizer, run)


def _critics() -> ModuleType:
    """Import the critic's module only for a run, since it loads transformers."""
    from rl_engine.llm.model import critic

    return critic


def _token_rewards(experience: Experience, last: Tensor) -> Tensor:
    """Return each token's reward `[N]`. What belongs to no one token goes to its sample's last."""
    rest = experience.rewards.flatten()
    rewards = torch.zeros(len(last), dtype=torch.float64)
    if experience.token_rewards is not None:
        rewards += torch.tensor([*chain(*experience.token_rewards)], dtype=torch.float64)
        rest = rest - torch.tensor(list(map(sum, experience.token_rewards)), dtype=torch.float64)
    rewards[last] += rest
    return rewards.float()
