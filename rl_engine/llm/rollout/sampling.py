"""The sampling parameters, the stopping rules, and the call of the sampling kernel.

A setting such as `temperature` goes from the run's config into `SamplingParams.from_config`, and
from there `SamplingParams.filters` passes it to `ops.sample`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.model.policy import DivergedError
from rl_engine.llm.samples import Sample, Segment
from rl_engine.ops.sampling import uniform_dtype
from rl_engine.ops.upload import upload
from rl_engine.runs.seeds import derive_seed

# Asking a GPU which rows have finished stalls it, so they run on for a few tokens.
_CPU_BURST, _GPU_BURST = 1, 8
_PART_OF_A_CHARACTER = "\ufffd"


def burst_length(device: torch.device) -> int:
    """Return the most tokens that a row draws before the host has seen any of them."""
    return _CPU_BURST if device.type == "cpu" else _GPU_BURST


class StopStrings:
    """Finds stop strings in a growing completion, without decoding all of it for every token."""

    def __init__(self, strings: Sequence[str], decode: Callable[[list[int]], str]) -> None:
        self.strings, self._decode = tuple(strings), decode
        self._endings = {string[-1] for string in strings} | {_PART_OF_A_CHARACTER}
        # A token with any text has at least one byte, and a tokenizer may strip the first token's.
        self._tail_tokens = max((len(string.encode()) for string in strings), default=0) + 1
        # Decode the token twice, since the space that begins a word shows only after another token.
        self._text = cache(lambda token: decode([token, token]))

    def __bool__(self) -> bool:
        return bool(self.strings)

    def completed(self, ids: list[int]) -> bool:
        """Return whether the last of `ids` completes a stop string. No earlier one may have."""
        if self._endings.isdisjoint(self._text(ids[-1])):
            return False
        recent = list(islice(filter(self._text, reversed(ids)), self._tail_tokens))
        tail = self._decode(recent[::-1])
        # The tail is only a quick test. Cut inside a character or a word, it may decode
        # differently.
        return (_PART_OF_A_CHARACTER in tail or self._found_in(tail)) and self._found_in(
            self._decode(ids)
        )

    def _found_in(self, text: str) -> bool:
        return any(string in text for string in self.strings)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """All the settings that affect sampling. A model's own generation defaults are never used."""

    completions: int
    """How many to sample for each prompt."""
    max_new_tokens: int
    """The most tokens that may follow a sample's root segment, in all of its turns."""
    stop_ids: frozenset[int]
    stop_strings: StopStrings | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    keyed_draws: bool = True
    """Whether a token's random number depends only on the seed, its completion and its position.
    Otherwise the numbers come from one generator, in the order of the batches."""

    @classmethod
    def from_config(
        cls, config: RolloutConfig, stop_ids: Iterable[int], stop_strings: StopStrings | None = None
    ) -> "SamplingParams":
        """Take a run's settings for training. Evaluation replaces the temperature and the count."""
        return cls(
            completions=config.group_size,
            max_new_tokens=config.max_new_tokens,
            stop_ids=frozenset(stop_ids),
            stop_strings=stop_strings,
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
        )

    @property
    def filters(self) -> dict[str, Any]:
        """The settings that `ops.sample` takes."""
        return {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
        }


