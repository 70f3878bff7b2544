"""PPO: each token's advantage comes from a critic, and its KL is part of its reward."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.batching import MicroBatch
from rl_engine.llm.collection import Experience
from rl_engine.llm.custom import AdvantageFn, CustomLoss, custom_advantages
from rl_engine.llm.method_configs import PPOConfig
from rl_engine.llm.objectives import surrogate
from rl_engine.llm.objectives.critic import Critic
from rl_engine.llm.objectives.protocol import Metrics, Minibatch, Targets
from rl_engine.llm.objectives.reference import kl_estimates
from rl_engine.llm.policy import Policy
from rl_engine.llm.samples import Sample
from rl_engine.nn import Optimizer


class PPOObjective:
    """The critic's own weights have their own optimiser, so neither gradient clips the other."""

    def __init__(
        self,
        policy: Policy,
        config: PPOConfig,
        critic: Critic,
        make_optimizer: Callable[..., Optimizer],
        advantage_fn: AdvantageFn | None = None,
        custom_loss: CustomLoss | None = None,
    ) -> None:
        self._advantage_fn, self._custom_loss = advantage_fn, custom_loss
        self._policy, self._config, self._critic = policy, config, critic
        self._reference = surrogate.make_reference(policy, config)
        self._kl_coef = self._next_kl_coef = config.kl_coef
        lr = 10 * config.lr if config.critic_lr is None else config.critic_lr
        self._optimizer = make_optimizer(critic.named_parameters(), lr)

    def prepare(self, experience: Experience) -> tuple[Targets, Metrics]:
        config, samples, device = self._config, experience.samples, self._policy.device
        targets = surrogate.rollout_targets(self._policy, samples, config, self._reference)
        scored = surrogate.to_tokens(~experience.rewards.isnan(), samples)
        kept = targets["kept"] = targets["kept"] & scored.to(device)
        last = torch.zeros_like(scored).index_fill(
            0, surrogate.lengths(samples).cumsum(0) - 1, True
        )
        rewards = _token_rewards(experience, last).to(device)

        metrics = {}
        if self._reference:
            kl = kl_estimates(targets["sampler_logprobs"], targets["ref_logprobs"], config.kl)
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
            own = custom_advantages(self._advantage_fn, experience.rewards)
            advantages = surrogate.to_tokens(own, samples).to(device)
        elif config.normalize_advantages:
            advantages = surrogate.whiten(advantages, kept)
        if config.kl_target:
            error = metrics["kl"] * len(kept) / len(samples) / config.kl_target - 1
            change = max(-0.2, min(error, 0.2)) * min(len(samples) / config.kl_horizon, 1)
            # It takes effect with the step, since a rollout may still be dropped before that.
            self._next_kl_coef = self._kl_coef * (1 + change)
        return targets | {"advantages": advantages, "returns": returns, "values": values}, metrics

    def split(self, whole: Minibatch) -> list[Minibatch]:
        return surrogate.split(self._policy, whole, self._config.minibatches, surrogate.kept_places)

    def backward(self, samples: Sequence[Sample], targets: Targets) -> Metrics:
        self._optimizer._free_gradients()  # an update that was dropped leaves its own
        critic, places = self._critic, surrogate.kept_places(samples, targets)
        tokens = sum(map(len, places.values()))
        metrics = surrogate.accumulate(self._policy, places, targets, partial(self._loss, tokens))
        if places and not critic.shared:
            total: Any = 0.0
            for batch in critic.body.micro_batches(places):
                fixed = {name: targets[name][batch.index] for name in ("returns", "values")}
                loss = self._value_loss(critic.values(batch), fixed) * (len(batch.tokens) / tokens)
                (self._config.value_coef * loss).backward()
                total += loss.detach()
            metrics |= self._policy.world.totals({"value_loss": total})
            metrics["loss"] += self._config.value_coef * metrics["value_loss"]
        return metrics

    def after_step(self, step: int) -> Metrics:
        self._kl_coef = self._next_kl_coef
        if self._reference:
            self._reference.after_step(step)
        return {"critic_grad_norm": self._optimizer.step()["grad_norm"]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "reference": self._reference.weights if self._reference else {},
            "critic": self._critic.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "kl_coef": self._kl_coef,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._reference:
            self._reference.load(state["reference"])
        self._critic.load_state_dict(state["critic"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._kl_coef = self._next_kl_coef = state["kl_coef"]

    def _loss(
        self, tokens: int, batch: MicroBatch, fixed: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        policy, config = self._policy, self._config
        watch: Any = policy.watching_head(batch) if self._critic.shared else nullcontext([])
        with watch as hidden:
            if self._custom_loss is not None:
                loss, stats = self._custom_loss(
                    *policy.logprobs(batch), batch.offsets, fixed, tokens
                )
            else:
                options = surrogate.clip_options(config, fixed) | {"offsets": batch.offsets}
                old, advantages = fixed.get("old_logprobs"), fixed["advantages"]
                loss, stats = policy.loss(batch, old, advantages, normalizer=tokens, **options)
                del stats["kl"]
        if hidden:
            value_loss = self._value_loss(self._critic.read(torch.cat(hidden)), fixed)
            loss = loss + config.value_coef * value_loss * (len(batch.tokens) / tokens)
            stats["value_loss"] = value_loss.detach()
        return loss, stats

    def _value_loss(self, values: Tensor, fixed: Targets) -> Tensor:
        clip = self._config.value_clip
        return ops.value_loss(values, fixed["returns"], old_values=fixed["values"], clip=clip) / 2


def _token_rewards(experience: Experience, last: Tensor) -> Tensor:
    """`[N]`. Whatever of a sample's reward belongs to no one token goes to its last."""
    rest = experience.rewards.flatten()
    rewards = torch.zeros(len(last), dtype=torch.float64)
    if experience.token_rewards is not None:
        rewards += torch.tensor([*chain(*experience.token_rewards)], dtype=torch.float64)
        rest = rest - torch.tensor(list(map(sum, experience.token_rewards)), dtype=torch.float64)
    rewards[last] += rest
    return rewards.float()
