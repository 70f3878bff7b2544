"""Refuse a chat that a template would render with a part missing or in the wrong place."""

import logging
import re
from collections.abc import Sequence

from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template.layout import Layout
from rl_engine.llm.data.chat_template.rendering import (
    ANSWER,
    MARK,
    QUESTION,
    REASONING_KEYS,
    SAID,
    THOUGHT,
    Renderer,
    Row,
    marked,
)

_log = logging.getLogger(__name__)
_TAG = re.compile(r"(<[^<>]*>)")
_ANOTHER = "Give the tokenizer another template, or the data as plain text"


class TemplateChecks:
    """The checks on one template. Each raises a `UserError` that says what it cannot show."""

    def __init__(self, renderer: Renderer, layout: Layout) -> None:
        self._renderer, self._layout = renderer, layout
        self._proven = self._warned = False

    def dummy_answer(self) -> None:
        """Refuse a template in whose dummy chat the assistant's part cannot be found."""
        # If it refuses the dummy chat, a row's own rendering will say why.
        if self._proven or not self._renderer.attempt(chat := [QUESTION, ANSWER]):
            return
        _, prefill, text = self._renderer.turn(chat, {})
        head, shown, _ = text.partition(SAID)
        if not shown:
            raise UserError(f"the chat template leaves out the assistant's message. {_ANOTHER}")
        for marker in self._layout.reasoning or ():
            prefill, head = prefill.replace(marker, ""), head.replace(marker, "")
        if prefill.strip() and head.strip():
            raise UserError(
                f"the chat template opens the assistant's turn with {prefill!r:.60} for sampling "
                f"and with {head!r:.60} in a chat, so what to train on is unclear. {_ANOTHER}"
            )
        self._proven = True

    def prompt(self, messages: Sequence[Row], row: Row, text: str) -> None:
        """Refuse a prompt from which the template has silently dropped a message."""
        for i, message in enumerate(messages):
            role, content = message["role"], message.get("content") or ""
            if role == "assistant" or content.strip() in text:
                continue
            # The text may merely be escaped, or be shown only in a shorter chat, as Mistral's
            # system text is.
            end = next((j for j in range(i, len(messages)) if messages[j]["role"] != "system"), i)
            chat = [*messages[:i], marked(message), *messages[i + 1 : end + 1]]
            if (shown := self._renderer.attempt(chat, "prompt", row)) and MARK not in shown:
                raise UserError(
                    f"the chat template leaves out message {i + 1}, whose role is {role!r}. Move "
                    "its text into a message that the template shows, or use another template"
                )

    def answer(self, messages: Sequence[Row], row: Row, prefill: str, text: str) -> None:
        """Refuse a message that cannot be trained on in full after its prompt."""
        *earlier, last = messages
        content = last.get("content") or ""
        if content.strip() not in text:
            # A template may rewrite the tags in a message, but some drop all that <think> holds.
            parts = _TAG.split(content)
            parts[::2] = [part + MARK if part.strip() else part for part in parts[::2]]
            content = "".join(parts)
            shown = self._renderer.render([*earlier, {**last, "content": content}], row, "whole")
            if shown.count(MARK) < content.count(MARK):
                raise UserError(
                    "the chat template leaves out part of the assistant's message, such as its "
                    "reasoning, so that cannot be trained on. Use a template that keeps it, give "
                    "the row as plain text, or take that part out"
                )
        if last.get("tool_calls") and self._drops_calls(messages, row, text):
            raise UserError(
                "the chat template leaves out tool_calls, or all but the first, so they cannot be "
                "trained on. Write each call in its message's content, or use another template"
            )
        reasoning = self._layout.reasoning
        if reasoning and reasoning.closing in prefill and reasoning.closing in text:
            raise UserError(
                "the assistant's message has reasoning, but the chat template's prompt turns "
                """reasoning off. Pass --chat-template-kwargs '{"enable_thinking": true}', or """
                "take the reasoning out"
            )
        if not self._warned and self._drops_reasoning(messages, row, text):
            self._warned = True
            _log.warning("the chat template leaves out reasoning, so only the answers are trained")

    def _drops_calls(self, messages: Sequence[Row], row: Row, text: str) -> bool:
        """Return whether the template leaves out any of the last message's tool calls.

        Each call gets a unique name for the test, since a short name may be in the text by chance.
        """
        *earlier, last = messages
        marks = [f"{MARK}{i}x" for i in range(len(last["tool_calls"]))]
        calls = [
            {**call, "function": {**call["function"], "name": mark}}
            if "function" in call
            else {**call, "name": mark}
            for call, mark in zip(last["tool_calls"], marks, strict=True)
        ]
        if shown := self._renderer.attempt([*earlier, {**last, "tool_calls": calls}], "whole", row):
            return not all(mark in shown for mark in marks)
        # The template refuses a name that is none of its tools'.
        names = [call.get("function", call).get("name", "") for call in last["tool_calls"]]
        return any(len(re.findall(rf"\b{re.escape(n)}\b", text)) < names.count(n) for n in names)

    def _drops_reasoning(self, messages: Sequence[Row], row: Row, text: str) -> bool:
        *earlier, last = messages
        keys = [key for key in REASONING_KEYS if last.get(key)]
        if all(str(last[key]).strip() in text for key in keys):
            return False
        chat = [*earlier, {**last, **dict.fromkeys(keys, THOUGHT)}]
        return THOUGHT not in self._renderer.render(chat, row, "whole")
