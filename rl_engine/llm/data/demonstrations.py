"""Tokenise rows that hold their own completions into samples, for methods such as SFT and DPO."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.cells import located
from rl_engine.llm.data.chat_template.rendering import IMAGE
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.data.image_tokens import Expansion, common_length
from rl_engine.llm.data.images import RowImages
from rl_engine.llm.data.prompts import Codec
from rl_engine.llm.samples import Sample, Segment

# The keys with which OpenAI's, Axolotl's and ms-swift's data keep a message from being trained on.
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_TEXTS = ("prompt", "completion", "messages", "text")
_PAIR = ("prompt", "chosen", "rejected")


class _Sequence(NamedTuple):
    """Token ids, and for each whether it is trained on."""

    ids: list[int]
    trained: list[bool]
    prompt: str
    """A rendered prompt that it begins with, and that has all of its images."""
    images: int


class Example(list[Sample]):
    """The samples that one row of the data gives. `row` is that row."""

    def __init__(self, samples: Iterable[Sample], row: dict[str, Any]) -> None:
        super().__init__(samples)
        self.row = row


class Demonstrations:
    """Encodes rows as `Example`s, in place of a `Codec`. A pair's chosen side comes first.

    Text is tokenised whole, as it would be in pre-training, so a token that spans the end of the
    prompt is trained on. No sampler made these tokens, and their log-probs are NaN.
    """

    def __init__(self, codec: Codec, config: TrainerConfig, *, pairs: bool) -> None:
        self._codec, self._pairs, self._max_prompt_tokens = codec, pairs, config.max_prompt_tokens
        max_tokens = getattr(config, "max_tokens", None)
        limits = [(max_tokens, "--max-tokens"), (codec.context, "the model's context")]
        self._limit = min(((n, cause) for n, cause in limits if n), default=None)
        self._template, self.images = codec.template, codec.images
        self._stops = frozenset(self._template.stop_ids())

    def encode(self, data: PromptSet, index: int, *, pixels: bool = True) -> Example | None:
        """Encode a row. Return None if it is too long and the user chose to skip such rows.

        Without `pixels`, its images are only shapes.
        """
        row, where = data[index], data.where(index)
        with located(where):
            sequences, images = self._checked_sequences(data, index, row)
            if images is None:
                samples = _samples(sequences)
            else:
                is_chat = not isinstance(row.get("prompt"), str)
                samples = self._with_images(sequences, images, is_chat=is_chat, pixels=pixels)
            row = data.images.for_user(row) if pixels and data.images else row
        for sample in samples:
            ids = [token for segment in sample.segments for token in segment.ids]
            given = itertools.takewhile(lambda segment: segment.logprobs is None, sample.segments)
            self._codec.check_ids(ids, where)
            if problem := self._length_problem(len(ids), sum(len(x.ids) for x in given)):
                self._codec.too_long(where, problem)
                return None
        return Example(samples, row)

    def encode_all(self, data: PromptSet, indices: Iterable[int]) -> list[Example]:
        """Encode these rows, leaving out any that are skipped."""
        return [example for index in indices if (example := self.encode(data, index))]

    def text_length(self, data: PromptSet, index: int) -> int:
        """Check a row, and count its tokens before any image is expanded."""
        with located(data.where(index)):
            return max(len(x.ids) for x in self._checked_sequences(data, index, data[index])[0])

    def _checked_sequences(
        self, data: PromptSet, index: int, row: dict[str, Any]
    ) -> tuple[list[_Sequence], RowImages | None]:
        shown, images = self._codec.shown(data, index, row, _PAIR if self._pairs else _TEXTS)
        sequences = self._sequences(shown, len(images or ()))
        for sequence in sequences:
            sequence.trained[0] = False  # Nothing predicts it.
            if not any(sequence.trained):
                raise UserError("there is no token to train on")
        return sequences, images

    def _with_images(
        self, sequences: list[_Sequence], images: RowImages, *, is_chat: bool, pixels: bool
    ) -> list[Sample]:
        """Turn sequences into samples. Those that see the same images share one root."""

        @functools.cache
        def expand(prompt: str, count: int) -> Expansion:
            assert self.images is not None
            return self.images.expand(prompt, images.first(count), is_chat=is_chat, pixels=pixels)

        samples: list[Sample] = []
        for count, group in itertools.groupby(sequences, lambda sequence: sequence.images):
            alike = list(group)
            samples += _expanded(alike, expand) if count else _samples(alike)
        return samples

    def _length_problem(self, tokens: int, prompt: int) -> str | None:
        if self._limit and tokens > self._limit[0]:
            limit, cause = self._limit
            return f"the row is too long, {tokens} tokens where {cause} allows {limit}"
        if (limit := self._max_prompt_tokens or prompt) < prompt:
            cause = f"--max-prompt-tokens allows {limit}"
            return f"the prompt is too long, {prompt} tokens where {cause}"
        return None

    def _sequences(self, row: dict[str, Any], images: int) -> list[_Sequence]:
        if self._pairs:
            sides = [self._mark(row, row["prompt"], row[side], images) for side in _PAIR[1:]]
            if any(len(side) != 1 for side in sides):
                raise UserError(
                    "the chat template rewrites earlier turns, so chosen and rejected must each "
                    "be one assistant's message"
                )
            sequences = [side[0] for side in sides]
            if isinstance(row["prompt"], str):
                _start_together(sequences)
            return sequences
        if row.get("completion") is not None:
            return self._mark(row, row["prompt"], row["completion"], images)
        whole = row.get("messages") or row["text"]
        return self._mark(row, whole[:0], whole, images)

    def _mark(
        self, row: dict[str, Any], prompt: Any, completion: Any, images: int
    ) -> list[_Sequence]:
        """Tokenise a prompt with its completion, and mark the tokens to train on."""
        if isinstance(completion, str):
            return [self._mark_text(prompt, completion, images)]
        messages = [*prompt, *completion]
        sequences: list[_Sequence] = []
        # A turn is trained in the context that it would be sampled in. With most templates that is
        # a prefix of the whole chat; one that rewrites earlier turns needs a sequence for each.
        for i in reversed(range(len(prompt), len(messages))):
            if not _is_trained(messages[i]):
                continue
            if i == 0:
                raise UserError("the chat begins with the assistant, so nothing prompts it")
            ids, begin = self._template.answer(messages[: i + 1], row)
            text = self._template.renderer.render(messages[:i], row, "prompt") if images else ""
            seen = images and sum((m["content"] or "").count(IMAGE) for m in messages[:i])
            self._codec.check_images(text, seen, is_chat=True)
            ended = not self._stops.isdisjoint(ids[begin:])
            # Only a sequence's opening can have images, so one in a later turn starts another.
            alike = (s for s in sequences if s.images == seen)
            sequence = next((s for s in alike if s.ids[: len(ids)] == ids), None)
            if sequence is None:
                ids = ids if ended else self._with_eos(ids)
                sequences.append(sequence := _Sequence(ids, [False] * len(ids), text, seen))
            # GLM's template ends a turn only with the marker that opens the next.
            end = len(ids) + (0 if ended else self._template.end_length(sequence.ids, len(ids)))
            sequence.trained[begin:end] = [True] * (end - begin)
        if not sequences:
            raise UserError("there is no assistant's message to train on")
        return sequences

    def _mark_text(self, prompt: str, completion: str, images: int) -> _Sequence:
        template, text = self._template, prompt + completion
        self._codec.check_images(prompt, images, is_chat=False)
        if prompt:
            self._codec.note_plain_text(prompt)
        before, ids = template.encode_text(prompt), template.encode_text(text)
        # A template may follow the end of a turn with a line break.
        last = (template.encode(text.rstrip()) if text[-1:].isspace() else ids)[-1:]
        if self._stops.isdisjoint(last):
            ids = self._with_eos(ids)
        begin = min(common_length(before, ids), len(ids) - 1)
        return _Sequence(ids, [i >= begin for i in range(len(ids))], prompt, images)

    def _with_eos(self, ids: list[int]) -> list[int]:
        """Append the EOS token, without which the model would never learn to stop."""
        eos = self._codec.tokenizer.eos_token_id
        return ids if eos is None else [*ids, eos]


def _is_trained(message: dict[str, Any]) -> bool:
    if message["role"] != "assistant":
        return False
    marks = {key: message[key] for key in _WEIGHT_KEYS if message.get(key) is not None}
    for key, value in marks.items():
        if value not in (0, 1):
            raise UserError(f"a message's {key!r} must be 0 or 1; got {value!r:.60}")
    return all(marks.values())


def _start_together(sides: list[_Sequence]) -> None:
    """Start training both sides of a pair at the same token.

    A token may span the end of the prompt on one side only, and two log-probs are comparable only
    if they follow the same tokens.
    """
    begins = [side.trained.index(True) if any(side.trained) else 0 for side in sides]
    for side, begin in zip(sides, begins, strict=True):
        side.trained[min(begins) : begin] = [True] * (begin - min(begins))


def _opening(sequences: list[_Sequence]) -> list[int]:
    """Return the ids that all of the sequences begin with, before any is trained on."""
    first = sequences[0].ids
    return first[: min(min(common_length(first, s.ids), s.trained.index(True)) for s in sequences)]


def _expanded(sequences: list[_Sequence], expand: Callable[[str, int], Expansion]) -> list[Sample]:
    """Turn sequences with the same images into samples, under one root if that can hold them."""
    if root := expand(sequences[0].prompt, sequences[0].images).apply(_opening(sequences)):
        return _samples(sequences, root)
    if len(sequences) == 1:
        raise UserError("the prompt must not end where an image or its text joins the completion")
    return [sample for sequence in sequences for sample in _expanded([sequence], expand)]


def _samples(sequences: list[_Sequence], root: Segment | None = None) -> list[Sample]:
    """Turn sequences into samples that share their opening, for which `root` may stand."""
    shared, samples = len(opening := _opening(sequences)), []
    root = root or (Segment(opening) if opening else None)
    for ids, trained, *_ in sequences:
        leaf: Any = root
        pairs = zip(ids[shared:], trained[shared:], strict=True)
        for chosen, run in itertools.groupby(pairs, lambda pair: pair[1]):
            tokens = [token for token, _ in run]
            leaf = Segment(tokens, leaf, [math.nan] * len(tokens) if chosen else None)
        samples.append(Sample(leaf, "stop", 0))
    return samples
