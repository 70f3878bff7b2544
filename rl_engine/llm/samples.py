"""Samples as trees of segments, so that completions share their prompt, and a step's experience."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from rl_engine.errors import UserError


@dataclass(frozen=True, eq=False)
class Media:
    """The images of a prompt, as the model's processor prepared them."""

    key: str
    """A hash of the images. Prompts share tokens only if they have the same one."""
    inputs: Mapping[str, Tensor]
    """What the processor gave for this prompt alone, on the host, but for its ids and its mask."""


def is_per_token(name: str) -> bool:
    """Return whether this one of `Media.inputs` is `[1, tokens]`, a value for each of the ids."""
    return name.endswith("token_type_ids")


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens that follows its parent's. Siblings share the very same parent object."""

    ids: list[int]
    parent: "Segment | None" = None
    logprobs: list[float] | None = None
    """The sampler's log-probs if these tokens are trained on (NaN if none drew them), else None."""
    media: Media | None = None
    """The images that its placeholder tokens stand for. Only a root has any."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt and one completion: the path from a root segment to a leaf."""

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
        """For each of `ids`, whether it is trained on."""
        return [segment.logprobs is not None for segment in self.segments for _ in segment.ids]

    @cached_property
    def logprobs(self) -> list[float]:
        """The sampler's log-prob of each trained token."""
        return [logprob for segment in self.segments for logprob in segment.logprobs or ()]

    @property
    def prompt_ids(self) -> list[int]:
        return self.segments[0].ids

    @property
    def media(self) -> Media | None:
        return self.segments[0].media

    @property
    def completion_ids(self) -> list[int]:
        return self.ids[len(self.prompt_ids) :]

    def with_prompt_of(self, other: "Sample") -> "Sample":
        """Return a sample that has this one's completion after the prompt of `other`."""
        leaf = other.segments[other._prompt_segments - 1]
        for segment in self.segments[self._prompt_segments :]:
            leaf = Segment(segment.ids, leaf, segment.logprobs)
        return Sample(leaf, self.finish_reason, self.weight_version)

    @property
    def _prompt_segments(self) -> int:
        return next(i for i, segment in enumerate(self.segments) if segment.logprobs is not None)


class TokenLayout:
    """Converts between a value for each of B samples and one for each of their N trained tokens."""

    samples: list[Sample]

    @property
    def lengths(self) -> Tensor:
        """`[B]`, on the host: how many trained tokens each sample has."""
        return torch.tensor([len(sample.logprobs) for sample in self.samples])

    def sum(self, values: Tensor) -> Tensor:
        """Add up `values [N]` over each sample's tokens, giving `[B]`."""
        lengths = [len(sample.logprobs) for sample in self.samples]
        if not isinstance(values, Tensor) or values.shape[:1] != (sum(lengths),):
            raise _misfit("sum() and mean() take", f"{sum(lengths)} trained tokens", values)
        parts = values.split(lengths)
        return torch.stack([part.sum() for part in parts])

    def mean(self, values: Tensor) -> Tensor:
        """Average `values [N]` over each sample's tokens, giving `[B]`."""
        return self.sum(values) / self.lengths.to(values.device)

    def repeat(self, values: Tensor) -> Tensor:
        """Repeat each of the B `values` for each of its sample's tokens, giving `[N]`."""
        if not isinstance(values, Tensor) or values.numel() != len(self.samples):
            raise _misfit("repeat() takes", f"{len(self.samples)} samples", values)
        return values.flatten().repeat_interleave(self.lengths.to(values.device))


def _misfit(subject: str, units: str, values: Any) -> UserError:
    got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
    if isinstance(values, tuple):
        got += ". policy.logprobs gives a pair, so write `logprobs, _ = policy.logprobs(batch)`"
    return UserError(f"{subject} a tensor with a value for each of the {units}; got {got}")


@dataclass(frozen=True)
class Experience(TokenLayout):
    """The samples that a step learns from, with their rewards and their rows of the data."""

    samples: list[Sample]
    rewards: Tensor
    """`[prompts, completions]` in fp64 on the host, in the order of `samples`. NaN is unscored.
    It is empty if the completions come from the data."""
    metrics: dict[str, Any]
    seconds: dict[str, float]
    """The time that each phase took."""
    records: list[dict[str, Any]]
    """The samples as lines of `samples.jsonl`."""
    token_rewards: list[list[float]] | None = None
    """Each sample's reward, spread over the tokens that it chose. None if all are at the end."""
    rows: Sequence[Mapping[str, Any]] = ()
    """The rows of the data, in order."""
    row_sizes: Sequence[int] = ()
    """How many samples each row gave."""

    def column(self, name: str) -> list[Any]:
        """Return each sample's value in a column of the data. Every row must have one.

        A pair's value comes twice, and a group's once for each completion.
        """
        for row in self.rows:
            if row.get(name) is None:
                present = [column for column, value in row.items() if value is not None]
                raise UserError(
                    f"the objective reads the column {name!r}, but a row of the data has no value "
                    f"for it. That row has {present!r:.200}"
                )
        sized = zip(self.rows, self.row_sizes, strict=True)
        return [row[name] for row, size in sized for _ in range(size)]


def by_prompt(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Group the samples that share a prompt."""
    groups: dict[Segment, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.segments[0], []).append(sample)
    return list(groups.values())


def to_state(samples: Sequence[Sample], *, pixels: bool = True) -> dict[str, Any]:
    """Convert samples to plain values. A shared segment is stored once, ahead of its children.

    Images are stored as tensors. Without `pixels` there are none, so the reader must have them.
    """
    segments = dict.fromkeys(segment for sample in samples for segment in sample.segments)
    index = {segment: i for i, segment in enumerate(segments)}
    state: dict[str, Any] = {
        "segments": [(s.ids, index[s.parent] if s.parent else None, s.logprobs) for s in segments],
        "samples": [(index[s.leaf], s.finish_reason, s.weight_version) for s in samples],
    }
    if media := [(index[s], s.media) for s in segments if s.media]:
        state["media"] = [(i, x.key, dict(x.inputs) if pixels else _marks(x)) for i, x in media]
    return state


def _marks(media: Media) -> dict[str, Any]:
    return {name: x.tolist() for name, x in media.inputs.items() if is_per_token(name)}


def from_state(state: Mapping[str, Any], known: Iterable[Media] = ()) -> list[Sample]:
    """Rebuild samples. `known` has their images, if they were stored without pixels."""
    by_key, media = {x.key: x for x in known}, {}
    for i, key, stored in state.get("media", ()):
        inputs = {name: torch.as_tensor(x) for name, x in stored.items()}
        if (same := by_key.get(key)) is None:
            media[i] = Media(key, inputs)
        else:  # The same object keeps what the model has computed for it.
            media[i] = same if _marks(same) == stored else Media(key, {**same.inputs, **inputs})
    segments: list[Segment] = []
    for i, (ids, parent, logprobs) in enumerate(state["segments"]):
        above = None if parent is None else segments[parent]
        segments.append(Segment(ids, above, logprobs, media.get(i)))
    return [Sample(segments[leaf], reason, version) for leaf, reason, version in state["samples"]]
