"""Tokenise what surrounds the model's turns: the prompt, and the replies between turns.

Sampled tokens are never rendered again. What follows them is cut out of a dummy chat, from the end
of the assistant's message on, so it does not matter how a template rewrites earlier turns.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.chat_template.rendering import (
    ANSWER,
    MARK,
    QUESTION,
    SAID,
    Message,
    Row,
    any_of,
    call_id,
    calling,
)
from rl_engine.llm.data.chat_template.template import ChatTemplate
from rl_engine.llm.data.prompts import Codec, Prompt
from rl_engine.llm.samples import Segment


class Transcript:
    """Builds the tokens that the model is given in an episode, and checks that they fit."""

    def __init__(self, codec: Codec, config: RolloutConfig) -> None:
        self._codec, self._replies = codec, ReplyRenderer(codec.template)
        limits = [config.max_prompt_tokens, codec.context and codec.context - config.max_new_tokens]
        self._longest = min(filter(None, limits), default=None)

    def opening(self, prompt: Prompt, observation: str) -> Prompt:
        """Add the first observation to a prompt, and a list of the tools if it has none."""
        template, given = self._codec.template, prompt.row["prompt"]
        is_text, chat = isinstance(given, str), prompt.chat or given
        described = chat if is_text else self._replies.with_tools(chat, prompt.row)
        if not observation and described is chat:
            return prompt
        escaped = _appended(described, template.escaper.escape(observation))
        text = escaped if is_text else template.prompt(escaped, prompt.row)
        ids = template.escaper.encode(
            text, template.encode_text if is_text else template.encode_prompt
        )
        row = {**prompt.row, "prompt": _appended(given, observation)}
        opened = self._codec.reworded(prompt, row, text, ids)
        self._codec.check_ids(ids := opened.segment.ids, "the first observation")
        if self._longest is not None and len(ids) > self._longest:
            extra = "the environment's first observation" if observation else "the list of tools"
            raise UserError(
                f"with {extra}, a prompt has {len(ids)} tokens, where --max-prompt-tokens or the "
                f"model's context less --max-new-tokens allows {self._longest}"
            )
        return opened

    def between(
        self, row: Mapping[str, Any], turn: Segment, replies: Sequence[Message]
    ) -> list[int]:
        """Return the tokens that show `replies` after the model's `turn`, and open its next."""
        ids = self._replies.between(row, self._codec.decode(turn.ids, special=True), replies)
        self._codec.check_ids(ids, "between turns")
        return ids


def _appended(prompt: Any, text: str) -> Any:
    """Append `text` to a text prompt, or to the last message that is not the assistant's."""
    if isinstance(prompt, str):
        return prompt + text
    if not text:
        return prompt
    at = max((i for i, message in enumerate(prompt) if message["role"] != "assistant"), default=0)
    content = prompt[at]["content"]
    more = [{"type": "text", "text": text}] if isinstance(content, list) else text
    return [*prompt[:at], {**prompt[at], "content": content + more}, *prompt[at + 1 :]]


