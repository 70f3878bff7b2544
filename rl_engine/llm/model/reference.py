"""The reference model: the policy as it started, which a KL or a preference is measured against."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.model.batching import Row
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.parallel import sharding
from rl_engine.llm.samples import Sample


class Reference:
    """A frozen copy of the trainable weights, so with an adapter there is no second model.

    It moves towards the policy if the config has `ref_sync_every` and `ref_sync_mix`.
    """

    def __init__(self, policy: LanguagePolicy, config: TrainerConfig) -> None:
        self._policy = policy
        self._sync_every = getattr(config, "ref_sync_every", 0)
        self._sync_mix = getattr(config, "ref_sync_mix", 1.0)
        self.weights = policy.snapshot()
        """Saved with the run, since a model in memory no longer has its starting weights."""

    def score(self, samples: Sequence[Sample], rows: Sequence[Row] | None = None) -> Tensor:
        """Return the log-probs `[N]` of all the samples' trained tokens."""
        with self._policy.frozen_as(self.weights):
            return self._policy.score(samples, rows)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if self._sync_every and step % self._sync_every == 0:
            for name, parameter in self._policy.model.named_parameters():
                if name in self.weights:
                    own = sharding.local(self.weights[name])
                    own.lerp_(sharding.local(parameter), self._sync_mix)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = {
            name: sharding.sharded_like(self.weights.get(name), x).to(self._policy.device)
            for name, x in weights.items()
        }
