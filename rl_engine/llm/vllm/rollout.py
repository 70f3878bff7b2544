"""The rollout protocol over vLLM, with our stopping rules and a check of its log-probs."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from rl_engine.errors import UserError
from rl_engine.llm.concurrency import in_thread
from rl_engine.llm.gap import ENOUGH_TOKENS, GapCheck, SampleSource
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.rollout.protocol import ReplyFunction, generate_turns
from rl_engine.llm.rollout.sampling import Completion, SamplingParams
from rl_engine.llm.samples import Sample, Segment
from rl_engine.llm.vllm import rescoring
from rl_engine.llm.vllm.engine import Engine, Generation, request
from rl_engine.runs.seeds import derive_seed

T = TypeVar("T")

_MISMATCH = (
    "It must have the same model config (and under an adapter, the same base), no quantisation or "
    "logits processor, and no layer that vLLM fails to reload, such as experts on the CPU"
)
_STALE = (
    "Some weights did not reach it, something else changed them, or it used a cache of older ones"
)


@dataclass(eq=False)
class _Turn(Completion):
    """A completion of one turn, and the vLLM that sampled it."""

    sampler: SampleSource | None = None


class UncheckedRollout:
    """A `Rollout` that returns vLLM's own log-probs unchecked. It never runs the policy."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.version = engine, 0
        self.samplers: WeakKeyDictionary[Segment, SampleSource] = WeakKeyDictionary()

    def sync(self, weight_version: int) -> None:
        self._engine.load()
        self.version = weight_version

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
    ) -> list[Sample]:
        if not prompts:
            return []
        with self._engine.awake():
            if reply is None:
                return self._turns(prompts, sampling, seed)
            return generate_turns(self._turns, prompts, sampling, seed, reply)

    def _turns(
        self, prompts: Sequence[Segment], sampling: SamplingParams, seed: int
    ) -> list[Sample]:
        groups = [_Turn.group(prompt, sampling) for prompt in prompts]
        turns = [turn for group in groups for turn in group]
        while groups:
            requests = [
                request(
                    first.context + first.ids,
                    sampling,
                    1 + len(others),
                    first.max_tokens - len(first.ids),
                    # vLLM gives draw j the seed plus j, so neighbouring seeds would share draws.
                    derive_seed(seed, "request", i),
                )
                for i, (first, *others) in enumerate(groups)
            ]
            for group, draws in zip(groups, self._engine.complete(requests), strict=True):
                for turn, draw in zip(group, cycle(draws)):
                    self._extend(turn, draw, sampling)
            # vLLM may see a stop string where our decoding has none. Those turns go on.
            groups = [[turn] for turn in turns if turn.finish_reason is None]
            seed = derive_seed(seed, "further")
        return list(map(self._sample, turns))

    def _extend(self, turn: _Turn, draw: Generation, sampling: SamplingParams) -> None:
        turn.sampler = draw.sampler
        for token, logprob in zip(draw.ids, draw.logprobs, strict=True):
            turn.append(token, logprob, sampling, self.version)
            if turn.finish_reason:
                return
        if draw.finish_reason != "stop" or not draw.ids:
            raise UserError(
                f"{draw.sampler.name} ended a completion ({draw.finish_reason}) at {len(turn.ids)} "
                f"of {turn.max_tokens} tokens, after a prompt of {len(turn.context)}. Raise its "
                "max_model_len or its memory, or lower --max-new-tokens"
            )

    def _sample(self, turn: _Turn) -> Sample:
        assert turn.sampler is not None
        sample = turn.to_sample(self.version)
        self.samplers[sample.leaf] = turn.sampler
        return sample


