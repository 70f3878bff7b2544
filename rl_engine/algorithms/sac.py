"""Soft actor-critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.critics import ActorAndCriticsConfig, CriticEnsemble, bounded_head
from rl_engine.algorithms.fused_updates import FusedSACUpdate
from rl_engine.algorithms.td_learning import (
    STORED,
    Metrics,
    OnlineTDConfig,
    TDLearner,
    choice_count,
    value_head,
)
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicy
from rl_engine.nested import Nested
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.squashed import SquashedFlow, SquashedGaussian
from rl_engine.nn.values import ReturnDistribution
from rl_engine.settings import Needs


@dataclass(frozen=True, kw_only=True)
class SoftConfig(ActorAndCriticsConfig):
    """The settings of an actor that is rewarded for its entropy."""

    alpha: float = 1.0
    """The temperature, which weighs the entropy; with tuning, this is its first value."""
    tune_alpha: bool = True
    """Tune the temperature, at the actor's learning rate, to keep the entropy near its target."""
    target_entropy: Annotated[float | None, Needs("tune_alpha", True)] = None
    """That target: by default minus the number of real actions, or log(allowed choices) / 2."""
    flow_layers: int = 0
    """RealNVP couplings between the Gaussian and the tanh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._above(0, "alpha")
        self._at_least(0, "flow_layers")


@dataclass(frozen=True, kw_only=True)
class SACConfig(SoftConfig, OnlineTDConfig):
    """SAC's settings."""

    exploration: tuple[str, ...] = ("policy",)
    """How actions are chosen while training. The envs take several names in turn."""


@fast_paths_skip("targets", "_actor_loss")
class SAC(Algorithm):
    """Maximises the return plus `alpha` times the entropy. Over choices, expectations are exact."""

    Config = SACConfig
    loop = OffPolicy
    not_saved = ("errors", "_alpha_gradient")
    _stored = STORED
    _from_config = ("values", "gamma")

    config: SACConfig
    errors: Tensor
    """The size `[N]` of each row's TD error in the last update, for prioritised replay."""

    def build(self) -> None:
        self._learner = learner = TDLearner(self)
        self.values = value_head(self.config)
        self.networks, self.gamma = learner.networks, learner.gamma
        self.actor = learner.add(
            "actor", soft_actor("SAC", learner.factory, self.action_space, self.config)
        )
        self._ensemble = CriticEnsemble(learner)
        self.critics, self.target_critics = self._ensemble.online, self._ensemble.target
        self._soft = SoftObjective(learner, self._ensemble)
        self._fused = FusedSACUpdate(learner)
        self._alpha_gradient = torch.zeros((), dtype=torch.float32)
        self.behavior = learner.explorer(self.actor)

    def update(self, batch: Batch) -> Metrics:
        """Take one gradient step on a sample of `Replay`. On a GPU the metrics are tensors."""
        return self._learner.update(self._learn, batch)

    @torch.no_grad()
    def targets(self, sample: Batch) -> ReturnDistribution:
        """The returns that the critics are trained towards, for each row and discount head."""
        return self._soft.targets(sample, with_entropy=True)

    def _actor_loss(self, sample: Batch, features: Tensor) -> tuple[Tensor, Metrics]:
        return self._soft.actor_loss(sample, features)

    def _learn(self, sample: Batch) -> Metrics:
        fused, ensemble, step = self._fused, self._ensemble, self._learner.fused_step
        if not fused.applies_to(sample):
            return ensemble.learn(sample, self.targets(sample), self._actor_loss)
        alpha, subset = float(self._soft.log_alpha.exp()), ensemble.target_subset()
        gradients, self.errors, metrics = fused.critic_gradients(sample, alpha, subset)
        metrics["grad_norm"] = step("critic", gradients)
        if ensemble.actor_is_due():
            gradients, own = fused.actor_gradients(sample, alpha)
            if self.config.tune_alpha:
                excess = self._soft.excess_entropy(own["entropy"], -self.actor.head.layout.reals)
                step("alpha", [self._alpha_gradient.fill_(float(excess))])
            metrics |= own | {"actor_grad_norm": step("actor", gradients)}
        return metrics


def soft_actor(
    name: str, factory: NetworkFactory, action_space: Space[Any], config: SoftConfig
) -> nn.Actor:
    """A categorical actor for one choice, or a squashed Gaussian or flow for real actions."""
    head = nn.ActionHead(action_space)
    if choices := choice_count(head):
        if config.flow_layers:
            raise UserError(f"flow_layers needs real actions, but the space is {action_space}")
        return nn.Actor(factory.tower(choices), head)
    head = bounded_head(name, action_space, stochastic=True)
    if config.flow_layers:
        return SquashedFlow(factory, head, config.flow_layers)
    return SquashedGaussian(factory, head)


