"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

from torch import Tensor

from rl_engine import nn, ops
from rl_engine.algorithms.actor_critic import (
    STORED,
    ActorCriticConfig,
    check_finite,
    check_rollout,
    loss_options,
    make_network,
)
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.rollouts import (
    Rows,
    count_steps,
    estimate_values,
    explained_variance,
    gae,
    loss_rows,
    minibatches,
)
from rl_engine.loops import OnPolicy
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler


@dataclass(frozen=True, kw_only=True)
class PPOConfig(nn.ValueConfig, ActorCriticConfig):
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
    """Double or halve --kl-coef after each update, to keep the divergence near this."""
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


class PPO(Algorithm):
    """Proximal policy optimisation: several epochs of clipped minibatch steps on each rollout.

    `network` has the actor and the critic. `act` gives the actions, with their "logprobs" and
    whatever else `update` needs. The learning rate's schedule runs over `horizon` env steps.
    """

    Config = PPOConfig
    loop = OnPolicy
    config: PPOConfig
    _stored: ClassVar = STORED | {"kl_doublings": "_kl_doublings"}

    def build(self) -> None:
        c = self.config
        self.network = make_network(self)
        self.actor = self.network.actor
        self.behavior = ActionSampler(self.network, self.make_generator("actions"))
        self._optimizer = self._make_optimizer(self.network, self._make_schedule(c.lr))
        self._gradient_step = GradientStep(self.network, self._optimizer, compiled=c.compile)
        self._shuffling = self.make_generator("minibatches")
        self._env_steps = 0
        self._kl_doublings = 0

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a `Collector`'s batch. The metrics are means over the gradient steps."""
        c, value_head = self.config, self.network.value_head
        check_rollout(batch, c, "logprobs")
        batch = batch_on(self.device, batch)

        values, next_values = estimate_values(self.network, batch)
        advantages, returns = self._gae(batch, values, next_values)
        if value_head:
            advantages = value_head.combine(advantages)
        rows = loss_rows(
            self.actor.head,
            batch,
            advantages=advantages,
            returns=returns,
            old_logprobs=batch["logprobs"],
            old_values=values if c.value_clip else None,
        )

        kl_coef = c.kl_coef * 2.0**self._kl_doublings
        clips = {"clip": c.clip, "dual_clip": c.dual_clip, "value_clip": c.value_clip}
        lr = self._make_schedule(c.lr)(self._env_steps + 1)
        self._gradient_step.begin(lr, **loss_options(c), **clips, kl_coef=kl_coef)
        shape = batch["rewards"].shape
        shuffled = partial(
            minibatches, rows, shape, c.minibatch_size, c.sequence_length, self._shuffling
        )
        steps, last_stats = ppo_epochs(self._gradient_step, shuffled, c.epochs, c.target_kl)
        if c.adaptive_kl:
            self._adapt_kl_coef(float(last_stats["approx_kl"]) / c.adaptive_kl)
        self._env_steps += count_steps(batch)

        metrics = self._gradient_step.report()
        check_finite(metrics, batch, self.actor.head, self._env_steps)
        metrics["gradient_steps"] = steps
        if c.adaptive_kl:
            metrics["kl_coef"] = kl_coef
        if value_head:
            returns = value_head.combine(returns)
        return metrics | explained_variance(advantages, returns, batch.get("valid", None))

    def _gae(self, batch: Batch, values: Tensor, next_values: Tensor) -> ops.AdvantagesReturns:
        """Return advantages and returns shaped like `values`, at each discount head's discount."""
        gamma: float | Tensor = self.config.gamma
        if head := self.network.value_head:
            keys = [key for key in ("rewards", "terminated", "truncated", "valid") if key in batch]
            batch = {key: batch[key][..., None].expand_as(values) for key in keys}
            gamma = values.new_tensor(head.gammas).view(1, 1, -1)
        return gae(batch, values, next_values, gamma, self.config.gae_lambda)

    def _adapt_kl_coef(self, share_of_target: float) -> None:
        change = (share_of_target > 1.5) - (share_of_target < 1 / 1.5)
        # Bounded, so that recovering from a long spell of small divergences is quick.
        self._kl_doublings = max(-12, min(self._kl_doublings + change, 12))


class MinibatchStep(Protocol):
    """What `ppo_epochs` needs of a `GradientStep`."""

    def evaluate(self, rows: Rows) -> Mapping[str, Tensor | float]: ...
    def step(self) -> None: ...


def ppo_epochs(
    gradient_step: MinibatchStep,
    shuffled: Callable[[], Iterable[Rows]],
    epochs: int,
    target_kl: float | None = None,
) -> tuple[int, Mapping[str, Tensor | float]]:
    """Take a gradient step on each minibatch of `shuffled()`, `epochs` times over.

    It stops, without stepping, at a minibatch whose KL divergence exceeds 1.5 times `target_kl`.
    Returns the number of steps taken, and the statistics of the last minibatch.
    """
    steps = 0
    for _ in range(epochs):
        for minibatch in shuffled():
            stats = gradient_step.evaluate(minibatch)
            if target_kl and stats["approx_kl"] > 1.5 * target_kl:
                return steps, stats
            gradient_step.step()
            steps += 1
    return steps, stats