class VLLMRollout:
    """A `Rollout` on vLLM that checks its log-probs against the trainer's.

    vLLM's log-probs are renormalised over what top-k, top-p and min-p keep, and ours are not. So
    with a filter on, the trainer measures the kept mass at each token and multiplies it back in.
    Any gap that remains is the sampler's own error, as it is with no filter.

    Attributes:
        draws: the same engine with no rescoring or check, which another thread may use.
        last_gap: the mean gap that the last `generate` found.
    """

    def __init__(self, engine: Engine, policy: LanguagePolicy, max_gap: float | None) -> None:
        self.draws, self.last_gap = UncheckedRollout(engine), 0.0
        causes = _MISMATCH
        if policy.rope_threshold is not None:
            causes += (
                ". vLLM picks this model's rotary embedding by its max_model_len and not by the "
                f"text's length, so set that to {policy.rope_threshold}"
            )
        self._policy, self._watch = policy, GapCheck(policy, max_gap, causes, _STALE)
        self._synced: tuple[int, int, list[float]] | None = None
        self._running: list[Future[object]] = []

    def sync(self, weight_version: int) -> None:
        if any([future.exception() for future in self._running]):  # waits for them all
            self._synced = None
        self._running.clear()
        trained = [p for p in self._policy.model.parameters() if p.requires_grad]
        # Loading a checkpoint can change the weights and not the step. torch counts such writes,
        # but not in a copy that is gathered from shards, where only the values show them.
        norms = torch.stack([p.detach().norm() for p in trained]).tolist() if trained else []
        state = weight_version, sum(p._version for p in trained), norms
        if state != self._synced:
            if not all(map(math.isfinite, norms)):
                raise DivergedError(weight_version, "weights")
            self._synced = None
            self.draws.sync(weight_version)
            self._synced = state

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
    ) -> list[Sample]:
        synced, self._synced = self._synced, None  # after a fault, the weights are sent again
        samples = self.draws.generate(prompts, sampling, seed, reply)
        checked = samples if rescoring.filters(sampling) else self._samples_to_check(samples)
        scores = rescoring.rescore(self._policy, checked, sampling)
        gaps: dict[SampleSource, list[float]] = {}
        for sample, pairs in scores.items():
            tokens = zip(self._samplers(sample), sample.logprobs, pairs, strict=True)
            for sampler, theirs, (ours, log_mass) in tokens:
                if sampler is not None:
                    gaps.setdefault(sampler, []).append(abs(theirs + log_mass - ours))
        for sampler, own in gaps.items():
            self._watch.check(sampler, torch.tensor(own), self.draws.version, sampling.temperature)
        self._synced = synced
        self.last_gap = sum(map(sum, gaps.values())) / max(sum(map(len, gaps.values())), 1)
        return self._unfiltered(scores) if rescoring.filters(sampling) else samples

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` on `draws` in a thread, after any earlier work. `sync` waits for it."""
        earlier = list(self._running)

        def run() -> T:
            for future in earlier:
                future.result()
            return work()

        self._running.append(future := in_thread(run))  # type: ignore[arg-type]
        return future

    def adopt(self, samples: list[Sample], sampling: SamplingParams) -> list[Sample]:
        """Give samples from `draws`, of any age, the log-probs that `generate` would."""
        if not rescoring.filters(sampling):
            return samples
        return self._unfiltered(rescoring.rescore(self._policy, samples, sampling))

    def _samplers(self, sample: Sample) -> list[SampleSource | None]:
        """Return the source of each of the sample's trained tokens, or None for its prompt's."""
        return [self.draws.samplers.get(s) for s in sample.segments for _ in s.logprobs or ()]

    def _samples_to_check(self, samples: list[Sample]) -> list[Sample]:
        """Pick enough samples from each server to measure its gap.

        They come from the end, where a prompt is likeliest to have come from the prefix cache.
        """
        counts: dict[SampleSource | None, int] = {}
        chosen = []
        for sample in reversed(samples):
            own = self._samplers(sample)
            if any(counts.get(sampler, 0) < ENOUGH_TOKENS for sampler in set(own)):
                chosen.append(sample)
                for sampler in own:
                    counts[sampler] = counts.get(sampler, 0) + 1
        return chosen[::-1]

    def _unfiltered(self, scores: dict[Sample, list[tuple[float, float]]]) -> list[Sample]:
        """Return the samples with the log-probs that they had before the filters."""
        samples = []
        for sample, pairs in scores.items():
            masses, leaf, new = (log_mass for _, log_mass in pairs), None, False
            for segment in sample.segments:
                new = new or segment in self.draws.samplers
                restored = [logprob + next(masses) for logprob in segment.logprobs or ()]
                leaf = Segment(segment.ids, leaf, restored or None) if new else segment
            samples.append(replace(sample, leaf=leaf))  # type: ignore[arg-type]
        return samples
