"""Generative adversarial imitation learning (Ho and Ermon, 2016)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Algorithm, Batch, require_keys
from rl_engine.algorithms.ppo import PPO, PPOConfig
from rl_engine.algorithms.rollouts import Rows, chunks, flat, take
from rl_engine.envs import space_layout
from rl_engine.envs.transforms.moments import Moments
from rl_engine.envs.transforms.normalization import can_normalize, standardized
from rl_engine.errors import UserError
from rl_engine.loops.imitation import Adversarial
from rl_engine.nested import Nested
from rl_engine.nn.devices import batch_on, to_device
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import ChangeIsReported

_STEP = ("observations", "actions")
_METRICS = ("discriminator_loss", "discriminator_accuracy", "gradient_penalty")
_CLIP = 10.0  # standard deviations of the discriminator's inputs


@dataclass(frozen=True, kw_only=True)
class GAILConfig(PPOConfig):
    """PPO's settings, and those of the discriminator that gives it its rewards."""

    reward_form: Literal["positive", "negative", "logit"] = "positive"
    """The reward: -log(1 - D) favours long episodes, log D short ones, and logit is their sum."""
    absorbing: bool = True
    """Reward the time after a termination too, by whether the expert's episodes end as often."""
    discriminator_sizes: tuple[int, ...] = (64, 64)
    """The widths of the discriminator's hidden layers."""
    discriminator_lr: ChangeIsReported[float] = 1e-3
    """The discriminator's learning rate, which follows no schedule."""
    discriminator_epochs: int = 1
    """The discriminator's passes over each rollout."""
    discriminator_batch_size: int = 256
    """The policy's steps in a minibatch of the discriminator. It has as many of the expert's."""
    gradient_penalty: float = 0.1
    """The weight of a penalty on the discriminator's slope between expert and policy steps."""
    penalty_target: float = 0.0
    """The slope that costs nothing. 1 is that of WGAN-GP."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.discriminator_sizes
        self._require("discriminator_sizes", all(n >= 1 for n in sizes), "positive")
        self._at_least(1, "discriminator_epochs", "discriminator_batch_size")
        self._at_least(0, "discriminator_lr", "gradient_penalty", "penalty_target")
        self._require(
            "gamma", self.gamma < 1 or not self.absorbing, "below 1 unless absorbing is off"
        )


class GAIL(Algorithm):
    """Imitates an expert: PPO learns from a discriminator's rewards, and never from the env's.

    `demonstrations(n)` draws `n` of the expert's steps, as `Replay.sample` does. They need
    "observations" as the policy would see them and "actions". With `absorbing` they also need
    "discounts", which are 0 at a termination. `transform` takes a batch that has the
    discriminator's rewards, and returns the rewards that PPO learns from.
    """

    Config = GAILConfig
    loop = Adversarial
    config: GAILConfig
    not_saved = ("_demonstrations", "_transform")
    _stored: ClassVar = {
        "ppo": "ppo",
        "discriminator": "discriminator",
        "moments": "_moments",
        "optimizer": "_optimizer",
        "generator": "_generator",
        "drawn": "_expert_counts",
    }

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: GAILConfig | None = None,
        *,
        demonstrations: Callable[[int], Batch],
        transform: Callable[[Batch], Tensor] | None = None,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        if not callable(demonstrations):
            kind = type(demonstrations).__name__
            raise UserError(
                f"demonstrations must be a function such as Replay.sample; got a {kind}"
            )
        self._demonstrations, self._transform = demonstrations, transform
        super().__init__(
            observation_space,
            action_space,
            config,
            horizon=horizon,
            seed=seed,
            device=device,
            module=module,
        )

    def build(self) -> None:
        c, spaces = self.config, (self.observation_space, self.action_space)
        self.ppo = PPO(
            *spaces, c, horizon=self.horizon, seed=self.seed, device=self.device, module=self.module
        )
        self.actor, self.behavior = self.ppo.actor, self.ppo.behavior
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, "discriminator"))
            self.discriminator = Discriminator(*spaces, c.discriminator_sizes).to(self.device)
        self._moments = Moments(self.discriminator.mlp.sizes[:1], self.device)
        rate = nn.Schedule(peak=c.discriminator_lr, horizon=1)
        self._optimizer = nn.Optimizer(self.discriminator.named_parameters(), rate)
        self._generator = self.make_generator("mixing")
        self._expert_counts = [0, 0]  # the expert's steps drawn so far, and their terminations

    @classmethod
    def blank_actor(cls, *arguments: Any, **options: Any) -> Any:
        """Return an untrained actor, which needs no demonstrations."""
        return super().blank_actor(*arguments, demonstrations=lambda count: {}, **options)

    def update(self, batch: Batch) -> dict[str, float]:
        """Fit the discriminator to a `Collector`'s batch, then update PPO on its rewards."""
        require_keys(batch, (*_STEP, "terminated"))
        batch = batch_on(self.device, batch)
        rows = {key: flat(batch[key]) for key in _STEP}
        rewards = torch.zeros_like(batch["terminated"], dtype=torch.float32).contiguous()
        counted: Any = slice(None)
        if "valid" in batch:
            counted = batch["valid"].flatten().nonzero()[:, 0]
            rows = take(rows, counted)
        metrics = {}
        if count := len(rewards.view(-1)[counted]):
            metrics = self._fit_discriminator(rows, count)
            rewards.view(-1)[counted] = given = self.rewards(**rows)
            metrics["imitation_reward"] = given.mean().item()
            if self.config.absorbing:
                ends = batch["terminated"].bool()
                rewards += ends * self._absorbing_value(int(ends.sum()), count)
        relabelled = {k: x for k, x in batch.items() if k != "raw_rewards"} | {"rewards": rewards}
        if self._transform is not None:
            relabelled["rewards"] = self._transform(relabelled)
        self.ppo.config = self.config  # A subclass may have replaced it.
        return self.ppo.update(relabelled) | metrics

    @torch.no_grad()
    def rewards(self, observations: Any, actions: Any) -> Tensor:
        """Return the current discriminator's rewards `[N]` for `[N, ...]` steps."""
        rows = {"observations": observations, "actions": actions}
        logits = [self.discriminator(self._features(part)) for part in self._chunks(rows)]
        return imitation_rewards(torch.cat(logits), self.config.reward_form)

    def _absorbing_value(self, ends: int, steps: int) -> float:
        """Return the value of the absorbing state after a termination (Kostrikov et al., 2019).

        The best logit for a single state needs no network. It is the log of the ratio of the
        discounted steps that the expert and the policy spend there, with 1 added to each.
        """
        if not ends:
            return 0.0
        expert_steps, expert_ends = self._expert_counts
        if not expert_steps:
            raise UserError(
                "the policy's episodes terminate, and the demonstrations do not say whether the "
                "expert's do. Add discounts that are 0 at a termination, or set absorbing=False"
            )
        stay = self.config.gamma / (1 - self.config.gamma)
        expected = steps * expert_ends / expert_steps
        logit = torch.tensor(math.log((1 + stay * expected) / (1 + stay * ends)))
        return stay * imitation_rewards(logit, self.config.reward_form).item()

    def _fit_discriminator(self, rows: Rows, count: int) -> dict[str, float]:
        taken = []
        for epoch in range(self.config.discriminator_epochs):
            drawn = self._demonstrations(count)
            expert = to_device({key: drawn[key] for key in _STEP}, self.device)
            if self.config.absorbing and "discounts" in drawn:
                self._expert_counts[0] += count
                self._expert_counts[1] += int((drawn["discounts"] == 0).sum())
            if epoch == 0:
                with torch.no_grad():
                    for part in (*self._chunks(expert), *self._chunks(rows)):
                        self._moments.update(self.discriminator.features(**part, moments=None))
            order = torch.randperm(count, generator=self._generator, device=self.device)
            for index in order.split(self.config.discriminator_batch_size):
                with torch.enable_grad():
                    taken.append(self._discriminator_step(take(expert, index), take(rows, index)))
        *means, norm = torch.stack(taken).mean(0).tolist()
        if not math.isfinite(norm):
            raise nn.NonFiniteGradientError(
                "the discriminator's gradient is not finite, and such a step is not applied. Check "
                "the demonstrations and the observations for NaN, or lower --discriminator-lr"
            )
        return dict(zip(_METRICS, means, strict=True))

    def _discriminator_step(self, expert: Rows, policy: Rows) -> Tensor:
        """Take one gradient step, and return the `_METRICS` followed by the gradient's norm."""
        c = self.config
        real, fake = self._features(expert), self._features(policy)
        expert_logits, policy_logits = self.discriminator(torch.cat([real, fake])).chunk(2)
        loss = discriminator_loss(expert_logits, policy_logits)
        penalty = loss.new_zeros(())
        if c.gradient_penalty:
            share = real.new_empty((len(real), 1)).uniform_(generator=self._generator)
            between = real.detach().lerp(fake.detach(), share).requires_grad_()
            penalty = gradient_penalty(self.discriminator(between), between, c.penalty_target)
        norm = self._optimizer.minimize(loss + c.gradient_penalty * penalty)
        accuracy = torch.cat([expert_logits > 0, policy_logits < 0]).float().mean()
        return torch.stack([loss.detach(), accuracy, penalty.detach(), norm])

    def _features(self, rows: Rows) -> Tensor:
        return self.discriminator.features(rows["observations"], rows["actions"], self._moments)

    def _chunks(self, rows: Rows) -> list[Rows]:
        if not self.discriminator.observations.has_images:
            return [rows]
        return list(chunks(rows, self.config.discriminator_batch_size))


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """Return the discriminator's loss, `-mean(log D(expert)) - mean(log(1 - D(policy)))`.

    D is the sigmoid of a logit: the probability that a step is the expert's. The two sides have
    equal weight whatever their sizes.
    """
    return F.softplus(-expert_logits).mean() + F.softplus(policy_logits).mean()


