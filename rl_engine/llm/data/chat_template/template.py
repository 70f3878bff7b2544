"""A tokenizer's chat template as the trainers use it."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template.calls import Call, Schemas
from rl_engine.llm.data.chat_template.checks import TemplateChecks
from rl_engine.llm.data.chat_template.escaping import CUT, Escaper
from rl_engine.llm.data.chat_template.layout import THINK, Layout, find_layout
from rl_engine.llm.data.chat_template.rendering import (
    ASKED,
    MARK,
    QUESTION,
    REASONING_KEYS,
    SAID,
    Message,
    Renderer,
    Row,
    calling,
)
from rl_engine.llm.data.chat_template.replies import Answer, Reply, ReplyReader

_READS_THINKING = re.compile(r"""message(\.|\[['"]|\.get\(['"])thinking\b""")


class ChatTemplate:
    """Turns chats into tokens, and sampled tokens back into messages.

    It learns the template's layout from dummy chats when first asked. A `UserError` says what it
    cannot do, and the caller adds which row asked for it.

    Args:
        tokenizer: it need not have a template, if only text is encoded.
        variables: for the template; a row's `chat_template_kwargs` override them.
        tools: the JSON schemas of the tools that the model may call.
        as_processor: whether a chat is tokenised as a processor does it, which adds the tokenizer's
            BOS if the template wrote none.
    """

    def __init__(
        self,
        tokenizer: Any,
        variables: Row | None = None,
        tools: Schemas = None,
        *,
        as_processor: bool = False,
    ) -> None:
        self.tokenizer, self._as_processor = tokenizer, as_processor
        self.renderer = Renderer(tokenizer, variables, tools)

    @cached_property
    def layout(self) -> Layout:
        return find_layout(self.renderer) if self.renderer.source else Layout()

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self.tokenizer, self.renderer.source)

    @cached_property
    def reader(self) -> ReplyReader:
        return ReplyReader(self.renderer, self.layout)

    def prompt(self, messages: Sequence[Row], row: Row) -> str:
        """Render the text to sample from. A last message of the assistant's is continued."""
        if messages[-1]["role"] != "assistant":
            text = self.renderer.render(messages, row, "prompt")
        elif len(messages) == 1:
            text = self.renderer.render(messages, row, "continued")
        else:
            turn = self.renderer.turn(messages, row, "continued")
            text = turn.prompt.removesuffix(turn.prefill) + turn.text
        self._check_prompt(messages, row, text)
        return text

    def answer(self, messages: Sequence[Row], row: Row) -> tuple[list[int], int]:
        """Return the ids of the prompt and the last message, and how many belong to the prompt."""
        self._checks.dummy_answer()
        prompt, prefill, text = self.renderer.turn(messages, row)
        self._check_prompt(messages[:-1], row, prompt)
        self._checks.answer(messages, row, prefill, text)
        text = text.removesuffix(self.layout.surplus)
        before, through = self.encode_prompt(prompt), self.encode_prompt(prompt + text)
        # A token spans the boundary, which never happens in sampling.
        if through[: len(before)] != before:
            through = before + self.escaper.encode(text)
        return through, len(before)

    def encode_chat(self, messages: Sequence[Row]) -> list[int]:
        """Tokenise a finished chat, as a reward model reads it."""
        return self.encode(self.renderer.render(messages, {}, "whole"))

    def encode_answered(self, prompt: str, answer: str) -> list[int]:
        """Tokenise an already rendered prompt and its answer, with the result of `encode_chat`."""
        begun, layout = self.reader.begun(prompt), self.layout
        is_last = not any(end in begun for end in layout.ends)  # or a tool has spoken since
        # The prompt may hold the answer's first words, beside markup that the whole turn replaces.
        said = self.read(begun.lstrip() + MARK, "", cut=True).content if is_last else ""
        words = said.partition(MARK)[0].rpartition((layout.reasoning or THINK).closing)[2]
        lead, trail = layout.padding
        content = words + (answer if words else answer.removeprefix(lead)).removesuffix(trail)
        chat = [QUESTION, {"role": "assistant", "content": content}]
        if not is_last:
            _, prefill, text = self.renderer.turn(chat, {})
            return self.encode_text(prompt.removesuffix(prefill) + text)
        answered = self.renderer.render(chat, {}, "whole").partition(ASKED)[2]
        return self.encode_text(prompt.removesuffix(begun) + answered.partition(layout.header)[2])

    def encode(self, text: str) -> list[int]:
        """Tokenise rendered text, with no special tokens added."""
        if CUT in text:
            return self.escaper.encode(text, self.encode)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Tokenise a rendered chat that begins a sequence."""
        bos = self.tokenizer.bos_token
        adds = self._as_processor and not (bos and text.startswith(bos))
        return self._prefix_ids + self.encode(text) if adds else self.encode(text)

    def encode_text(self, text: str) -> list[int]:
        """Tokenise a text that begins a sequence, with the tokenizer's BOS once and no EOS."""
        ids, lead = self.encode(text), self._prefix_ids
        if ids[: len(lead)] == lead or (self.is_formatted(text) and not self._writes_prefix):
            return ids
        bos = self.tokenizer.bos_token
        return ids if bos and text.startswith(bos) else lead + ids

    def is_formatted(self, text: str) -> bool:
        """Return whether the text is a chat that this template has rendered."""
        return self._marked_header is not None and self._marked_header in text

    def stop_ids(self, model: Any = None) -> list[int]:
        """Return the tokens that end a turn: the model's own, the EOS and the template's."""
        ends: list[Any] = [ids[0] for ids in self._ends.values() if len(ids) == 1]
        if model is not None:
            text_config = model.config.get_text_config()
            defaults = getattr(model, "generation_config", None) or text_config
            declared = getattr(defaults, "eos_token_id", None)
            ends = [id_ for id_ in ends if id_ < text_config.vocab_size]
            ends[:0] = declared if isinstance(declared, list | tuple) else [declared]
        return [id_ for id_ in dict.fromkeys(ends) if id_ is not None]

    @property
    def stop_strings(self) -> list[str]:
        """The ends of a turn for which the tokenizer has no single token."""
        return [end for end, ids in self._ends.items() if len(ids) > 1]

    def end_length(self, ids: list[int], at: int) -> int:
        """Return the length of the end-of-turn marker that starts at `ids[at]`, or 0."""
        return next((len(e) for e in self._ends.values() if ids[at : at + len(e)] == e), 0)

    def save_generation_config(self, model: Any, folder: Path) -> None:
        """Write the model's generation defaults, so that `generate` stops where sampling does."""
        if (defaults := copy.deepcopy(getattr(model, "generation_config", None))) is None:
            return
        if (ids := self.stop_ids(model)) and ids != [defaults.eos_token_id]:
            defaults.eos_token_id = ids
        # Unlike save_pretrained, this accepts what a model may come with, such as a temperature
        # without do_sample.
        defaults.to_json_file(folder / "generation_config.json")

    def read(self, text: str, prompt: str, *, cut: bool = False) -> Reply:
        """Parse a turn, decoded with special tokens if `reads_special`. `cut` means unfinished."""
        clean = self.escaper.without_special if self.reads_special else str
        return self.reader.read(text, prompt, cut=cut, clean=clean)

    @property
    def reads_special(self) -> bool:
        """Whether `read` needs a turn's special tokens."""
        return bool(self.renderer.tools) or self.has_special_markup

    def read_text(self, text: str, prompt: str, *, cut: bool = False) -> str:
        """Return the completion of a text prompt, without any reasoning that has no visible tags.

        A `<think>` block stays, since its tags tell it from the answer.
        """
        if self.is_formatted(prompt):
            tagged = self.layout.reasoning in (None, THINK) and not self.has_special_markup
            unclosed = self.reader.opened(prompt) and THINK.closing not in text
            if not tagged or unclosed or self.layout.framing:
                return self.as_answer(self.read(text, prompt, cut=cut).content, prompt)
        return self.reader.without_end(text)

    def as_answer(self, content: str, prompt: str) -> str:
        """Mark content that `read` gave, so that no reward removes its reasoning a second time."""
        return Answer(content) if self.reader.opened(prompt) else content

    @cached_property
    def has_special_markup(self) -> bool:
        """Whether special tokens may be what separates a turn's answer from the rest."""
        markup = "".join(self.layout.reasoning or ()) + "".join(self.layout.framing)
        return self.reader.has_own_parser or bool(
            markup and self.escaper.without_special(markup) != markup
        )

    def message(self, reply: Reply) -> Message:
        """Convert a reply to a message in TRL's form."""
        message: Message = {"role": "assistant", "content": reply.content}
        if reply.reasoning is not None:
            message |= dict.fromkeys(self._reasoning_keys, reply.reasoning)
        if calls := [call._asdict() for call in reply.calls if isinstance(call, Call)]:
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return message

    def check_calls(self) -> None:
        """Raise if the template writes tool calls in a form that cannot be parsed."""
        call = Call("probe", {"x": SAID})
        if SAID not in self.renderer.attempt(chat := [QUESTION, calling(call)]):
            return
        prompt, _, text = self.renderer.turn(chat, {})
        if self.read(text.rstrip(), prompt).calls != (call,):
            example = text.replace(SAID, "1")
            raise UserError(
                "the chat template writes tool calls in a form that cannot be read: "
                f"{example!r:.200}. Give the tokenizer a response_template that reads it, or "
                "another chat template"
            )

    def _check_prompt(self, messages: Sequence[Row], row: Row, text: str) -> None:
        for content in (m["content"] for m in messages if m["role"] == "user"):
            if self.is_formatted(content) and self.renderer.marker.match(content):
                raise UserError(
                    "the chat template has already formatted this text, and would do so again. "
                    "Leave out --chat and --system-prompt, or give the messages themselves"
                )
        self._checks.prompt(messages, row, text)

    @cached_property
    def _checks(self) -> TemplateChecks:
        return TemplateChecks(self.renderer, self.layout)

    @cached_property
    def _marked_header(self) -> str | None:
        """The assistant's header, unless it is plain words that any text might hold."""
        return self.layout.header if self.renderer.marker.search(self.layout.header) else None

    @cached_property
    def _prefix_ids(self) -> list[int]:
        """The ids that the tokenizer puts before a text, such as BOS."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        added = encoded["special_tokens_mask"]
        return encoded["input_ids"][: added.index(0) if 0 in added else None]

    @cached_property
    def _writes_prefix(self) -> bool:
        ids = self.encode(self.renderer.attempt([QUESTION], "prompt"))
        return ids[: len(self._prefix_ids)] == self._prefix_ids

    @cached_property
    def _ends(self) -> dict[str, list[int]]:
        """The ids of each marker that ends a turn, the EOS among them."""
        ends = {end: self.escaper.encode(end) for end in self.layout.ends}
        # A tokenizer may lack a marker's characters, and then no sample can hold it.
        ends = {end: ids for end, ids in ends.items() if self.tokenizer.unk_token_id not in ids}
        eos = self.tokenizer.eos_token_id
        return ends if eos is None else {**ends, self.tokenizer.eos_token: [eos]}

    @cached_property
    def _reasoning_keys(self) -> tuple[str, ...]:
        """The keys of a message's reasoning. As in TRL, gpt-oss's template adds `thinking`."""
        return REASONING_KEYS[: 2 if _READS_THINKING.search(self.renderer.source) else 1]
