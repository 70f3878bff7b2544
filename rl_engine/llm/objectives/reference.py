"""The policy as it started, which a KL or a preference is measured against."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rl_engine.llm.batching import token_places
from rl_engine.llm.parallel import sharding
from rl_engine.llm.policy import Policy
from rl_engine.llm.samples import Sample


class Reference:
    """A copy of the trainable weights alone, so with an adapter there is no second model."""

    def __init__(self, policy: Policy, sync_every: int, sync_mix: float) -> None:
        self._policy, self._sync_every, self._sync_mix = policy, sync_every, sync_mix
        self.weights = policy.snapshot()
        """Saved with the run, since a model in memory no longer has its starting weights."""

    def logprobs(self, samples: Sequence[Sample]) -> Tensor:
        """`[N]`, for the trained tokens of all the samples."""
        policy = self._policy
        with policy.frozen_as(self.weights):
            return policy.for_each_token(token_places(samples), lambda b: policy.logprobs(b)[0])

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if self._sync_every and step % self._sync_every == 0:
            for name, parameter in self._policy.model.named_parameters():
                if name in self.weights:
                    sharding.local(self.weights[name]).lerp_(
                        sharding.local(parameter), self._sync_mix
                    )

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = {
            name: sharding.sharded_like(self.weights.get(name), x).to(self._policy.device)
            for name, x in weights.items()
        }


def kl_estimates(logprobs: Tensor, ref_logprobs: Tensor, estimator: str) -> Tensor:
    """Each token's KL to the reference, as `ops.policy_loss` defines it."""
    d = (logprobs - ref_logprobs).clamp(-20.0, 20.0)
    return d if estimator == "k1" else d * d / 2 if estimator == "k2" else (-d).expm1() + d