def gradient_penalty(logits: Tensor, inputs: Tensor, target: float = 0.0) -> Tensor:
    """Return `mean((|d logit / d input| - target)^2)` for `logits [N]` of `inputs [N, ...]`.

    The inputs must require a gradient, and each logit must depend only on its own row.
    """
    (slopes,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    norms = torch.linalg.vector_norm(slopes.reshape(len(slopes), -1), dim=1)
    return (norms - target).square().mean()


def imitation_rewards(logits: Tensor, form: str = "positive") -> Tensor:
    """Turn a discriminator's logits into rewards.

    The `"positive"` form is `-log(1 - D)`, `"negative"` is `log D`, and `"logit"` is their sum.
    """
    if form == "positive":
        return F.softplus(logits)
    if form == "negative":
        return F.logsigmoid(logits)
    if form == "logit":
        return logits
    raise UserError(f"form must be one of 'positive', 'negative', 'logit'; got {form!r}")


class Discriminator(torch.nn.Module):
    """An MLP that gives the logit of a step's being the expert's, from the step's `features`.

    Real numbers are standardised, and so is each row of an image's features. A gradient penalty
    then means the same in any units.
    """

    _reals: Tensor

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], sizes: tuple[int, ...]
    ) -> None:
        super().__init__()
        both = observation_space, space_layout.with_leaves(_as_vector, action_space)
        self.observations, self.actions = (nn.Encoder(space) for space in both)
        parts: Any = [*self.observations.parts, *self.actions.parts]
        self._widths = [part.features for part in parts]
        self._learned = [any(True for _ in part.parameters()) for part in parts]
        reals = [
            can_normalize(leaf) for space in both for _, leaf in space_layout.leaf_spaces(space, "")
        ]
        flags = np.repeat(np.logical_and(reals, np.logical_not(self._learned)), self._widths)
        self.register_buffer("_reals", torch.from_numpy(flags), persistent=False)
        self.mlp = nn.MLP([len(flags), *sizes, 1])
        self.float()

    def features(self, observations: Nested, actions: Nested, moments: Moments | None) -> Tensor:
        """Return the steps' features `[N, F]`. Real numbers are standardised by any `moments`."""
        x = torch.cat([self.observations(observations), self.actions(actions)], 1)
        if self.observations.has_images:
            parts = zip(x.split(self._widths, 1), self._learned, strict=True)
            x = torch.cat([F.layer_norm(p, p.shape[1:]) if cnn else p for p, cnn in parts], 1)
        if moments is None:
            return x
        return standardized(x, moments.mean, moments.var, _CLIP).where(self._reals, x)

    def forward(self, features: Tensor) -> Tensor:
        return self.mlp(features)[:, 0]


def _as_vector(leaf: Space[Any]) -> Space[Any]:
    """Flatten a Box of actions, so that it is never taken for an image."""
    return Box(-np.inf, np.inf, (math.prod(leaf.shape),)) if isinstance(leaf, Box) else leaf
