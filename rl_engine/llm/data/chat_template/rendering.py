"""Render a chat with transformers, after giving its messages the shape that the template reads."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rl_engine.errors import UserError

Message = dict[str, Any]
Row = Mapping[str, Any]
Ending = Literal["prompt", "whole", "continued"]

# Marks show where a template puts each part of a chat. Letters and digits pass through its filters.
MARK = "Zq7markHere4f9Xz"
ASKED, SAID, THOUGHT = "Zq7askedHere4f9Xz", "Zq7saidHere4f9Xz", "Zq7thoughtHere4f9Xz"
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": SAID}
# In a message's text these stand for an image part, and for the boundary of two text parts.
IMAGE, NEXT_PART = "Zq7imageHere4f9Xz", "Zq7partHere4f9Xz"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_OUR_ARGUMENTS = frozenset(
    {"tokenize", "add_generation_prompt", "continue_final_message", "conversation", "messages"}
)
_TAG = r"<[^<>\n]{1,40}>|\[/?[A-Z_]+\]"


class Turn(NamedTuple):
    """An assistant's message in its context."""

    prompt: str
    """The text that precedes it when sampling."""
    prefill: str
    """The end of `prompt` that the rendered chat lacks, such as an opening `<think>`."""
    text: str
    """All that the template writes for the message and after it."""


