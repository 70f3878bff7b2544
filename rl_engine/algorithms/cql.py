"""Conservative Q-learning (Kumar et al., 2020)."""

import math
from typing import Any

import torch
from torch import Tensor

from rl_engine.algorithms._off_policy import Sample
from rl_engine.algorithms.offline_config import CQLConfig
from rl_engine.algorithms.offline_losses import conservative_loss
from rl_engine.algorithms.sac import _Soft
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.squashed import SquashedGaussian


class CQL(_Soft[CQLConfig]):
    """A soft actor on critics that are made to value the data's actions above all others.

    Over choices the penalty is exact. Over real actions it is estimated from uniform draws, and
    from the policy's in this state and the next.
    """

    _config_type = CQLConfig

    def _build(self, parts: NetworkFactory) -> None:
        super()._build(parts)
        self._backs_up_entropy = self.config.backup_entropy

    def _penalty(
        self, sample: Sample, features: Tensor, outputs: Tensor
    ) -> tuple[Tensor, dict[str, Any]]:
        c, allowed, logprobs = self.config, None, None
        if isinstance(self.actor, SquashedGaussian):
            actions, logprobs = self._proposals(self.actor, sample)
            rows, count = logprobs.shape
            others = self.critics(features.repeat_interleave(count, 0), actions.flatten(0, 1))
            values = self._value(others).view(-1, rows, count)
        else:
            values = self._value(self.critics(features))
            allowed = self.actor.head.allowed(sample.get("action_masks"))
        gap = conservative_loss(
            values,
            self._value(outputs),
            logprobs=logprobs,
            allowed=allowed,
            temperature=c.conservative_temperature,
        )
        # The critics' losses are added up, so each gets the whole weight.
        return gap * (c.conservative_coef * c.critics), {"conservative_gap": gap.detach()}

    @torch.no_grad()
    def _proposals(self, actor: SquashedGaussian, sample: Sample) -> tuple[Tensor, Tensor]:
        """Actions `[N, M, reals]` from -1 to 1, and the log densities `[N, M]` of their draws."""
        count, reals = self.config.action_samples, actor.head.layout.reals
        both = [actor.tower(sample[key])[0] for key in ("observations", "next_observations")]
        rows, repeated = len(both[0]), torch.stack(both * count, 1).flatten(0, 1)
        actions, logprobs = actor.draw(repeated, self._generator)
        uniform = actions.new_empty((rows, count, reals)).uniform_(-1, 1, generator=self._generator)
        density = logprobs.new_full((rows, count), -reals * math.log(2))
        return (
            torch.cat([uniform, actions.view(rows, -1, reals)], 1),
            torch.cat([density, logprobs.view(rows, -1)], 1),
        )
