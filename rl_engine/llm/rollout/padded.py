"""The rollout that serves every model: left-padded batches on transformers' own cache."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.head import PROBE_FAILURES, agree
from rl_engine.llm.policy import DivergedError, Policy
from rl_engine.llm.rollout.protocol import Sampling
from rl_engine.llm.samples import Sample, Segment

_log = logging.getLogger(__name__)
# The keyword of the cache depends on the model and on the version of transformers.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
# Asking a GPU which rows have finished stalls it, so they run on for a few tokens.
_GPU_TOKENS_BETWEEN_CHECKS = 8


@dataclass(frozen=True)
class _Mode:
    """How to drive a model."""

    keywords: frozenset[str]
    cache: str | None
    padding: bool


class PaddedRollout:
    """Shares the policy's weights. A batch prefills each prompt once and sheds finished rows."""

    def __init__(self, policy: Policy, batch_size: int) -> None:
        self._policy = policy
        self._batch_size = batch_size
        self._weight_version = 0
        self._check_every = 1 if policy.device.type == "cpu" else _GPU_TOKENS_BETWEEN_CHECKS
        self._mode = _fastest_exact_mode(policy)

    def sync(self, weight_version: int) -> None:
        self._weight_version = weight_version

    def generate(self, prompts: Sequence[Segment], sampling: Sampling, seed: int) -> list[Sample]:
        generator = torch.Generator(self._policy.device).manual_seed(seed)
        groups: list[list[Sample]] = [[] for _ in prompts]
        # One autocast block for all of it, so that the weights are cast once.
        with torch.no_grad(), self._policy.autocast():
            for batch in self._batches(prompts, sampling.completions):
                samples = self._complete([prompts[i] for i in batch], sampling, generator)
                for i, sample in zip(batch, samples, strict=True):
                    groups[i].append(sample)
        return [sample for group in groups for sample in group]

    def _batches(self, prompts: Sequence[Segment], completions: int) -> Iterator[list[int]]:
        """The prompt of each row. Like lengths go together, and groups stay whole if they fit."""
        size = self._batch_size // completions * completions or self._batch_size
        order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids))
        for _, alike in groupby(order, lambda i: self._mode.padding or len(prompts[i].ids)):
            rows = [i for i in alike for _ in range(completions)]
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _complete(
        self, prompts: list[Segment], sampling: Sampling, generator: torch.Generator
    ) -> list[Sample]:
        """One completion for each entry of `prompts`."""
        device, limit = self._policy.device, sampling.max_new_tokens
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(prompts))}
        decoder = _Decoder(self._policy, self._mode, [prompt.ids for prompt in distinct])
        copies = torch.tensor([distinct[prompt] for prompt in prompts], device=device)
        logits = decoder.next_logits()[copies]
        decoder.keep(copies)

        stop_ids = torch.tensor(sorted(sampling.stop_ids), dtype=torch.long, device=device)
        tokens = torch.zeros(len(prompts), limit, dtype=torch.long, device=device)
        logprobs = torch.zeros(len(prompts), limit, device=device)
        rows = torch.arange(len(prompts), device=device)
        running = torch.ones_like(rows, dtype=torch.bool)
        for t in range(limit):
            drawn, drawn_logprobs = self._draw(logits, sampling, generator)
            tokens[rows, t], logprobs[rows, t] = drawn, drawn_logprobs
            if t + 1 == limit:
                break
            decoder.append(drawn)
            running &= (drawn[:, None] != stop_ids).all(1)
            if (t + 1) % self._check_every == 0 and len(left := running.nonzero()[:, 0]) < len(
                rows
            ):
                if len(left) == 0:
                    break
                decoder.keep(left)
                rows, running = rows[left], running[left]
            logits = decoder.next_logits()

        if not logprobs.isfinite().all():  # where a check would stall, ops.sample gives NaN
            raise DivergedError(self._weight_version, "logits")
        results = zip(prompts, tokens.tolist(), logprobs.tolist(), strict=True)
        return [self._sample(*result, sampling.stop_ids) for result in results]

    def _draw(
        self, logits: Tensor, sampling: Sampling, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        try:
            return ops.sample(
                logits,
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                generator=generator,
            )
        except ValueError as error:
            if logits.amax(1).isfinite().all():
                raise
            raise DivergedError(self._weight_version, "logits") from error

    def _sample(
        self, prompt: Segment, ids: list[int], logprobs: list[float], stop_ids: frozenset[int]
    ) -> Sample:
        end = next((t + 1 for t, token in enumerate(ids) if token in stop_ids), None)
        leaf = Segment(ids[:end], prompt, logprobs[:end])
        return Sample(leaf, "length" if end is None else "stop", self._weight_version)


class _Decoder:
    """A batch of growing sequences, and the model's cache of them."""

    def __init__(self, policy: Policy, mode: _Mode, prompts: list[list[int]]) -> None:
        self._model, self._mode = policy.model, mode
        width = max(map(len, prompts))
        # The mask hides the padding, so any token will do, and no pad id is needed.
        padded = [ids[:1] * (width - len(ids)) + ids for ids in prompts]
        mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
        self._uncached = torch.tensor(padded, device=policy.device)
        self._mask = torch.tensor(mask, device=policy.device)
        self._cache: Any = None

    def next_logits(self) -> Tensor:
        """`[B, V]`, for the token after each sequence."""
        mode, inputs = self._mode, {}
        if mode.padding or mode.cache is None:
            inputs["attention_mask"] = self._mask
        if mode.padding and "position_ids" in mode.keywords:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -self._uncached.shape[1] :]
        if mode.cache is not None:
            inputs[mode.cache] = self._cache
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in mode.keywords else {}
        output = self._model(
            input_ids=self._uncached,
            use_cache=mode.cache is not None,
            return_dict=True,
            **inputs,
            **last_only,
        )
        if mode.cache is not None:
            self._cache, self._uncached = getattr(output, mode.cache), self._uncached[:, :0]
        return output.logits[:, -1]

    def append(self, tokens: Tensor) -> None:
        self._uncached = torch.cat([self._uncached, tokens[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""
        self._uncached, self._mask = self._uncached[rows], self._mask[rows]
        if self._mode.cache is not None:
            self._cache.reorder_cache(rows)


def _fastest_exact_mode(policy: Policy) -> _Mode:
    """Some models ignore the mask or keep state outside their cache, and none of them says so."""
    model = policy.model
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    keywords = frozenset(inspect.signature(inner.forward).parameters)
    uncached = _Mode(keywords, cache=None, padding=False)
    if cache := next((name for name in _CACHE_KEYWORDS if name in keywords), None):
        for padding in (True, False):
            if _is_exact(policy, mode := _Mode(keywords, cache, padding), uncached):
                return mode
    _log.warning("%s has no cache that can be batched; sampling will be slow", type(inner).__name__)
    return uncached


@torch.no_grad()
def _is_exact(policy: Policy, mode: _Mode, plain: _Mode) -> bool:
    """Prefill, repeat, decode, drop a row and decode again, against each sequence run alone."""
    ids = policy.probe_ids(3, 7)
    prompts = [ids[0, :5].tolist(), ids[1, : 2 if mode.padding else 5].tolist()]
    alone = [prompts[0] + ids[0, 5:].tolist(), prompts[1] + ids[2, 5:].tolist()]
    expected = torch.cat([_Decoder(policy, plain, [row]).next_logits() for row in alone])
    try:
        decoder = _Decoder(policy, mode, prompts)
        decoder.next_logits()
        decoder.keep(torch.tensor([0, 1, 1], device=policy.device))
        decoder.append(ids[:, 5])
        decoder.next_logits()
        decoder.append(ids[:, 6])
        decoder.keep(torch.tensor([0, 2], device=policy.device))
        return agree(decoder.next_logits(), expected)
    except PROBE_FAILURES:
        return False
