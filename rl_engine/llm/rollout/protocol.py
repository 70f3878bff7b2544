"""The interface of a rollout engine: prompts' ids go in, and samples with log-probs come out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Protocol

from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample, Segment
from rl_engine.runs.seeds import derive_seed

ReplyFunction = Callable[[Mapping[int, Sample]], list[list[int] | None]]
"""Answers the samples whose turn has ended, given by their indices in the rollout's result.

For each, it returns the tokens that precede the next turn, or None to end the sample. Those tokens
leave room for at least one more under `max_new_tokens`.
"""


Progress = Callable[[Mapping[int, Sample]], None]
"""Takes the samples that have ended since its last call, by their indices in the rollout's result.

It is called between tokens, often with none, and if possible while the device has work to do. The
last samples to end may be left out.
"""


class Rollout(Protocol):
    """An engine that samples completions from the policy."""

    def sync(self, weight_version: int) -> None:
        """Sample from the policy's current weights from now on, as version `weight_version`."""

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
    ) -> list[Sample]:
        """Return the completions of the first prompt, then those of the second, and so on.

        A completion that stops keeps its last token: the stop id, or the one that completes a stop
        string. Its log-probs are those at the temperature, before any filter. No random state is
        used but `seed`.

        A prompt stands for the whole path from its root. With `reply`, every turn is handed to it
        once, and a sample goes on until it is ended there.
        `generate_turns` adds that to any engine.
        """


class SteppedRollout(ABC):
    """A `Rollout` that takes each step on the caller's thread, so that the caller can take part."""

    @abstractmethod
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
        """Do what `Rollout.generate` does. The further arguments change no token's random number.

        `expected` is how long each prompt's completions are likely to run. An engine that refills
        its batch starts the longest first, so that it does not end on a few long rows.
        """


def generate_guided(
    rollout: Rollout,
    prompts: Sequence[Segment],
    sampling: SamplingParams,
    seed: int,
    reply: ReplyFunction | None = None,
    *,
    expected: Sequence[float] | None = None,
    progress: Progress | None = None,
) -> list[Sample]:
    """Call any engine, with `expected` and `progress` if it is a `SteppedRollout`."""
    if not isinstance(rollout, SteppedRollout):
        return rollout.generate(prompts, sampling, seed, reply)
    return rollout.generate(prompts, sampling, seed, reply, expected=expected, progress=progress)


def generate_turns(
    generate: Callable[[Sequence[Segment], SamplingParams, int], list[Sample]],
    prompts: Sequence[Segment],
    sampling: SamplingParams,
    seed: int,
    reply: ReplyFunction,
) -> list[Sample]:
    """Implement `Rollout.generate` with a `reply`, for an engine that samples only single turns.

    Each round of sampling continues from all the ids so far.
    """
    samples = generate(prompts, sampling, seed)
    latest, single = dict(enumerate(samples)), replace(sampling, completions=1)
    for turn in count(1):
        answers = zip(latest, reply(latest), strict=True)
        contexts = {i: Segment(ids, latest[i].leaf) for i, ids in answers if ids is not None}
        if not contexts:
            break
        turns = generate(list(contexts.values()), single, derive_seed(seed, "turn", turn))
        latest = dict(zip(contexts, turns, strict=True))
        for i, sample in latest.items():
            samples[i] = sample
    return samples
