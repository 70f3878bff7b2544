"""Tokenise the rows of a data set as prompts, and take them in a run's order."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.cells import located
from rl_engine.llm.data.chat_template.escaping import CUT
from rl_engine.llm.data.chat_template.replies import Reply
from rl_engine.llm.data.chat_template.template import ChatTemplate
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.data.image_tokens import Expansion, ImageExpander
from rl_engine.llm.data.images import RowImages
from rl_engine.llm.data.preview import Encoder, preview, with_unusual_images
from rl_engine.llm.samples import Sample, Segment
from rl_engine.runs import printable
from rl_engine.runs.seeds import derive_seed

_log = logging.getLogger(__name__)
# Rows tokenised before the model loads. The rest are checked when their turn comes, so that a large
# file starts as quickly as a small one.
_CHECKED_AHEAD = 2000


@dataclass(frozen=True)
class Prompt:
    """A row of the data, with its prompt as text and as tokens."""

    row: dict[str, Any]
    text: str
    """The prompt as the model sees it, with the chat template applied."""
    segment: Segment
    chat: Any = None
    """In a run with images, the row's prompt as the template takes it."""
    images: RowImages | None = None
    expansion: Expansion | None = None


class Codec:
    """Turns rows into prompts that fit the model, and sampled ids into text.

    Attributes:
        template: the chat template, with the run's variables and tools.
        context: the longest sequence that the model declares, if it declares one.
        images: what expands images, if the run has any.

    Args:
        tools: the JSON schemas of the run's tools, for the chat template.
        processor: the model's, if the run has images.
    """

    def __init__(
        self,
        tokenizer: Any,
        model_config: Any,
        config: TrainerConfig,
        tools: Sequence[Mapping[str, Any]] | None = None,
        processor: Any = None,
    ) -> None:
        if getattr(model_config, "is_encoder_decoder", False):
            raise UserError(
                f"this {model_config.model_type} model has an encoder and a decoder. It must be a "
                "causal language model"
            )
        self.tokenizer = tokenizer
        self.template = ChatTemplate(
            tokenizer, config._template_variables, tools, as_processor=processor is not None
        )
        self.images: ImageExpander | None = None
        if processor is not None:
            self.images = ImageExpander(processor, self.template, model_config)
        self._calls_unchecked, self._warning_due = bool(tools), bool(self.template.renderer.source)
        self._stop_strings = config.stop_strings if isinstance(config, RolloutConfig) else ()
        self._skip = config.long_prompts == "skip"
        self._reported: set[str] = set()
        self._last_id = max(tokenizer.get_vocab().values())
        text_config = model_config.get_text_config()
        self._vocab_size = text_config.vocab_size
        self.context = context_of(text_config)

        limits = []
        if config.max_prompt_tokens is not None:
            limits.append((config.max_prompt_tokens, "--max-prompt-tokens"))
        if context := self.context:
            reserved = config.max_new_tokens if isinstance(config, RolloutConfig) else 0
            if reserved >= context:
                raise UserError(
                    f"--max-new-tokens is {reserved}, which leaves no room for a "
                    f"prompt in the model's context of {context} tokens"
                )
            cause = f"the model's context of {context}"
            if reserved:
                cause += " less --max-new-tokens"
            limits.append((context - reserved, cause))
        self._limit = min(limits, default=None)

    def encode(self, data: PromptSet, index: int, *, pixels: bool = True) -> Prompt | None:
        """Encode a row's prompt. Return None if it is too long and the user chose to skip those.

        Without `pixels`, its images are only shapes.
        """
        row, where = data[index], data.where(index)
        with located(where):
            shown, images = self.shown(data, index, row)
            text, ids = self._tokenize(shown, images)
            prompt = self._prompt(row, shown["prompt"], text, ids, images, pixels=pixels)
            if pixels and data.images:
                prompt = replace(prompt, row=data.images.for_user(row))
        ids = prompt.segment.ids
        if not ids:
            raise UserError(f"{where}: the prompt has no tokens")
        self.check_ids(ids, where)
        if self._limit is None or len(ids) <= self._limit[0]:
            return prompt
        limit, cause = self._limit
        problem = f"the prompt is too long, {len(ids)} tokens where {cause} allows {limit}"
        self.too_long(where, problem)
        return None

    def encode_all(self, data: PromptSet, indices: Iterable[int]) -> list[Prompt]:
        """Encode these rows, leaving out any that are skipped."""
        return [prompt for index in indices if (prompt := self.encode(data, index))]

    def text_length(self, data: PromptSet, index: int) -> int:
        """Check a row, and count its tokens before any image is expanded."""
        with located(data.where(index)):
            return len(self._tokenize(*self.shown(data, index, data[index]))[1])

    def shown(
        self, data: PromptSet, index: int, row: dict[str, Any], chats: Sequence[str] = ("prompt",)
    ) -> tuple[dict[str, Any], RowImages | None]:
        """Return a row whose `chats` are as the template takes them, and its images, if any."""
        if self.images is None:
            if data.images is not None:
                raise UserError("the data has images, but the run has no processor for them")
            return row, None
        images = data.images.of(index, row) if data.images else None
        shown = data.images.placed(row) if data.images else dict(row)
        for name in chats:
            if isinstance(shown.get(name), list):
                shown[name] = self.images.flattened(shown[name])
            elif name != "prompt" and shown.get(name):  # A text prompt places its own images.
                shown[name] = self.images.escaped(shown[name])
        return shown, images or None

    def reworded(self, prompt: Prompt, row: dict[str, Any], text: str, ids: list[int]) -> Prompt:
        """Return a prompt with the images of another. `ids` are those of `text`, unexpanded."""
        if prompt.expansion and (segment := prompt.expansion.apply(ids)):
            return replace(prompt, row=row, text=text.replace(CUT, ""), segment=segment)
        return self._prompt(row, prompt.chat, text, ids, prompt.images, pixels=True)

    def decode(self, ids: list[int], special: bool = False) -> str:
        """Decode `ids`, with their special tokens if `special`.

        An embedding may have spare rows. Their ids can be sampled, but have no text and are
        dropped.
        """
        known = [token for token in ids if token <= self._last_id]
        return self.tokenizer.decode(known, skip_special_tokens=not special)

    def completion(self, sample: Sample, prompt: Prompt) -> str:
        """Decode all that follows the prompt, with special tokens only if `keeps_markup`."""
        ids = sample.completion_ids
        if not self.keeps_markup(prompt):
            return self.decode(ids)
        ended = sample.finish_reason == "stop" and not self.decode(ids[-1:])
        return self.decode(ids[:-1] if ended else ids, special=True)

    def keeps_markup(self, prompt: Prompt) -> bool:
        """Return whether special tokens may be all that separates the reasoning from the answer."""
        is_text = isinstance(prompt.row["prompt"], str)
        template = self.template
        return template.has_special_markup and (not is_text or template.is_formatted(prompt.text))

    def read(self, sample: Sample, prompt: Prompt) -> Reply:
        """Parse what the model said in the last turn of a sample."""
        template, given = self.template, sample.segments[-2]
        before = self.decode(given.ids, special=True) if given.parent else prompt.text
        if isinstance(prompt.row["prompt"], str) and not template.is_formatted(before):
            before = template.reader.turn_so_far(before)
        text = self.decode(sample.leaf.ids, special=template.reads_special)
        return template.read(text, before, cut=self.is_cut(sample, text))

    def is_cut(self, sample: Sample, text: str) -> bool:
        """Return whether the length limit or a user's stop string ended the turn with this text."""
        return sample.finish_reason == "length" or any(s in text for s in self._stop_strings)

    def note_plain_text(self, prompt: str) -> None:
        """Warn once if a model with a chat template is given text without it."""
        if self._warning_due and not self.template.is_formatted(prompt):
            self._warning_due = False
            _log.warning(
                "the prompts are plain text, so the model's chat template is not applied. An "
                "instruct model needs it, or it may answer with nothing: pass --chat (chat=True)"
            )

    def check_ids(self, ids: Sequence[int], where: str) -> None:
        """Raise if the model has no embedding for one of `ids`."""
        if ids and max(ids) >= self._vocab_size:
            raise UserError(
                f"{where}: the tokenizer gives id {max(ids)}, but the model has only "
                f"{self._vocab_size} embeddings. Is it this model's tokenizer?"
            )

    def too_long(self, where: str, problem: str) -> None:
        """Raise for a row that is too long, or warn once if the user chose to skip such rows."""
        problem = f"{where}: {problem}"
        if not self._skip:
            raise UserError(f"{problem}. Shorten it, or skip such rows with --long-prompts skip")
        if where not in self._reported:
            self._reported.add(where)
            _log.warning("%s; skipped", printable(problem))

    def check_images(self, text: str, images: int, *, is_chat: bool) -> None:
        """Raise unless a rendered prompt has a placeholder for each of its images."""
        if self.images is not None:
            self.images.check_count(text, images, is_chat=is_chat)

    def _prompt(
        self,
        row: dict[str, Any],
        chat: Any,
        text: str,
        ids: list[int],
        images: RowImages | None,
        *,
        pixels: bool,
    ) -> Prompt:
        readable = text.replace(CUT, "")
        if self.images is None or images is None:
            return Prompt(row, readable, Segment(ids), chat if self.images else None)
        found = self.images.expand(text, images, is_chat=not isinstance(chat, str), pixels=pixels)
        return Prompt(row, readable, found.segment, chat, images, found)

    def _tokenize(self, row: Mapping[str, Any], images: RowImages | None) -> tuple[str, list[int]]:
        prompt = row["prompt"]
        if isinstance(prompt, str):
            self.check_images(prompt, len(images or ()), is_chat=False)
            self.note_plain_text(prompt)
            return prompt, self.template.encode_text(prompt)
        text = self.template.prompt(prompt, row)
        self.check_images(text, len(images or ()), is_chat=True)
        if self._calls_unchecked:
            self.template.check_calls()
            self._calls_unchecked = False
        return text, self.template.encode_prompt(text)


