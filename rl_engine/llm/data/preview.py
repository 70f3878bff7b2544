"""Encode rows ahead of their turn, to check them and to plan memory for them.

Running a processor takes up to a second for each image. So of the rows with images only the text
is encoded, and the processor runs on the few that its own formula says are the longest.
"""

import bisect
from collections.abc import Iterable
from typing import Any, Protocol

from rl_engine.llm.data.cells import located
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.data.image_files import Facts
from rl_engine.llm.data.image_tokens import ImageExpander

_LONGEST = 3


class Encoder(Protocol):
    """A `Codec`, or `Demonstrations`."""

    images: ImageExpander | None

    def encode(self, data: PromptSet, index: int, *, pixels: bool = True) -> Any: ...

    def encode_all(self, data: PromptSet, indices: Iterable[int]) -> list[Any]: ...

    def text_length(self, data: PromptSet, index: int) -> int:
        """Check a row, and count its tokens before any image is expanded."""


def preview(encoder: Encoder, data: PromptSet, indices: list[int], count: int) -> list[Any]:
    """Encode these rows, leaving out any that are skipped.

    Those with images are all stood for by the longest, at most `count` times and without pixels.
    """
    facts = data.images.facts if data.images else {}
    rows = encoder.encode_all(data, (index for index in indices if index not in facts))
    lengths = {index: encoder.text_length(data, index) for index in indices if index in facts}
    if lengths and (longest := _longest(encoder, data, lengths)):
        rows += [longest] * min(count, len(lengths))
    return rows


def with_unusual_images(encoder: Encoder, data: PromptSet, indices: list[int]) -> list[int]:
    """Check what is quick to check in all rows, and add the one with the largest images."""
    if data.images is None:
        return indices
    images, facts = encoder.images, data.images.facts
    assert images is not None
    for index in data.images.in_text:
        with located(data.where(index)):
            images.check_count(data[index]["prompt"], len(facts[index]), is_chat=False)
    largest = max(facts, key=lambda index: _size(images, facts[index]))
    # If the formula fails for a size, the processor says why. The thinnest is likeliest to fail.
    unknown = [(x, index) for index in facts for x in facts[index] if images.estimate(x) is None]
    if unknown:
        _, index = max(unknown, key=lambda pair: _thinness(pair[0]))
        encoder.encode(data, index, pixels=False)
    return indices if largest in indices else [*indices, largest]


def _longest(encoder: Encoder, data: PromptSet, text_lengths: dict[int, int]) -> Any:
    """Encode the longest of these rows that is not skipped, or return None if all are."""
    assert encoder.images is not None
    assert data.images is not None
    by_size: dict[tuple[int, int], int] = {}
    for index, length in text_lengths.items():
        tokens, area = _size(encoder.images, data.images.facts[index])
        by_size.setdefault((length + tokens, area), index)
    ordered, encoded = [by_size[size] for size in sorted(by_size)], {}

    def is_skipped(index: int) -> bool:
        if index not in encoded:
            encoded[index] = encoder.encode(data, index, pixels=False)
        return encoded[index] is None

    if all([is_skipped(index) for index in reversed(ordered[-_LONGEST:])]):
        bisect.bisect_left(ordered, True, key=is_skipped)
    return max(filter(None, encoded.values()), key=tokens_of, default=None)


def _size(images: ImageExpander, facts: Iterable[Facts]) -> tuple[int, int]:
    """Return the estimated tokens of a row's images, and the pixels of those with no estimate."""
    estimates = [(images.estimate(x), x.height * x.width) for x in facts]
    return sum(n or 0 for n, _ in estimates), sum(area for n, area in estimates if n is None)


def _thinness(image: Facts) -> float:
    return max(image.height / image.width, image.width / image.height)


def tokens_of(row: Any) -> int:
    """Count the tokens of an encoded row."""
    return sum(len(x.ids) for x in row) if isinstance(row, list) else len(row.segment.ids)
