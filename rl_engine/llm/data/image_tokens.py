"""Expand a prompt's image placeholders with the model's processor, and prepare its pixels."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template.escaping import CUT
from rl_engine.llm.data.chat_template.rendering import IMAGE, NEXT_PART, Message
from rl_engine.llm.data.chat_template.template import ChatTemplate
from rl_engine.llm.data.image_files import Facts
from rl_engine.llm.data.image_settings import chosen_options
from rl_engine.llm.data.images import RowImages, counted
from rl_engine.llm.samples import Media, Segment, is_per_token

_log = logging.getLogger(__name__)
_NAMES_A_MEDIA_TOKEN = re.compile(r"(image|video|audio|vision|[be]o[ia]).*_(token|tag)$")


@dataclass(frozen=True)
class Expansion:
    """A prompt's ids with one placeholder for each image, and what the processor made of them."""

    plain: list[int]
    segment: Segment
    placeholder: int

    def apply(self, ids: list[int]) -> Segment | None:
        """Expand the same images in other ids, which needs no second pass over their pixels.

        Return None if the ids differ from `plain` between the images or next to them. Tokens there
        may merge with what an image expands to.
        """
        plain, full, media = self.plain, self.segment.ids, self.segment.media
        if ids == plain:
            return self.segment
        places = [i for i, token in enumerate(plain) if token == self.placeholder]
        if not places or ids.count(self.placeholder) != len(places):
            return None
        head = max(min(common_length(plain, full), places[0]) - 1, 0)
        tail = min(common_length(plain[::-1], full[::-1]), len(plain) - places[-1] - 1) - 1
        start = ids.index(self.placeholder) - (places[0] - head)
        end = start + len(plain) - tail - head
        if tail < 0 or start < 0 or ids[start:end] != plain[head : len(plain) - tail]:
            return None
        middle, padding = slice(head, len(full) - tail), (start, len(ids) - end)
        assert media is not None
        inputs = {
            name: torch.nn.functional.pad(x[:, middle], padding) if is_per_token(name) else x
            for name, x in media.inputs.items()
        }
        return Segment(ids[:start] + full[middle] + ids[end:], media=Media(media.key, inputs))


class ImageExpander:
    """Turns rendered prompts and their images into root segments."""

    def __init__(self, processor: Any, template: ChatTemplate, model_config: Any) -> None:
        self._processor, self._template, tokenizer = processor, template, template.tokenizer
        if getattr(processor, "image_token", None) is None:
            raise UserError(
                f"{type(processor).__name__} has no token that stands for an image, so this model "
                "cannot be trained on images"
            )
        self._placeholder = str(processor.image_token)
        self._image_id = getattr(model_config, "image_token_id", None)
        named = [*tokenizer.special_tokens_map.items(), *vars(processor).items()]
        tokens = {str(x) for name, x in named if _NAMES_A_MEDIA_TOKEN.search(name)}
        self._media_tokens = sorted(tokens & tokenizer.get_added_vocab().keys())
        self._options = chosen_options(processor)
        self._estimates: dict[tuple[int, int], int | None] = {}
        self._warned = False

    def flattened(self, chat: Sequence[Message]) -> list[Message]:
        """Return messages whose content is text, with marks for their images.

        Text that spells one of the processor's tokens is escaped, so that it stays text.
        """

        def text(part: Mapping[str, Any]) -> str:
            return IMAGE if part["type"] == "image" else self.escaped(part["text"])

        def content(given: Any) -> Any:
            if isinstance(given, list):
                return NEXT_PART.join(map(text, given))
            return given and self.escaped(given)

        return [{**message, "content": content(message["content"])} for message in chat]

    def escaped(self, text: str) -> str:
        if self._placeholder in text and not self._warned:
            self._warned = True
            _log.warning(
                "the data spells %s in its text, where it stays text. To place an image, use a "
                '{"type": "image"} part',
                self._placeholder,
            )
        return self._template.escaper.escape_only(text, self._media_tokens)

    def check_count(self, text: str, images: int, *, is_chat: bool) -> None:
        """Raise unless a rendered prompt has one placeholder for each image."""
        if (places := text.count(self._placeholder)) == images:
            return
        if is_chat:
            raise UserError(
                f"the prompt has {counted(images)}, but the chat template writes {places} "
                f"{self._placeholder}. It may show images only in a user's message, or not at all"
            )
        raise UserError(
            f"the row has {counted(images)}, but its prompt is plain text with {places} "
            f"{self._placeholder} placeholders. Pass --chat (chat=True) to make it a user's "
            "message that opens with the images, or write one placeholder for each"
        )

    def expand(self, text: str, images: RowImages, *, is_chat: bool, pixels: bool) -> Expansion:
        """Run the processor on a rendered prompt. Without `pixels`, only their shapes are kept."""
        template, tokenizer = self._template, self._template.tokenizer
        plain = template.encode_prompt(text) if is_chat else template.encode_text(text)
        # The processor takes whole texts, so an end token holds each escaped token apart.
        pieces, end = text.split(CUT), tokenizer.eos_token
        pictures = images.read()
        try:
            inputs = self._processor(
                text=[end.join(pieces) if len(pieces) > 1 else text],
                images=[pictures],
                add_special_tokens=plain != template.encode(text),
                return_tensors="pt",
                **self._options,
            )
        except Exception as error:  # each model's processor has its own
            sizes = ", ".join(f"{x.width} by {x.height}" for x in images.facts)
            raise UserError(
                f"the model's processor refused the row's images ({sizes:.100} pixels): "
                f"{error!s:.300}"
            ) from error
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        ends = [i for i, token in enumerate(ids) if token == tokenizer.eos_token_id]
        numbers = itertools.accumulate(piece.count(end) + 1 for piece in pieces[:-1])
        added = {ends[number - 1] for number in numbers}
        kept = [i for i in range(len(ids)) if i not in added]
        if self._image_id is not None and self._image_id not in ids:
            raise UserError(
                f"the processor gives no token {self._image_id}, which stands for an image in "
                "this model. Is it this model's processor?"
            )
        if ids[-1] == self._image_id:
            raise UserError("the prompt ends with an image. Add some text after it")

        def shaped(name: str, x: Tensor) -> Tensor:
            if is_per_token(name):
                return x[:, kept]
            is_large = x.is_floating_point() or name.startswith("pixel")
            return x.to("meta") if is_large and not pixels else x

        own = {name: shaped(name, x) for name, x in inputs.items() if isinstance(x, Tensor)}
        segment = Segment([ids[i] for i in kept], media=Media(images.key, own))
        return Expansion(plain, segment, tokenizer.convert_tokens_to_ids(self._placeholder))

    def estimate(self, image: Facts) -> int | None:
        """Return about how many tokens an image takes, or None if the processor cannot say."""
        if (size := (image.height, image.width)) not in self._estimates:
            try:
                found = self._processor._get_num_multimodal_tokens(image_sizes=[size])
                self._estimates[size] = int(found.num_image_tokens[0])
            except Exception:  # It has no such formula, or refuses this size.
                self._estimates[size] = None
        return self._estimates[size]


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the prefix that two sequences share."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
