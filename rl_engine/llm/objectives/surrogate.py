"""What GRPO and PPO share: the settings of a clipped loss, and the targets of a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.objectives.objective import Objective, Targets
from rl_engine.llm.samples import Experience, Sample

STAT_NAMES = ("clip_fraction", "approx_kl", "entropy")


@dataclass(frozen=True, kw_only=True)
class SurrogateConfig(RolloutConfig):
    """The settings of a clipped policy-gradient loss with a KL to the reference."""

    mask_truncated: bool = False
    """Leave completions that reached max_new_tokens out of the loss."""

    clip_low: float = 0.2
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: float = 0.2
    """The ratio is clipped above at 1 + clip_high."""
    dual_clip: float | None = None
    """Bound on the ratio where the advantage is negative."""
    kl_coef: float = 0.0
    """Weight of the KL to the reference, which is the starting model; with 0, none is kept."""
    ref_sync_every: int = 0
    """Steps between moves of the reference towards the policy; with 0 it never moves."""
    ref_sync_mix: float = 1.0
    """The policy's share in the reference after such a move."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    correction: Literal[
        "none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"
    ] = "none"
    """Importance weights for the gap between the sampler's and the trainer's log-probs."""
    correction_bounds: tuple[float, float] = (0.0, 2.0)
    """Where those weights are truncated or masked."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "clip_high", "kl_coef", "ref_sync_every")
        self._above(1, "dual_clip")
        self._fraction("clip_low", "ref_sync_mix")
        self._require("ref_sync_every", self.kl_coef > 0 or not self.ref_sync_every, "0 with no KL")
        low, high = self.correction_bounds
        self._require("correction_bounds", 0 <= low <= high, "in order and at least 0")
        if self.max_staleness:
            weighted = "set with max_staleness, such as to token_truncate, to weigh stale samples"
            self._require("correction", self.correction != "none", weighted)


def rollout_targets(objective: Objective, experience: Experience) -> Targets:
    """Return `sampler_logprobs`, which tokens are `kept` in the loss, and any `ref_logprobs`."""
    samples, device = experience.samples, objective.policy.device
    masks = objective.config.mask_truncated
    kept = [not (masks and sample.finish_reason == "length") for sample in samples]
    logprobs = [*chain.from_iterable(sample.logprobs for sample in samples)]
    targets = {
        "sampler_logprobs": torch.tensor(logprobs, device=device),
        "kept": experience.repeat(torch.tensor(kept)).to(device),
    }
    if objective.needs_reference:
        targets["ref_logprobs"] = objective.reference.score(samples)
    return targets


def kept_places(samples: Sequence[Sample], targets: Targets) -> dict[Sample, range]:
    """Return the samples that are kept in the loss, with the places of their tokens."""
    kept = targets["kept"].tolist()
    return {sample: own for sample, own in token_places(samples).items() if kept[own[0]]}


def kl_estimates(targets: Targets, estimator: str) -> Tensor:
    """Estimate each token's KL from the sampler to the reference, as `ops.policy_loss` does."""
    d = (targets["sampler_logprobs"] - targets["ref_logprobs"]).clamp(-20.0, 20.0)
    return d if estimator == "k1" else d * d / 2 if estimator == "k2" else (-d).expm1() + d


def whiten(x: Tensor, among: Tensor) -> Tensor:
    """Standardise `x` over the elements `among`, and zero the rest. A lone one stays as it is."""
    chosen = x[among].double()
    if len(chosen) < 2:
        return x.where(among, 0.0)
    return ((x - chosen.mean()) * (chosen.var() + 1e-8).rsqrt()).where(among, 0.0).float()


def clip_options(config: SurrogateConfig, targets: Targets) -> dict[str, Any]:
    """Return the keywords of `ops.policy_loss` that GRPO and PPO set alike."""
    options = {
        name: getattr(config, name)
        for name in ("clip_low", "clip_high", "dual_clip", "entropy_coef")
    }
    if config.correction != "none":
        options |= {"correction": config.correction, "correction_bounds": config.correction_bounds}
        options["sampler_logprobs"] = targets["sampler_logprobs"]
    return options