class SoftObjective:
    """The temperature, the critics' target and the actor's loss of SAC. CQL holds one too."""

    def __init__(self, learner: TDLearner, ensemble: CriticEnsemble) -> None:
        self._algorithm, self._learner, self._ensemble = learner.algorithm, learner, ensemble
        first = torch.tensor(math.log(self._algorithm.config.alpha), dtype=torch.float32)
        temperature = learner.add("log_alpha", torch.nn.ParameterList([first]))
        self.log_alpha: Tensor = next(temperature.parameters()).detach()
        learner.add_optimizer("alpha", temperature, *ensemble.actor_rate, None)

    def targets(self, sample: Batch, *, with_entropy: bool) -> ReturnDistribution:
        """The reward plus the discounted value of the policy's next action, and its entropy."""
        actor, values = self._algorithm.actor, self._algorithm.values
        following, generator = sample["next_observations"], self._learner.generator
        alpha = self.log_alpha.exp() if with_entropy else 0.0
        rewards, discounts = (sample[k].view(len(sample[k]), -1) for k in ("rewards", "discounts"))
        if isinstance(actor, SquashedGaussian):
            actions, logprobs = actor.rsample(following, generator)
            rewards = rewards - discounts * (alpha * logprobs)[:, None]
            lowest = self._ensemble.lowest_target(following, actions)
            return values.backup(lowest, rewards, discounts)

        probs, logprobs, _ = _choices(actor, following, sample.get("next_action_masks"))
        rewards = rewards - discounts * alpha * (probs * logprobs).sum(1, keepdim=True)
        lowest, weights = self._ensemble.lowest_target(following, None), probs[..., None, None]
        if values.kind == "categorical":  # These are the logits of the mixture over the actions.
            mixed = (weights * lowest.softmax(-1)).sum(1).log()
        elif values.kind == "quantile":  # Quantiles of a mixture are not a mean of quantiles.
            picks = torch.multinomial(probs, 1, generator=generator)
            mixed = lowest.take_along_dim(picks[..., None, None], 1)[:, 0]
        else:
            mixed = (weights * lowest).sum(1)
        return values.backup(mixed, rewards, discounts)

    def actor_loss(self, sample: Batch, features: Tensor) -> tuple[Tensor, Metrics]:
        """Return the actor's loss and metrics, and take a step of the temperature."""
        actor, ensemble, alpha = self._algorithm.actor, self._ensemble, self.log_alpha.exp()
        wanted: Any
        if isinstance(actor, SquashedGaussian):
            actions, logprobs = actor.rsample(sample["observations"], self._learner.generator)
            value = ensemble.value(ensemble.online(features, actions)).amin(0)
            wanted = -actor.head.layout.reals
        else:
            masks = sample.get("action_masks")
            probs, logs, allowed = _choices(actor, sample["observations"], masks)
            value = (probs * ensemble.value(ensemble.online(features)).amin(0)).sum(1)
            logprobs = (probs * logs).sum(1)
            wanted = allowed.sum(1).log().mean() / 2
        entropy = -logprobs.mean()
        if self._algorithm.config.tune_alpha:
            self._learner.step("alpha", [self.excess_entropy(entropy.detach(), wanted)])
        return -(value.mean() + alpha * entropy), {"entropy": entropy.detach(), "alpha": alpha}

    def excess_entropy(self, entropy: Any, default_target: Any) -> Any:
        """The entropy above its target, which is the gradient of `log_alpha`."""
        wanted = self._algorithm.config.target_entropy
        return entropy - (default_target if wanted is None else wanted)


def _choices(
    actor: nn.Actor, observations: Nested, masks: Nested | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, their logs (0 where forbidden) and what is allowed, each `[N, A]`."""
    logits, _ = actor.tower(observations)
    allowed = actor.head.allowed(masks)
    if allowed is None:
        logs = logits.log_softmax(1)
        return logs.exp(), logs, torch.ones_like(logits, dtype=torch.bool)
    allowed = allowed | ~allowed.any(1, keepdim=True)  # A final state may allow nothing.
    logs = logits.masked_fill(~allowed, -math.inf).log_softmax(1)
    return logs.exp(), logs.masked_fill(~allowed, 0.0), allowed
