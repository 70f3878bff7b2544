"""Supervised fine-tuning: the mean negative log-prob of the trained tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_engine.llm.config import SupervisedConfig
from rl_engine.llm.model.batching import MicroBatch
from rl_engine.llm.objectives.objective import Metrics, Objective, Targets, widened
from rl_engine.llm.samples import Experience
from rl_engine.settings import ChangeIsReported

if TYPE_CHECKING:
    from rl_engine.llm.model.policy import LanguagePolicy


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Supervised fine-tuning on completions, or on the assistant's turns of a chat."""

    lr: ChangeIsReported[float] = 2e-5
    """Peak learning rate of AdamW."""


class SFT(Objective):
    """Raises the likelihood of the completions in the data."""

    Config = SFTConfig
    data = "completions"
    average_over = "tokens"
    _name = "sft"

    def loss(
        self, policy: LanguagePolicy, batch: MicroBatch, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean negative log-prob of the micro-batch's tokens, and their entropy."""
        # At ratio 1 and advantage 1 the policy loss has this very gradient, and its fused form
        # takes three matrix products where log-probs and their backward pass take four.
        ones = torch.ones_like(batch.tokens, dtype=torch.float32)
        surrogate, stats = policy.loss(batch, None, ones, normalizer=1)
        assert batch.logprobs is not None
        total = surrogate - surrogate.detach() - batch.logprobs.sum()
        return widened(total) / len(ones), {"entropy": stats["entropy"]}

    def evaluate(self, experience: Experience) -> Metrics | None:
        """Return the loss and the perplexity. A subclass with its own loss reports that instead."""
        if type(self).loss is not SFT.loss:
            return None
        loss = -self.policy.score(experience.samples).double().mean()
        return {"loss": float(loss), "perplexity": float(loss.exp())}
