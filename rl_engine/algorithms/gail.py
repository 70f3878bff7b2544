"""Generative adversarial imitation learning (Ho and Ermon, 2016)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.ppo import PPO, PPOConfig
from rl_engine.algorithms.rollouts import Batch, Rows, flat, pieces, take
from rl_engine.envs import space_layout
from rl_engine.envs.transforms.moments import Moments
from rl_engine.envs.transforms.normalization import can_normalize, standardized
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.devices import batch_on, to_device
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs.seeds import derive_seed, restore_generator
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class GAILConfig(PPOConfig):
    """PPO's settings, and those of the discriminator that gives it its rewards."""

    reward_form: Literal["positive", "negative", "logit"] = "positive"
    """-log(1 - D), which favours long episodes; log D, which favours short ones; or their sum."""
    absorbing: bool = True
    """Reward the time after a termination too, by whether the expert's episodes end as often."""
    discriminator_sizes: tuple[int, ...] = (64, 64)
    """The widths of the discriminator's hidden layers."""
    discriminator_lr: ChangeIsReported[float] = 1e-3
    """Its learning rate, which follows no schedule."""
    discriminator_epochs: int = 1
    """Its passes over each rollout."""
    discriminator_batch_size: int = 256
    """The policy's steps in each of its gradient steps, beside as many of the expert's."""
    gradient_penalty: float = 0.1
    """The weight of a penalty on its slope, between the expert's steps and the policy's."""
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


_STEP = ("observations", "actions")
_METRICS = ("discriminator_loss", "discriminator_accuracy", "gradient_penalty")