_INSTRUCTIONS = (
    "You can call these tools:\n<tools>\n{}\n</tools>\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


class ReplyRenderer:
    """Renders tool results, users' replies and the list of tools through a chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._renderer = template, template.renderer
        self._names = [schema["function"]["name"] for schema in self._renderer.tools or ()]
        self._forms: dict[tuple[str, int], tuple[str, bool]] = {}

    def with_tools(self, messages: list[Message], row: Row) -> list[Message]:
        """Describe the tools, unless the template does or the system message names them all."""
        first = messages[0]
        system = first["content"] if first["role"] == "system" else ""
        if self._lists_tools or all(name in system for name in self._names):
            return messages
        text = _INSTRUCTIONS.format("\n".join(map(json.dumps, self._renderer.tools or ())))
        if system:
            return [{**first, "content": f"{system}\n\n{text}"}, *messages[1:]]
        chat = [{"role": "system", "content": text}, *messages]
        if text in self._renderer.attempt(chat, "prompt", row):  # Gemma 2 has no system role.
            return chat
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def between(self, row: Row, turn: str, replies: Sequence[Message]) -> list[int]:
        """Return the tokens that show `replies` after the text `turn`, and open the next turn."""
        escaper, layout = self._template.escaper, self._template.layout
        replies = [{**m, "content": escaper.escape(m["content"])} for m in replies]
        role = replies[0]["role"]
        if isinstance(row["prompt"], str):
            text = replies[0]["content"] if role == "user" else f"\n{_wrapped(replies)}\n"
            return escaper.encode(text)
        form, closes = self._form(role, len(replies), row)
        text = self._after_turn(form, replies, row)
        if closes and (end := self._end.search(text)):
            # The model has ended its turn itself, unless a stop string or another token did.
            spellings = layout.respelled if end[0] == layout.respelled[1] else [end[0]]
            if turn.rstrip().endswith(tuple(filter(None, spellings))):
                return self._without_first(end[0], text[end.start() :])
            text = text[end.start() :] if form in ("calls", "call") else text
        return escaper.encode(text)

    def _without_first(self, marker: str, text: str) -> list[int]:
        """Tokenise `text` without its leading `marker`.

        A marker may absorb the white space after it, so the two are tokenised together.
        """
        encode = self._template.escaper.encode
        own, ids = encode(marker), encode(text)
        return ids[len(own) :] if ids[: len(own)] == own else encode(text[len(marker) :])

    @cached_property
    def _end(self) -> re.Pattern[str]:
        layout = self._template.layout
        return any_of([*layout.ends, layout.respelled[1]])

    @cached_property
    def _lists_tools(self) -> bool:
        listed = self._renderer.attempt([QUESTION], "prompt")
        named = "tools" in self._renderer.source and all(name in listed for name in self._names)
        return named or not self._names

    def _form(self, role: str, count: int, row: Row) -> tuple[str, bool]:
        """Return the best form for such replies, and whether it begins by ending the turn."""
        if (role, count) in self._forms:
            return self._forms[role, count]
        answers = [f"{MARK}{i}" for i in range(count)]
        name = self._names[0] if self._names else ""
        probes = [{"role": role, "name": name, "content": answer} for answer in answers]
        problem = "it does not show that message"
        for form in ("calls", "call", "text", "wrapped") if role == "tool" else ("text",):
            try:
                text = self._after_turn(form, probes, row)
            except UserError as error:
                problem = str(error)
                continue
            if all(answer in text for answer in answers):
                closes = bool(self._end.search(text, 0, text.index(MARK)))
                # Nothing but the end of the turn shows where the text of a call ends.
                if closes or form in ("text", "wrapped"):
                    return self._forms.setdefault((role, count), (form, closes))
        raise UserError(
            f"the chat template cannot follow an assistant's message with another: {problem}"
        )

    def _after_turn(self, form: str, replies: Sequence[Message], row: Row) -> str:
        """Return what the template writes after the last thing that the assistant said."""
        said = ANSWER
        if form == "wrapped":
            replies = [{"role": "user", "content": _wrapped(replies)}]
        elif replies[0]["role"] == "tool":
            replies = [{**m, "tool_call_id": call_id(i)} for i, m in enumerate(replies)]
            if form != "text":
                # Llama's template takes only one call.
                *others, last = replies if form == "calls" else replies[:1]
                said = calling(*[(m["name"], {}) for m in others], (last["name"], {"x": SAID}))
        else:
            replies = [{"role": "user", "content": message["content"]} for message in replies]
        return self._renderer.render([QUESTION, said, *replies], row, "prompt").partition(SAID)[2]


def _wrapped(replies: Sequence[Message]) -> str:
    return "\n".join(f"<tool_response>\n{m['content']}\n</tool_response>" for m in replies)