class Renderer:
    """A tokenizer's chat template, with a run's variables and tools.

    Attributes:
        source: the template's Jinja text; empty if there is none.
    """

    def __init__(
        self, tokenizer: Any, variables: Row | None = None, tools: Sequence[Row] | None = None
    ) -> None:
        self.tokenizer, self.tools = tokenizer, list(tools) if tools else None
        self._variables = _checked(variables)
        source = self._variables.get("chat_template") or tokenizer.chat_template or ""
        self.source: str = "".join(source.values()) if isinstance(source, dict) else source

    @cached_property
    def marker(self) -> re.Pattern[str]:
        """Matches one control string, such as `<|im_end|>`, whether or not it is one token."""
        added = {token.content for token in self.tokenizer.added_tokens_decoder.values()}
        used = {text for text in added if text in self.source and not text.isalnum()}
        used |= set(self.tokenizer.all_special_tokens)
        return re.compile(f"{any_of(filter(str.strip, used)).pattern}|{_TAG}")

    def render(self, messages: Sequence[Row], row: Row, ending: Ending) -> str:
        """Render the chat as text. `row` may hold more variables, and tools if the run has none."""
        if not self.source:
            raise UserError(
                "the prompt is a list of messages, but the tokenizer has no chat template. Use a "
                "chat model, or prompts that are plain text"
            )
        shaped = [
            _with_arguments(message, as_text=self._wants_argument_text)
            if message.get("tool_calls")
            else message
            for message in messages
        ]
        shaped = [_with_images(m) if IMAGE in (m.get("content") or "") else m for m in shaped]
        return self._apply(_as_parts(shaped) if self._wants_parts else shaped, row, ending)

    def attempt(
        self, messages: Sequence[Row], ending: Ending = "whole", row: Row | None = None
    ) -> str:
        """Render the chat, or return an empty string if the template refuses it."""
        try:
            return self.render(messages, row or {}, ending)
        except UserError:
            return ""

    def turn(self, messages: Sequence[Row], row: Row, ending: Ending = "whole") -> Turn:
        """Split a chat that ends with the assistant into its prompt and that message."""
        *earlier, last = messages
        prompt, whole = self.render(earlier, row, "prompt"), self.render(messages, row, ending)
        if whole.startswith(prompt):
            return Turn(prompt, "", whole[len(prompt) :])
        # The two may differ anywhere: Mistral's template moves the system text, and others drop
        # old reasoning. So only what follows the end of the message before is compared.
        earlier[-1] = marked(earlier[-1])
        asked = self.render(earlier, row, "prompt")
        whole = self.render([*earlier, last], row, ending)
        if MARK not in asked or MARK not in whole:
            raise UserError(
                "the chat template leaves out the message before the assistant's, so the start "
                "of the assistant's turn cannot be found"
            )
        asked, whole = asked.rpartition(MARK)[2], whole.rpartition(MARK)[2]
        shared = len(self.shared_start(asked, whole))
        return Turn(prompt, asked[shared:], whole[shared:])

    def shared_start(self, *texts: str) -> str:
        """Return the longest prefix that the texts share and that does not end inside a marker."""
        end = len(os.path.commonprefix(texts))  # noqa: RUF071 (these are not paths)
        markers = (found for text in texts for found in self.marker.finditer(text, 0, end + 64))
        cut_markers = [m.start() for m in markers if m.start() < end < m.end()]
        return texts[0][: min(cut_markers, default=end)]

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether content must be typed parts, as some multimodal templates silently require."""
        chats = [[QUESTION], [QUESTION, ANSWER], [{"role": "system", "content": SAID}, QUESTION]]
        as_text = sum(map(self._marks_shown, chats))
        return as_text < 5 and as_text < sum(self._marks_shown(_as_parts(c)) for c in chats)

    @cached_property
    def _wants_argument_text(self) -> bool:
        """Whether a call's arguments must be JSON text, as DeepSeek-V3's template needs."""

        def shown(arguments: Any) -> str:
            chat = [QUESTION, calling(("probe", arguments))]
            return self._try(_as_parts(chat) if self._wants_parts else chat)

        arguments = {"x": MARK}
        from_object, text = shown(arguments), json.dumps(arguments)
        return (MARK not in from_object or str(arguments) in from_object) and text in shown(text)

    def _marks_shown(self, messages: Sequence[Row]) -> int:
        text = self._try(messages)
        return (ASKED in text) + (SAID in text)

    def _try(self, messages: Sequence[Row]) -> str:
        try:
            return self._apply(messages, {}, "whole")
        except UserError:
            return ""

    def _apply(self, messages: Sequence[Row], row: Row, ending: Ending) -> str:
        own = _checked(row.get("chat_template_kwargs"))
        if "chat_template" in own:
            raise UserError("a row's chat_template_kwargs cannot set chat_template; a run has one")
        variables = self._variables | own
        if tools := self.tools or _schemas(row.get("tools")):
            variables["tools"] = tools
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=ending == "prompt",
                continue_final_message=ending == "continued",
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"the chat template refused the prompt: {error}") from error


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Make a pattern that matches any of the texts, preferring the longest."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def marked(message: Row) -> Message:
    """Return the message with `MARK` after its content."""
    return {**message, "content": (message.get("content") or "") + MARK}


def calling(*calls: tuple[str, Any]) -> Message:
    """Make an assistant's message that calls each of the named tools with its arguments."""
    listed = [
        {"id": call_id(i), "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def call_id(index: int) -> str:
    """Make an id for a dummy call. Mistral's templates want nine characters."""
    return f"call{index:05}"


def _as_parts(messages: Sequence[Row]) -> list[Row]:
    return [
        {**m, "content": [{"type": "text", "text": m["content"]}]}
        if isinstance(m.get("content"), str)
        else m
        for m in messages
    ]


def _with_images(message: Row) -> Message:
    pieces = filter(None, re.split(f"({IMAGE})|{NEXT_PART}", message["content"]))
    parts = [{"type": "image"} if x == IMAGE else {"type": "text", "text": x} for x in pieces]
    return {**message, "content": parts}


def _with_arguments(message: Row, *, as_text: bool) -> Message:
    """Convert each call's arguments, an object or JSON text, to what the template needs."""

    def shaped(call: Any) -> Any:
        if not isinstance(call, Mapping):
            raise UserError(f"tool_calls must be a list of objects; got {call!r:.60}")
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": shaped(call["function"])}
        arguments = _argument_object(call.get("arguments"))
        text = json.dumps(arguments, ensure_ascii=False, default=str) if as_text else None
        return {**call, "arguments": text or arguments}

    calls = [shaped(call) for call in message["tool_calls"]]
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


def _argument_object(given: Any) -> Row:
    try:
        arguments = json.loads(given.strip() or "null") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = given
    if not isinstance(arguments, Mapping | None):
        raise UserError(
            f"a tool call's arguments must be an object, or one as JSON text; got {given!r:.60}"
        )
    return arguments or {}


def _checked(given: Row | None) -> dict[str, Any]:
    # In a table, a row has None for each variable that only other rows set.
    variables = {key: value for key, value in (given or {}).items() if value is not None}
    if ours := _OUR_ARGUMENTS & variables.keys():
        raise UserError(f"chat_template_kwargs cannot set {min(ours)}, which the trainer decides")
    return variables


def _schemas(tools: Any) -> list[Any] | None:
    """Return a `tools` cell if it holds schemas. Anything else is only for the rewards."""
    return tools if isinstance(tools, list) and all(isinstance(t, dict) for t in tools) else None
