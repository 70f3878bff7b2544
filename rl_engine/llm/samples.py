"""Sampled sequences as trees of segments: a prompt, and the completions that share it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens that follows its parent's. Siblings share the very same parent object."""

    ids: list[int]
    parent: "Segment | None" = None
    logprobs: list[float] | None = None
    """The sampler's, for tokens that the policy chose; None for tokens that it was given."""


@dataclass(frozen=True, eq=False)
class Sample:
    """The path from a prompt to one leaf."""

    leaf: Segment
    finish_reason: Literal["stop", "length"]
    weight_version: int
    """How many optimiser steps the weights that sampled it had taken."""

    @cached_property
    def segments(self) -> list[Segment]:
        path = [self.leaf]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return path[::-1]

    @cached_property
    def ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.ids]

    @cached_property
    def loss_mask(self) -> list[bool]:
        """For each of `ids`, whether the policy chose it."""
        return [segment.logprobs is not None for segment in self.segments for _ in segment.ids]

    @cached_property
    def logprobs(self) -> list[float]:
        """One for each true entry of `loss_mask`."""
        return [logprob for segment in self.segments for logprob in segment.logprobs or ()]

    @property
    def prompt_ids(self) -> list[int]:
        return self.segments[0].ids

    @property
    def completion_ids(self) -> list[int]:
        return self.ids[len(self.prompt_ids) :]


def by_prompt(samples: Iterable[Sample]) -> list[list[Sample]]:
    """The groups of samples that share a prompt."""
    groups: dict[Segment, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.segments[0], []).append(sample)
    return list(groups.values())


def to_state(samples: Sequence[Sample]) -> dict[str, Any]:
    """Plain values for a checkpoint. A shared segment is stored once, ahead of its children."""
    segments = dict.fromkeys(segment for sample in samples for segment in sample.segments)
    index = {segment: i for i, segment in enumerate(segments)}
    return {
        "segments": [(s.ids, index[s.parent] if s.parent else None, s.logprobs) for s in segments],
        "samples": [(index[s.leaf], s.finish_reason, s.weight_version) for s in samples],
    }


def from_state(state: Mapping[str, Any]) -> list[Sample]:
    segments: list[Segment] = []
    for ids, parent, logprobs in state["segments"]:
        segments.append(Segment(ids, None if parent is None else segments[parent], logprobs))
    return [Sample(segments[leaf], reason, version) for leaf, reason, version in state["samples"]]
