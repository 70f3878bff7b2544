"""Direct preference optimisation. The samples come in pairs: the chosen, then the rejected."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch.nn.functional as F
from torch import Tensor

from rl_engine.llm.config import SupervisedConfig
from rl_engine.llm.model.batching import MicroBatch, Row
from rl_engine.llm.objectives.objective import Metrics, Objective, Targets
from rl_engine.llm.samples import Experience, TokenLayout

if TYPE_CHECKING:
    from rl_engine.llm.model.policy import LanguagePolicy


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    beta: float = 0.1
    """How strongly the policy is held to the reference, which is the starting model."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """DPO's own loss, SLiC's hinge, or IPO's square on the mean log-ratio of a token."""
    label_smoothing: float = 0.0
    """With the sigmoid loss, the chance that a pair is labelled the wrong way round."""
    sft_coef: float = 0.0
    """Weight of the supervised loss on the chosen completions."""
    ref_sync_every: int = 0
    """Steps between moves of the reference towards the policy; with 0 it never moves."""
    ref_sync_mix: float = 1.0
    """The policy's share in the reference after such a move."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "sft_coef", "ref_sync_every")
        self._above(0, "beta")
        self._fraction("ref_sync_mix")
        self._require("label_smoothing", 0 <= self.label_smoothing < 0.5, "from 0 to below 0.5")
        smooths = self.loss == "sigmoid" or not self.label_smoothing
        self._require("label_smoothing", smooths, "0 unless the loss is sigmoid")


class DPO(Objective):
    """Moves towards each row's `chosen` completion and away from its `rejected` one."""

    Config = DPOConfig
    data = "preferences"
    average_over = "rows"
    needs_reference = True
    config: DPOConfig
    _name = "dpo"

    def prepare(self, experience: Experience) -> tuple[Targets, Metrics]:
        """Return each token's `ref_logprobs`, and the chosen completions' mean `chosen_length`."""
        targets = {
            "ref_logprobs": self.reference.score(experience.samples, self._layout(experience)),
            "chosen_length": experience.lengths[::2].float().mean(),
        }
        return targets, {}

    def loss(
        self, policy: LanguagePolicy, batch: MicroBatch, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each pair's loss, and its stats."""
        logprobs, _ = policy.logprobs(batch)
        return self._terms(batch, logprobs, targets)

    def evaluate(self, experience: Experience) -> Metrics | None:
        """Score the policy just as the reference is scored, so that equal weights tie exactly."""
        if type(self).loss is not DPO.loss or type(self).prepare is not DPO.prepare:
            return None
        targets, _ = self.prepare(experience)
        logprobs = self.policy.score(experience.samples, self._layout(experience))
        losses, stats = self._terms(experience, logprobs, targets)
        return _means({"loss": losses, **stats})

    def _layout(self, experience: Experience) -> list[Row] | None:
        """Pad the pairs as the update does, or rounding would decide the first step's accuracy."""
        samples = experience.samples
        return (
            None if self.policy.packs else [samples[i : i + 2] for i in range(0, len(samples), 2)]
        )

    def _terms(
        self, batch: TokenLayout, logprobs: Tensor, targets: Targets
    ) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        log_ratios = batch.sum(logprobs - targets["ref_logprobs"]).view(-1, 2)
        totals = batch.sum(logprobs).view(-1, 2)
        losses = pair_losses(log_ratios, batch.lengths.view(-1, 2).to(logprobs.device), config)
        if config.sft_coef:  # The mean over the pairs is then one over the chosen tokens.
            losses = losses - config.sft_coef * totals[:, 0] / targets["chosen_length"]
        chosen, rejected = config.beta * log_ratios.detach().T
        stats = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
        return losses, stats | _likelihoods(totals.detach())

    @classmethod
    def _evaluate_without_state(cls, policy: LanguagePolicy, experience: Experience) -> Metrics:
        totals = experience.sum(policy.score(experience.samples)).view(-1, 2)
        return _means(_likelihoods(totals))


def pair_losses(log_ratios: Tensor, lengths: Tensor, config: DPOConfig) -> Tensor:
    """Return each pair's loss `[P]`, from log-ratios to the reference and lengths `[P, 2]`."""
    if config.loss == "ipo":  # Azar et al., 2023
        means = log_ratios / lengths
        return (means[:, 0] - means[:, 1] - 1 / (2 * config.beta)).square()
    margin = config.beta * (log_ratios[:, 0] - log_ratios[:, 1])
    if config.loss == "hinge":  # Zhao et al., 2023
        return (1 - margin).relu()
    flipped = config.label_smoothing
    return -(1 - flipped) * F.logsigmoid(margin) - flipped * F.logsigmoid(-margin)


def _means(stats: dict[str, Tensor]) -> Metrics:
    return {name: float(x.float().mean()) for name, x in stats.items()}


def _likelihoods(totals: Tensor) -> dict[str, Tensor]:
    """Return the stats that need no reference, from each side's log-prob `[P, 2]`."""
    chosen, rejected = totals.T
    return {
        "logprob_chosen": chosen,
        "logprob_rejected": rejected,
        "chosen_likelier": chosen > rejected,
    }
