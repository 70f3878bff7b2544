"""The fallback engine, for any model: left-padded batches on transformers' own cache."""

import inspect
import logging
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rl_engine.llm.model.batching import ImageSequence
from rl_engine.llm.model.head import PROBE_FAILURES, agree
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.protocol import Progress, ReplyFunction, SteppedRollout, generate_turns
from rl_engine.llm.rollout.sampling import Completion, SamplingParams, TokenSampler
from rl_engine.llm.samples import Sample, Segment
from rl_engine.runs.memory import is_out_of_memory

_log = logging.getLogger(__name__)
# The keyword of the cache depends on the model and on the version of transformers.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class _DecodingMode:
    """The keywords that a model takes, the name of its cache, and whether it allows padding."""

    keywords: frozenset[str]
    cache: str | None
    padding: bool


class PaddedRollout(SteppedRollout):
    """A `Rollout` in static batches, which prefill each prompt once and drop finished rows.

    It shares the policy's weights, and its batches keep within the policy's plan.

    Args:
        batch_size: a further limit on the rows that decode together.
    """

    def __init__(self, policy: LanguagePolicy, batch_size: int | None = None) -> None:
        self._policy = policy
        self._batch_size = batch_size
        self._weight_version = 0
        with policy.probing():
            self._mode = _fastest_exact_mode(policy)

    def sync(self, weight_version: int) -> None:
        self._weight_version = weight_version

    def release(self) -> None:
        """Do nothing: a cache lasts only as long as its batch."""

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
        *,
        expected: Sequence[float] | None = None,
        progress: Progress | None = None,
    ) -> list[Sample]:
        if reply is not None:
            return generate_turns(self.generate, prompts, sampling, seed, reply)
        policy, version = self._policy, self._weight_version
        completions = [row for prompt in prompts for row in Completion.group(prompt, sampling)]
        sampler = TokenSampler(completions, sampling, seed, policy.device, version)
        indices = {completion: i for i, completion in enumerate(completions)}
        with torch.no_grad(), policy.in_precision():
            for _ in self._sample(completions, sampler):
                if progress:
                    progress({indices[x]: x.to_sample(version) for x in sampler.take_done()})
        return [completion.to_sample(version) for completion in completions]

    def _sample(self, completions: list[Completion], sampler: TokenSampler) -> Iterator[None]:
        """Finish the completions, and yield whenever a burst has been launched."""
        while left := [row for row in completions if not row.done]:
            for rows in self._batches(left, sampler.sampling):
                if not (yield from self._try_to_complete(rows, sampler)):
                    break

    def _batches(
        self, completions: list[Completion], sampling: SamplingParams
    ) -> Iterator[list[Completion]]:
        """Yield batches of similar length. A group stays whole if it fits."""
        threshold = self._policy.rope_threshold or math.inf

        def kind(row: Completion) -> int | None:
            length = len(row.context)
            mixes = self._mode.padding and length + row.max_tokens <= threshold
            return None if mixes else length

        plan = self._policy.plan
        size = min(plan.rollout_rows, self._batch_size or plan.rollout_rows)
        if plan.cache_tokens:
            longest = max(len(row.context) + row.max_tokens for row in completions)
            size = min(size, max(plan.cache_tokens // longest, 1))
        size = size // sampling.completions * sampling.completions or size
        order = sorted(completions, key=lambda row: -len(row.context))
        for _, alike in groupby(order, kind):
            rows = list(alike)
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _try_to_complete(
        self, rows: list[Completion], sampler: TokenSampler
    ) -> Generator[None, None, bool]:
        """Sample one batch. If memory runs out, halve the plan's rows and return False.

        The rows that have not finished then begin again.
        """
        try:
            yield from self._complete(rows, sampler)
        except (RuntimeError, MemoryError) as error:
            if len(rows) == 1 or not is_out_of_memory(error):
                raise
            for row in rows:
                if not row.done:
                    row.ids, row.logprobs = [], []
            self._policy.plan = replace(self._policy.plan, rollout_rows=len(rows) // 2)
            _log.warning(
                "sampling ran out of memory. It goes on with --rollout-batch-size %d",
                len(rows) // 2,
            )
            return False
        return True

    def _complete(self, rows: list[Completion], sampler: TokenSampler) -> Iterator[None]:
        """Sample one batch until all of its rows have finished."""
        device = self._policy.device
        firsts = {row.prompt: row for row in rows}
        distinct = {prompt: i for i, prompt in enumerate(firsts)}
        contexts, roots = zip(*((row.context, row.root) for row in firsts.values()), strict=True)
        runner = _PaddedRunner(self._policy, self._mode, contexts, roots)
        copies = [distinct[row.prompt] for row in rows]
        logits = runner.next_logits()[torch.tensor(copies, device=device)]
        runner.keep(copies)
        sampler.begin(rows, 1)
        runner.append(sampler.draw(logits))
        sampler.deliver()
        while left := [i for i, row in enumerate(rows) if not row.finish_reason]:
            if len(left) < len(rows):
                runner.keep(left)
                rows = [rows[i] for i in left]
            for _ in range(sampler.begin(rows, sampler.burst)):
                runner.append(sampler.draw(runner.next_logits()))
            yield
            sampler.deliver()


class _PaddedRunner:
    """A batch of growing sequences, and the model's cache of them.

    Args:
        roots: the first segment of each prompt, if any of them may have images.
    """

    def __init__(
        self,
        policy: LanguagePolicy,
        mode: _DecodingMode,
        prompts: Sequence[list[int]],
        roots: Sequence[Segment] = (),
    ) -> None:
        self._policy, self._mode = policy, mode
        width = max(map(len, prompts))
        # The mask hides the padding, so any token will do, and no pad id is needed.
        padded = [ids[:1] * (width - len(ids)) + ids for ids in prompts]
        mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
        self._ids = self._uncached = torch.tensor(padded, device=policy.device)
        self._mask = torch.tensor(mask, device=policy.device)
        self._cache: Any = None
        self._roots, self._paddings = roots, [width - len(ids) for ids in prompts]

    def next_logits(self) -> Tensor:
        """Return the logits `[B, V]` of the token after each sequence."""
        mode = self._mode
        inputs: dict[str, Any] = {}
        if mode.padding or mode.cache is None:
            inputs["attention_mask"] = self._mask
        images = self._images()
        if (mode.padding or images) and "position_ids" in mode.keywords:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -self._uncached.shape[1] :]
        if mode.cache is not None:
            inputs[mode.cache] = self._cache
        if "logits_to_keep" in mode.keywords:
            inputs["logits_to_keep"] = 1
        output = self._policy.run(
            input_ids=self._uncached, use_cache=mode.cache is not None, images=images, **inputs
        )
        if mode.cache is not None:
            self._cache, self._uncached = getattr(output, mode.cache), self._uncached[:, :0]
        return output.logits[:, -1]

    def _images(self) -> list[ImageSequence]:
        """Return where the next pass holds the sequences that have images."""
        width, found = self._uncached.shape[1], []
        for row, (root, padding) in enumerate(zip(self._roots, self._paddings, strict=False)):
            if root.media:
                start = self._ids.shape[1] - width - padding
                rows = range(row * width + max(-start, 0), (row + 1) * width)
                found.append(ImageSequence(root, rows, max(start, 0)))
        return found

    def append(self, tokens: Tensor) -> None:
        """Add a token to each sequence."""
        self._uncached = torch.cat([self._uncached, tokens[:, None]], 1)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        if self._ids.shape[1] - 1 == self._policy.rope_threshold:
            # The cached keys have the rotation for short sequences.
            self._uncached, self._cache = self._ids, None

    def keep(self, kept: list[int]) -> None:
        """Keep only these rows, which may repeat."""
        self._roots = self._roots and [self._roots[i] for i in kept]
        self._paddings = [self._paddings[i] for i in kept]
        rows = torch.tensor(kept, device=self._policy.device)
        self._ids, self._uncached = self._ids[rows], self._uncached[rows]
        self._mask = self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)


def _fastest_exact_mode(policy: LanguagePolicy) -> _DecodingMode:
    """Find by trial the fastest way to decode that gives the right logits.

    Some models ignore the mask or keep state outside their cache, and do not declare it.
    """
    model = policy.model
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    keywords = frozenset(inspect.signature(inner.forward).parameters)
    uncached = _DecodingMode(keywords, cache=None, padding=False)
    if cache := next((name for name in _CACHE_KEYWORDS if name in keywords), None):
        for padding in (True, False):
            if _is_exact(policy, mode := _DecodingMode(keywords, cache, padding), uncached):
                return mode
    _log.warning("%s has no cache that can be batched; sampling will be slow", type(inner).__name__)
    return uncached


def _is_exact(policy: LanguagePolicy, mode: _DecodingMode, plain: _DecodingMode) -> bool:
    """Return whether batched, cached decoding matches each sequence run alone.

    The trial prefills, repeats a row, decodes, drops a row and decodes again.
    """
    ids = policy.probe_ids(3, 7)
    prompts = [ids[0, :5].tolist(), ids[1, : 2 if mode.padding else 5].tolist()]
    alone = [prompts[0] + ids[0, 5:].tolist(), prompts[1] + ids[2, 5:].tolist()]
    expected = torch.cat([_PaddedRunner(policy, plain, [row]).next_logits() for row in alone])
    try:
        runner = _PaddedRunner(policy, mode, prompts)
        runner.next_logits()
        runner.keep([0, 1, 1])
        runner.append(ids[:, 5])
        runner.next_logits()
        runner.append(ids[:, 6])
        runner.keep([0, 2])
        return agree(runner.next_logits(), expected)
    except PROBE_FAILURES:
        return False