class GAIL:
    """Fits a discriminator to each rollout, and has `ppo` learn from its rewards alone.

    `demonstrations(n)` draws `n` of the expert's steps: "observations" as the policy would be
    shown them, "actions", and for `absorbing` "discounts" that are 0 at a termination.
    `Replay.sample` does. `transform` takes the relabelled batch, and gives the rewards to use.
    """

    blank_actor = PPO.blank_actor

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
        self.config = config = GAILConfig() if config is None else config
        if not isinstance(config, GAILConfig):
            raise UserError(f"config must be a GAILConfig; got {config!r}")
        if not callable(demonstrations):
            kind = type(demonstrations).__name__
            raise UserError(
                f"demonstrations must be a function such as Replay.sample; got a {kind}"
            )
        spaces = observation_space, action_space
        self.ppo = PPO(*spaces, config, horizon=horizon, seed=seed, device=device, module=module)
        self.act, self.actor, self.device = self.ppo.act, self.ppo.actor, self.ppo.device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "discriminator"))
            self.discriminator = Discriminator(*spaces, config.discriminator_sizes).to(self.device)
        self._moments = Moments(self.discriminator.mlp.sizes[:1], self.device)
        rate = nn.Schedule(peak=config.discriminator_lr, horizon=1)
        self._optimizer = nn.Optimizer(self.discriminator.named_parameters(), rate)
        self._generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "mixing"))
        self._demonstrations, self._transform = demonstrations, transform
        self._drawn, self._drawn_ends = 0, 0

    def update(self, batch: Batch) -> dict[str, float]:
        """Learns from a `Collector`'s batch, whose own rewards are never read."""
        if missing := [key for key in (*_STEP, "terminated") if key not in batch]:
            raise UserError(f"the batch lacks {', '.join(missing)}")
        batch = batch_on(self.device, batch)
        rows = {key: flat(batch[key]) for key in _STEP}
        rewards = torch.zeros_like(batch["terminated"], dtype=torch.float32).contiguous()
        counted: Any = slice(None)
        if "valid" in batch:
            counted = batch["valid"].flatten().nonzero()[:, 0]
            rows = take(rows, counted)
        metrics = {}
        if count := len(rewards.view(-1)[counted]):
            metrics = self._fit(rows, count)
            rewards.view(-1)[counted] = given = self.rewards(**rows)
            metrics["imitation_reward"] = given.mean().item()
            if self.config.absorbing:
                ends = batch["terminated"].bool()
                rewards += ends * self._after_the_end(int(ends.sum()), count)
        relabelled = {k: x for k, x in batch.items() if k != "raw_rewards"} | {"rewards": rewards}
        if self._transform is not None:
            relabelled["rewards"] = self._transform(relabelled)
        return self.ppo.update(relabelled) | metrics

    @torch.no_grad()
    def rewards(self, observations: Any, actions: Any) -> Tensor:
        """`[N]`, for `[N, ...]` steps, by the discriminator as it now stands."""
        rows = {"observations": observations, "actions": actions}
        logits = [self.discriminator(self._features(part)) for part in self._pieces(rows)]
        return imitation_rewards(torch.cat(logits), self.config.reward_form)

    def state_dict(self) -> dict[str, Any]:
        return {
            "ppo": self.ppo.state_dict(),
            "discriminator": self.discriminator.state_dict(),
            "moments": self._moments.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "generator": self._generator.get_state(),
            "drawn": [self._drawn, self._drawn_ends],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.ppo.load_state_dict(state["ppo"])
        self.discriminator.load_state_dict(state["discriminator"])
        self._moments.load_state_dict(state["moments"])
        # The optimiser takes tensors over, and these may be another algorithm's own.
        moments = apply(torch.clone, state["optimizer"]["moments"])
        self._optimizer.load_state_dict({**state["optimizer"], "moments": moments})
        restore_generator(self._generator, state["generator"])
        self._drawn, self._drawn_ends = state["drawn"]

    def _after_the_end(self, ends: int, steps: int) -> float:
        """The return of the absorbing state that a termination leads to (Kostrikov et al., 2019).

        It is one state, so its best logit needs no network: it is the log of the ratio of the
        discounted steps that the expert and the policy spend there, each counted from 1.
        """
        if not ends:
            return 0.0
        if not self._drawn:
            raise UserError(
                "the policy's episodes terminate, and the demonstrations do not say whether the "
                "expert's do. Add discounts that are 0 at a termination, or set absorbing=False"
            )
        stay = self.config.gamma / (1 - self.config.gamma)
        expected = steps * self._drawn_ends / self._drawn
        logit = torch.tensor(math.log((1 + stay * expected) / (1 + stay * ends)))
        return stay * imitation_rewards(logit, self.config.reward_form).item()

    def _fit(self, rows: Rows, count: int) -> dict[str, float]:
        taken = []
        for epoch in range(self.config.discriminator_epochs):
            drawn = self._demonstrations(count)
            expert = to_device({key: drawn[key] for key in _STEP}, self.device)
            if self.config.absorbing and "discounts" in drawn:
                self._drawn += count
                self._drawn_ends += int((drawn["discounts"] == 0).sum())
            if epoch == 0:
                with torch.no_grad():
                    for part in (*self._pieces(expert), *self._pieces(rows)):
                        self._moments.update(self.discriminator.features(**part, moments=None))
            order = torch.randperm(count, generator=self._generator, device=self.device)
            for index in order.split(self.config.discriminator_batch_size):
                with torch.enable_grad():
                    taken.append(self._step(take(expert, index), take(rows, index)))
        *means, norm = torch.stack(taken).mean(0).tolist()
        if not math.isfinite(norm):
            raise nn.NonFiniteGradientError(
                "the discriminator's gradient is not finite, and such a step is not applied. Check "
                "the demonstrations and the observations for NaN, or lower discriminator_lr"
            )
        return dict(zip(_METRICS, means, strict=True))

    def _step(self, expert: Rows, policy: Rows) -> Tensor:
        """The `_METRICS`, and the gradient's norm."""
        c = self.config
        real, fake = self._features(expert), self._features(policy)
        shown, made = self.discriminator(torch.cat([real, fake])).chunk(2)
        loss = discriminator_loss(shown, made)
        penalty = loss.new_zeros(())
        if c.gradient_penalty:
            share = real.new_empty((len(real), 1)).uniform_(generator=self._generator)
            between = real.detach().lerp(fake.detach(), share).requires_grad_()
            penalty = gradient_penalty(self.discriminator(between), between, c.penalty_target)
        norm = self._optimizer.minimize(loss + c.gradient_penalty * penalty)
        accuracy = torch.cat([shown > 0, made < 0]).float().mean()
        return torch.stack([loss.detach(), accuracy, penalty.detach(), norm])

    def _features(self, rows: Rows) -> Tensor:
        return self.discriminator.features(rows["observations"], rows["actions"], self._moments)

    def _pieces(self, rows: Rows) -> list[Rows]:
        if not self.discriminator.observations.has_images:
            return [rows]
        return list(pieces(rows, self.config.discriminator_batch_size))


_CLIP = 10.0


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """`-mean(log D(expert)) - mean(log(1 - D(policy)))`, so the sides weigh alike at any sizes."""
    return F.softplus(-expert_logits).mean() + F.softplus(policy_logits).mean()


def gradient_penalty(logits: Tensor, inputs: Tensor, target: float = 0.0) -> Tensor:
    """`mean((|d logit / d input| - target)^2)`, for `logits [N]` made from `inputs [N, ...]`.

    The inputs must require a gradient, and each logit depend on its own row alone.
    """
    (slopes,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    norms = torch.linalg.vector_norm(slopes.reshape(len(slopes), -1), dim=1)
    return (norms - target).square().mean()


def imitation_rewards(logits: Tensor, form: str = "positive") -> Tensor:
    """`"positive"` is `-log(1 - D)`, `"negative"` is `log D`, and `"logit"` is their sum."""
    if form == "positive":
        return F.softplus(logits)
    if form == "negative":
        return F.logsigmoid(logits)
    if form == "logit":
        return logits
    raise UserError(f"form must be one of 'positive', 'negative', 'logit'; got {form!r}")


class Discriminator(torch.nn.Module):
    """An MLP on a step's `features`, whose scale is fixed so that a bound on its slope means the
    same in any units: reals are standardised, and so is each row of an image's features."""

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
        """`[N, F]`. Without `moments`, the reals are as they came."""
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
    """No action is an image, whatever its shape."""
    return Box(-np.inf, np.inf, (math.prod(leaf.shape),)) if isinstance(leaf, Box) else leaf