@dataclass(eq=False)
class Completion:
    """A completion that is being sampled.

    `ids`, `logprobs` and `finish_reason` are those of its current turn.
    """

    prompt: Segment
    context: list[int]
    """The ids from the root segment to the end of `prompt`."""
    max_tokens: int
    """The most tokens that may follow `context`."""
    parent: Segment
    """The segment that the current turn follows."""
    awaits_reply: bool = False
    """Whether a reply, and so another turn, may still follow the current turn."""
    earlier_tokens: int = 0
    """The number of tokens between `context` and the current turn."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    @classmethod
    def group(
        cls, prompt: Segment, sampling: SamplingParams, awaits_reply: bool = False
    ) -> list[Self]:
        """Make the empty completions of one prompt."""
        context, root = prompt.ids, prompt
        while root.parent is not None:
            root = root.parent
            context = root.ids + context
        max_tokens = sampling.max_new_tokens - (len(context) - len(root.ids))
        count = sampling.completions
        return [cls(prompt, context, max_tokens, prompt, awaits_reply) for _ in range(count)]

    @property
    def root(self) -> Segment:
        """The first segment of its sequence, which holds any images."""
        root = self.prompt
        while root.parent is not None:
            root = root.parent
        return root

    @property
    def length(self) -> int:
        """The number of tokens after `context`, in all turns."""
        return self.earlier_tokens + len(self.ids)

    def since(self, start: int) -> list[int]:
        """Return the tokens after `context`, in all turns, from the one at `start` on."""
        parts, segment, first = [self.ids], self.parent, self.earlier_tokens
        while first > start and segment.parent is not None:
            parts.append(segment.ids)
            segment, first = segment.parent, first - len(segment.ids)
        return [*chain(*reversed(parts))][start - first :]

    @property
    def done(self) -> bool:
        """Whether its last turn has ended."""
        return self.finish_reason is not None and not self.awaits_reply

    def append(
        self, token: int, logprob: float, sampling: SamplingParams, weight_version: int
    ) -> None:
        """Add a sampled token, and end the turn if a stopping rule says so."""
        if not math.isfinite(logprob):  # On a GPU, ops.sample gives NaN rather than wait to check.
            raise DivergedError(weight_version, "logits")
        self.ids.append(token)
        self.logprobs.append(logprob)
        strings = sampling.stop_strings
        if token in sampling.stop_ids or (strings and strings.completed(self.ids)):
            self.finish_reason = "stop"
        elif self.length >= self.max_tokens:
            self.finish_reason = "length"

    def next_turn(self, last: Segment, given: list[int]) -> None:
        """Begin another turn, which follows the current turn `last` and the `given` tokens."""
        self.parent, self.earlier_tokens = Segment(given, last), self.length + len(given)
        self.ids, self.logprobs, self.finish_reason = [], [], None

    def to_sample(self, weight_version: int) -> Sample:
        """Return the sample that ends with the current turn."""
        leaf = Segment(self.ids, self.parent, self.logprobs)
        return Sample(leaf, self.finish_reason or "length", weight_version)


class TokenSampler:
    """Makes the random numbers of one rollout, and gives the tokens drawn to their completions.

    `begin`, `draw` and `deliver` draw a burst from given logits. The packed engine's decoding step
    draws for itself, between `uniforms` and `append`.

    Attributes:
        burst: the most tokens that a row draws before the host has seen any of them.
    """

    def __init__(
        self,
        completions: Iterable[Completion],
        sampling: SamplingParams,
        seed: int,
        device: torch.device,
        weight_version: int,
    ) -> None:
        self.sampling, self._device, self._weight_version = sampling, device, weight_version
        self._keys = {row: derive_seed(seed, i) for i, row in enumerate(completions)}
        self._generator = (
            None if sampling.keyed_draws else torch.Generator(device).manual_seed(seed)
        )
        self.burst = burst_length(device)
        self._rows: Sequence[Completion] = ()
        self._uniforms: Tensor | None = None
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._ended: list[Completion] = []

    def uniforms(self, rows: Sequence[Completion], steps: int, unseen: int = 0) -> Tensor | None:
        """Return the random numbers `[steps, R]` of the rows' next tokens, or None if greedy.

        Each row has drawn `unseen` tokens that it has not been given yet.
        """
        if not self.sampling.temperature:
            return None
        device, dtype = self._device, uniform_dtype(self._device)
        if generator := self._generator:
            draw = partial(torch.rand, len(rows), dtype=dtype, device=device, generator=generator)
            return torch.stack([draw() for _ in range(steps)])
        counters = np.array([self._keys[row] + row.length for row in rows], np.uint64)
        ahead = np.arange(unseen, unseen + steps, dtype=np.uint64)
        return upload(_uniforms(counters + ahead[:, None]).to(dtype), device)

    def append(
        self, rows: Sequence[Completion], tokens: list[list[int]], logprobs: list[list[float]]
    ) -> None:
        """Give each row its tokens of a burst, until it stops."""
        sampling, version = self.sampling, self._weight_version
        for row, own_tokens, own_logprobs in zip(rows, tokens, logprobs, strict=True):
            if not row.finish_reason:
                for i, token in enumerate(own_tokens):
                    row.append(token, own_logprobs[i], sampling, version)
                    if row.finish_reason:
                        self._ended.append(row)
                        break

    def take_done(self) -> list[Completion]:
        """Return the completions whose last turn has ended since the previous call."""
        ended = dict.fromkeys(self._ended)
        self._ended = [row for row in ended if row.finish_reason and row.awaits_reply]
        return [row for row in ended if row.done]

    def begin(self, rows: Sequence[Completion], most: int) -> int:
        """Begin a burst for these R rows, and return how many tokens to draw before `deliver`.

        That is at most `most`, and takes no row past its limit.
        """
        steps = min(most, self.burst)
        if steps > 1:
            steps = min(steps, *(row.max_tokens - row.length for row in rows))
        self._rows, self._pending, self._uniforms = rows, [], self.uniforms(rows, steps)
        return steps

    def draw(self, logits: Tensor) -> Tensor:
        """Draw a token for each row of `logits` `[R, V]`, without waiting for the device."""
        uniforms = None if self._uniforms is None else self._uniforms[len(self._pending)]
        try:
            drawn = ops.sample(logits, uniforms=uniforms, **self.sampling.filters)
        except ValueError as error:
            if logits.amax(1).isfinite().all():
                raise
            raise DivergedError(self._weight_version, "logits") from error
        self._pending.append(drawn)
        return drawn.tokens

    def deliver(self) -> None:
        """Append the tokens of this burst to its rows, until each one stops."""
        tokens, logprobs = (torch.stack(x, 1).tolist() for x in zip(*self._pending, strict=True))
        self.append(self._rows, tokens, logprobs)


def _uniforms(counters: np.ndarray) -> Tensor:
    """Return the SplitMix64 generator's output at each counter, as 53 bits in `[0, 1)`."""
    x = counters * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)
