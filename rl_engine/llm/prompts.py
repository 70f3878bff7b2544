"""From rows of data to prompt tokens, and the order in which a run takes them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from rl_engine.errors import UserError
from rl_engine.llm.config import LoopConfig
from rl_engine.llm.data import PromptSet
from rl_engine.llm.samples import Segment
from rl_engine.runs import derive_seed

_log = logging.getLogger(__name__)
# Rows tokenised before the model loads. The rest are checked when their turn comes, so that a large
# file starts as quickly as a small one.
_CHECKED_AHEAD = 2000


@dataclass(frozen=True)
class Prompt:
    row: dict[str, Any]
    text: str
    """As the model sees it, chat template included."""
    segment: Segment


class Codec:
    """Turns rows into prompts that fit the model, and sampled ids into text."""

    def __init__(self, tokenizer: Any, model_config: Any, config: LoopConfig) -> None:
        self.tokenizer = tokenizer
        self._skip = config.long_prompts == "skip"
        self._reported: set[str] = set()
        self._last_id = max(tokenizer.get_vocab().values())
        text_config = model_config.get_text_config()
        self._embedded = text_config.vocab_size

        limits = []
        if config.max_prompt_tokens is not None:
            limits.append((config.max_prompt_tokens, "max_prompt_tokens"))
        if context := _context(text_config):
            if config.max_new_tokens >= context:
                raise UserError(
                    f"max_new_tokens is {config.max_new_tokens}, which leaves no room for a "
                    f"prompt in the model's context of {context} tokens"
                )
            cause = f"the model's context of {context} less max_new_tokens"
            limits.append((context - config.max_new_tokens, cause))
        self._limit = min(limits, default=None)

    def encode(self, data: PromptSet, index: int) -> Prompt | None:
        """The prompt of a row, or None if it is too long and the user chose to skip such rows."""
        row, where = data[index], data.where(index)
        text, ids = self._tokenize(row["prompt"], where)
        if not ids:
            raise UserError(f"{where}: the prompt has no tokens")
        if max(ids) >= self._embedded:
            raise UserError(
                f"{where}: the tokenizer gives id {max(ids)}, but the model has only "
                f"{self._embedded} embeddings. Is it this model's tokenizer?"
            )
        if self._limit is None or len(ids) <= self._limit[0]:
            return Prompt(row, text, Segment(ids))

        limit, cause = self._limit
        problem = f"{where}: the prompt is too long, {len(ids)} tokens where {cause} allows {limit}"
        if not self._skip:
            raise UserError(f"{problem}. Shorten it, or skip such rows with --long-prompts skip")
        if where not in self._reported:
            self._reported.add(where)
            _log.warning("%s; skipped", problem)
        return None

    def encode_all(self, data: PromptSet, indices: Iterable[int]) -> list[Prompt]:
        return [prompt for index in indices if (prompt := self.encode(data, index))]

    def decode(self, ids: list[int], special: bool = False) -> str:
        """An embedding may have spare rows. Their ids can be sampled, and have no text."""
        known = [token for token in ids if token <= self._last_id]
        return self.tokenizer.decode(known, skip_special_tokens=not special)

    def _tokenize(self, prompt: Any, where: str) -> tuple[str, list[int]]:
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return prompt, tokenizer.encode(prompt, add_special_tokens=not has_bos, verbose=False)
        if not tokenizer.chat_template:
            raise UserError(
                f"{where}: the prompt is a list of messages, but the tokenizer has no chat "
                "template. Use a chat model, or prompts that are plain text"
            )
        prefilled = prompt[-1]["role"] == "assistant"
        try:
            text = tokenizer.apply_chat_template(
                prompt,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"{where}: the chat template refused the prompt: {error}") from error
        return text, tokenizer.encode(text, add_special_tokens=False, verbose=False)


class PromptStream:
    """Passes over the data without end. Its whole state is `position`, the rows taken so far."""

    def __init__(self, data: PromptSet, codec: Codec, config: LoopConfig) -> None:
        self.position = 0
        self._data, self._codec, self._config = data, codec, config
        self._order: tuple[int, list[int]] | None = None
        ahead = range(min(len(data), _CHECKED_AHEAD))
        if not codec.encode_all(data, map(self._row, ahead)):
            self.take(1)
            self.position = 0

    @property
    def epoch(self) -> float:
        return self.position / len(self._data)

    def take(self, count: int) -> list[Prompt]:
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


def _context(text_config: Any) -> int | None:
    """The longest sequence that the model declares; recurrent and some ALiBi models have none."""
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if isinstance(length := getattr(text_config, name, None), int) and length > 0:
            return length
    return None