class PromptStream:
    """An endless stream of the data's rows. Its whole state is `position`, the rows taken.

    Attributes:
        first_rows: those that have been encoded ahead, as a check and to plan memory for.
    """

    def __init__(self, data: PromptSet, codec: Encoder, config: TrainerConfig) -> None:
        self.position = 0
        self._data, self._codec, self._config = data, codec, config
        self._order: tuple[int, list[int]] | None = None
        ahead = [self._row(position) for position in range(min(len(data), _CHECKED_AHEAD))]
        ahead = with_unusual_images(codec, data, ahead)
        self.first_rows = preview(codec, data, ahead, config.prompts_per_step)
        if not self.first_rows:
            self.first_rows = self.take(1)
            self.position = 0

    @property
    def epoch(self) -> float:
        """The number of passes over the data so far."""
        return self.position / len(self._data)

    def take(self, count: int) -> list[Prompt]:
        """Return the next `count` prompts, passing over any that are skipped."""
        prompts: list[Prompt] = []
        skipped = set()
        while len(prompts) < count:
            index = self._row(self.position)
            if prompt := self._codec.encode(self._data, index):
                prompts.append(prompt)
            else:
                skipped.add(index)
            if len(skipped) == len(self._data):
                raise UserError("every prompt is too long, so there is nothing to train on")
            self.position += 1
        return prompts

    def _row(self, position: int) -> int:
        epoch, place = divmod(position, len(self._data))
        if not self._config.shuffle:
            return place
        if self._order is None or self._order[0] != epoch:
            generator = torch.Generator().manual_seed(
                derive_seed(self._config.seed, "order", epoch)
            )
            self._order = epoch, torch.randperm(len(self._data), generator=generator).tolist()
        return self._order[1][place]


def context_of(text_config: Any) -> int | None:
    """Return the longest sequence that the model declares, or None, as for a recurrent one."""
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if isinstance(length := getattr(text_config, name, None), int) and length > 0:
            return length
    return None
