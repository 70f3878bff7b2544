"""A discriminator between an expert's steps and a policy's, its losses and its rewards.

Its logit is that of D, the probability that a step is the expert's.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine import nn
from rl_engine._nested import Nested
from rl_engine.envs import space_layout
from rl_engine.envs.transforms.moments import Moments
from rl_engine.envs.transforms.normalization import can_normalize, standardized
from rl_engine.errors import UserError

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
