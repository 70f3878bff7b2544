"""Stops a run whose sampler gives other log-probs than its trainer does at the same weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.samples import Sample

ENOUGH_TOKENS = 128
"""The mean gap of fewer tokens than this is noisy, so its default limit is wider."""

# Without experts and with them. Rounding alone gives 3e-5 in fp32 and 0.03 in bf16, and more
# where it sends a token to another expert.
_FP32, _TF32, _HALF = (1e-3, 1e-2), (1e-2, 3e-2), (0.15, 0.3)


class GapError(UserError):
    """The samples are not from the policy that is being trained."""


class SampleSource(NamedTuple):
    """What drew some tokens: the built-in engine, vLLM in this process, or one server."""

    name: str
    dtype: torch.dtype


class GapCheck:
    """Compares each sampler's mean gap with `max_logprob_gap`, or a default that suits the dtype.

    `mismatch` lists the likely causes for a sampler that has never agreed with the trainer, and
    `stale` for one that once did. A sampler that shares the trainer's weights has no `stale`.
    """

    def __init__(
        self, policy: LanguagePolicy, limit: float | None, mismatch: str, stale: str | None = None
    ) -> None:
        self._policy, self._limit, self._mismatch, self._stale = policy, limit, mismatch, stale
        self._has_experts = any(hasattr(module, "num_experts") for module in policy.model.modules())
        self._agreed: dict[str, tuple[int, float]] = {}

    def limit(self, sampler: SampleSource, tokens: int, temperature: float) -> float:
        """Return the largest mean gap that is accepted over this many tokens."""
        if self._limit is not None:
            return self._limit
        on_cpu = self._policy.device.type == "cpu"
        # torch.set_float32_matmul_precision lets a CPU multiply fp32 matrices in fewer bits.
        mkldnn: Any = torch.backends.mkldnn
        products = mkldnn.matmul.fp32_precision if on_cpu else "tf32"
        if {sampler.dtype, self._policy.dtype} != {torch.float32} or products == "bf16":
            limits = _HALF
        else:
            limits = _TF32 if products == "tf32" else _FP32
        noise = math.sqrt(max(ENOUGH_TOKENS / tokens, 1))
        # A low temperature magnifies the rounding of the logits. Greedy tokens are scored at 1.
        return limits[self._has_experts] * noise / min(temperature or 1, 1)

    def check(self, sampler: SampleSource, gaps: Tensor, step: int, temperature: float) -> None:
        """Raise `GapError` if `gaps`, the absolute gap `[N]` of each token, are too large."""
        tokens, total = len(gaps), float(gaps.sum())
        limit = self.limit(sampler, tokens, temperature)
        # Rounding can put a token on either side of a filter's edge, so the worst one is let off.
        counted = (total - float(gaps.max())) / (tokens - 1) if tokens > 1 else total
        if counted <= limit:
            self._agreed[sampler.name] = step, total / tokens
            return
        found = (
            f"logprob_gap is {total / tokens:.3g} over {tokens} tokens after step {step}, above "
            f"max_logprob_gap, {limit:.3g}"
        )
        if self._stale and sampler.name in self._agreed:
            earlier, gap = self._agreed[sampler.name]
            raise GapError(
                f"{sampler.name} is stale: {found}, and it was {gap:.3g} after step {earlier}. "
                f"{self._stale}. If the gap only crept up, as rounding can, raise max_logprob_gap"
            )
        raise GapError(
            f"{sampler.name} does not match the trainer: {found}. {self._mismatch}. It runs in "
            f"{sampler.dtype} and the trainer in {self._policy.dtype}; to accept the gap, raise "
            "max_logprob_gap and set correction"
        )


class BuiltinGapCheck:
    """Checks the built-in engine on the log-probs that a rollout's first update has computed.

    vLLM has its own check as it samples, since its samples may be older than that update.
    """

    def __init__(self, policy: LanguagePolicy, config: TrainerConfig) -> None:
        self._check: GapCheck | None = None
        if not isinstance(config, RolloutConfig) or config.rollout != "builtin":
            return
        causes = (
            "The model's cached decoding and its full pass disagree, as they do if a layer or a "
            "hook is random or depends on the other tokens in its batch"
        )
        if policy.rope_threshold is not None and policy.sharded:
            causes += (
                f". This model's rotary embedding changes past {policy.rope_threshold} tokens, so "
                "under FSDP keep each prompt and its max_new_tokens within that"
            )
        self._check = GapCheck(policy, config.max_logprob_gap, causes)
        self._sampler = SampleSource("the built-in rollout", policy.dtype)
        self._temperature = config.temperature

    def check(
        self, minibatches: Iterable[tuple[Sequence[Sample], Mapping[str, Tensor]]], step: int
    ) -> None:
        """Raise `GapError` on a large gap. Call it between that update's backward and its step."""
        if self._check is None:
            return
        compared: list[Tensor] = []
        for samples, targets in minibatches:
            if "old_logprobs" not in targets:  # None of its samples is trained on.
                continue
            gaps = (targets["old_logprobs"] - targets["sampler_logprobs"]).abs().cpu()
            # A sample that the update skips keeps the sampler's log-probs, and proves nothing.
            parts = gaps.split([len(sample.logprobs) for sample in samples])
            compared += [part for part in parts if part.any()]
        # A model that has diverged is reported as that by the optimiser.
        if compared and (gaps := torch.cat(compared)).isfinite().all():
            self._check.check(self._sampler, gaps, step, self._temperature)
