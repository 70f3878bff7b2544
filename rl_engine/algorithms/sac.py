"""Soft actor-critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import math
from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import Sample, one_choice
from rl_engine.algorithms._soft_chain import SoftChain
from rl_engine.algorithms._with_critics import WithCritics, real_head
from rl_engine.algorithms.off_policy_config import SACConfig, SoftConfig
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.squashed import SquashedFlow, SquashedGaussian
from rl_engine.nn.values import ReturnDistribution

Config = TypeVar("Config", bound=SoftConfig)


class _Soft(WithCritics[Config]):
    _backs_up_entropy = True

    @staticmethod
    def _make_actor(parts: NetworkFactory, action_space: Space[Any], config: Config) -> nn.Actor:
        head = nn.ActionHead(action_space)
        if choices := one_choice(head):
            if config.flow_layers:
                raise UserError(f"flow_layers needs real actions, but the space is {action_space}")
            return nn.Actor(parts.tower(choices), head)
        head = real_head(
            type(config).__name__.removesuffix("Config"), action_space, stochastic=True
        )
        if config.flow_layers:
            return SquashedFlow(parts, head, config.flow_layers)
        return SquashedGaussian(parts, head)

    def _build(self, parts: NetworkFactory) -> None:
        super()._build(parts)
        first = torch.tensor(math.log(self.config.alpha), dtype=torch.float32)
        temperature = self._add("log_alpha", torch.nn.ParameterList([first]))
        self._log_alpha: Tensor = next(temperature.parameters()).detach()
        self._add_optimizer("alpha", temperature, *self._actor_rate, None)

    @torch.no_grad()
    def targets(self, sample: Sample) -> ReturnDistribution:
        following = sample["next_observations"]
        alpha = self._log_alpha.exp() if self._backs_up_entropy else 0.0
        rewards, discounts = (sample[k].view(len(sample[k]), -1) for k in ("rewards", "discounts"))
        if isinstance(self.actor, SquashedGaussian):
            actions, logprobs = self.actor.rsample(following, self._generator)
            rewards = rewards - discounts * (alpha * logprobs)[:, None]
            return self.values.backup(self._lowest_target(following, actions), rewards, discounts)

        probs, logprobs, _ = self._choices(following, sample.get("next_action_masks"))
        rewards = rewards - discounts * alpha * (probs * logprobs).sum(1, keepdim=True)
        lowest, weights = self._lowest_target(following, None), probs[..., None, None]
        if self.values.kind == "categorical":  # The logits of the mixture over the actions.
            mixed = (weights * lowest.softmax(-1)).sum(1).log()
        elif self.values.kind == "quantile":  # Quantiles of a mixture are not a mean of quantiles.
            picks = torch.multinomial(probs, 1, generator=self._generator)
            mixed = lowest.take_along_dim(picks[..., None, None], 1)[:, 0]
        else:
            mixed = (weights * lowest).sum(1)
        return self.values.backup(mixed, rewards, discounts)

    def _actor_loss(self, sample: Sample, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        alpha = self._log_alpha.exp()
        wanted: Any
        if isinstance(self.actor, SquashedGaussian):
            actions, logprobs = self.actor.rsample(sample["observations"], self._generator)
            value = self._value(self.critics(features, actions)).amin(0)
            wanted = -self.actor.head.layout.reals
        else:
            probs, logs, allowed = self._choices(sample["observations"], sample.get("action_masks"))
            value = (probs * self._value(self.critics(features)).amin(0)).sum(1)
            logprobs = (probs * logs).sum(1)
            wanted = allowed.sum(1).log().mean() / 2
        entropy = -logprobs.mean()
        if self.config.tune_alpha:
            self._descend("alpha", [self._excess(entropy.detach(), wanted)])
        return -(value.mean() + alpha * entropy), {"entropy": entropy.detach(), "alpha": alpha}

    def _excess(self, entropy: Any, default: Any) -> Any:
        """The entropy above its target, which is the gradient of `log_alpha`."""
        wanted = self.config.target_entropy
        return entropy - (default if wanted is None else wanted)

    def _choices(self, observations: Nested, masks: Nested | None) -> tuple[Tensor, Tensor, Tensor]:
        """`[N, A]`: the probabilities, their logs (0 where forbidden), and what is allowed."""
        logits, _ = self.actor.tower(observations)
        allowed = self.actor.head.allowed(masks)
        if allowed is None:
            logs = logits.log_softmax(1)
            return logs.exp(), logs, torch.ones_like(logits, dtype=torch.bool)
        allowed = allowed | ~allowed.any(1, keepdim=True)  # A final state may allow nothing.
        logs = logits.masked_fill(~allowed, -math.inf).log_softmax(1)
        return logs.exp(), logs.masked_fill(~allowed, 0.0), allowed


@fast_paths_skip(
    "targets",
    "_lowest_target",
    "_backs_up_entropy",
    "_penalty",
    "_fit",
    "_actor_loss",
    "_value",
    "_critics_frozen",
    "_descend",
)
class SAC(_Soft[SACConfig]):
    """Maximises the return plus `alpha` times the entropy. Over choices, expectations are exact."""

    _config_type = SACConfig

    def _build(self, parts: NetworkFactory) -> None:
        super()._build(parts)
        self._chain = SoftChain(self)
        self._alpha_gradient = torch.zeros((), dtype=torch.float32)

    def _learn_fused(self, sample: Sample) -> dict[str, Any] | None:
        if not self._chain.fits(sample):
            return None
        chain, alpha = self._chain, float(self._log_alpha.exp())
        gradients, self.errors, metrics = chain.critic_gradients(sample, alpha, self._judges())
        metrics["grad_norm"] = self._follow("critic", gradients)
        if self._actor_is_due():
            gradients, own = chain.actor_gradients(sample, alpha)
            if self.config.tune_alpha:
                excess = self._excess(own["entropy"], -self.actor.head.layout.reals)
                self._follow("alpha", [self._alpha_gradient.fill_(float(excess))])
            metrics |= own | {"actor_grad_norm": self._follow("actor", gradients)}
        return metrics
