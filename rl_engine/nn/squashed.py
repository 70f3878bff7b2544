"""SAC's policies over real actions, whose draws can be differentiated."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_engine.nested import Nested
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.head import ActionHead
from rl_engine.nn.networks import Actor
from rl_engine.nn.q_networks import NetworkFactory

LOG_STD_RANGE = -20.0, 2.0
_CONTEXT, _COUPLING_WIDTH = 32, 64


@fast_paths_skip("rsample", "draw", "transform")
class SquashedGaussian(Actor):
    """A Gaussian policy with a state-dependent std, whose draws are squashed by tanh."""

    def __init__(self, factory: NetworkFactory, head: ActionHead, context: int = 0) -> None:
        super().__init__(factory.tower(head.width + context), head)

    def rsample(
        self, observations: Nested, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw actions `[N, reals]` from -1 to 1, and return them with their log-probs `[N]`."""
        return self.draw(self.tower(observations)[0], generator)

    def draw(self, outputs: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Draw as `rsample` does, given the tower's outputs."""
        noise = outputs.new_empty((len(outputs), self.head.layout.reals)).normal_(
            generator=generator
        )
        u, log_scales = self.transform(outputs, noise)
        # log(1 - tanh(u)^2) = 2 (log 2 - u - softplus(-2u))
        fixed = noise.square().mul_(-0.5).sub_(0.5 * math.log(2 * math.pi) + 2 * math.log(2))
        varying = (u - F.logsigmoid(2 * u)).mul(2) - log_scales
        return u.tanh(), (fixed + varying).sum(1)

    def transform(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the draw before tanh, and terms `[N, reals]` that sum to its log Jacobian."""
        reals = self.head.layout.reals
        log_std = outputs[:, reals : 2 * reals].clamp(*LOG_STD_RANGE)
        return torch.addcmul(outputs[:, :reals], log_std.exp(), noise), log_std


class SquashedFlow(SquashedGaussian):
    """A policy with RealNVP couplings (Dinh et al., 2017) between the Gaussian and the tanh.

    Each scales and shifts every other action by a function of the rest and of the state, so actions
    can depend on each other and have several modes. A lone action stays Gaussian.
    """

    kept: Tensor

    def __init__(self, factory: NetworkFactory, head: ActionHead, layers: int) -> None:
        super().__init__(factory, head, _CONTEXT)
        reals = head.layout.reals
        couplings = [
            factory.mlp(reals + _CONTEXT, 2 * reals, [_COUPLING_WIDTH]) for _ in range(layers)
        ]
        for mlp in couplings:  # so that it starts as the plain Gaussian
            nn.init.zeros_(mlp.weights[-1])
            nn.init.zeros_(mlp.biases[-1])
        self.couplings = nn.ModuleList(couplings)
        kept = (torch.arange(layers)[:, None] + torch.arange(reals)) % 2
        self.register_buffer("kept", kept.float(), False)

    def transform(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        u, log_scales = super().transform(outputs, noise)
        context = outputs[:, -_CONTEXT:]
        for coupling, kept in zip(self.couplings, self.kept.unbind(), strict=True):
            scale, shift = coupling(torch.cat([u * kept, context], 1)).chunk(2, 1)
            scale = scale.tanh() * (1 - kept)
            u, log_scales = u * scale.exp() + shift * (1 - kept), log_scales + scale
        return u, log_scales

    def decide(
        self,
        observations: Nested,
        masks: Nested | None = None,
        state: Tensor | None = None,
        *,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[Nested, Tensor | None]:
        """Return actions for an env. A deterministic one is the Gaussian's mean after the flow."""
        outputs, _ = self.tower(observations)
        noise = torch.zeros_like(outputs[:, : self.head.layout.reals])
        u, _ = self.transform(
            outputs, noise if deterministic else noise.normal_(generator=generator)
        )
        return self.head.actions(self.head.sample(torch.cat([u, u], 1), deterministic=True)), None
