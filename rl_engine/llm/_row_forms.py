"""The forms of row that TRL has for prompts, completions and preferences, each made uniform."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm._columns import find_column, folded, spellings
from rl_engine.llm._literals import parse_object
from rl_engine.llm._messages import (
    media_columns,
    refuse_media,
    text_or_messages,
    tool_schemas,
    without_nulls,
)
from rl_engine.llm._row_shapes import conversation, shared_prompt_length
from rl_engine.llm.config import LoopConfig

Kind = Literal["prompts", "completions", "preferences"]

_COLUMNS = {
    "prompts": ("prompt",),
    "completions": ("prompt", "completion", "messages", "text"),
    "preferences": ("prompt", "chosen", "rejected"),
}
# Columns for the chat template. Tables often keep them as JSON text.
TEMPLATE_COLUMNS = ("chat_template_kwargs", "tools")
_NAME_THE_COLUMN = "Name the column of prompts with --prompt-column"


class _Layout(NamedTuple):
    """What must be done to the rows that have one set of keys."""

    renamed: list[tuple[str, str]]
    media: list[str]
    for_template: list[str]


class RowForm:
    """Checks a row of one kind, and gives it the columns and types that the trainers expect.

    Attributes:
        columns: the names under which the data may hold what the model reads.
        settings: equal for two forms that give the same rows.
    """

    def __init__(self, config: LoopConfig | None, kind: Kind) -> None:
        if kind not in _COLUMNS:
            raise UserError(f"kind must be one of {', '.join(_COLUMNS)}; got {kind!r}")
        config = config or LoopConfig()
        self._names = {name: name for name in (*_COLUMNS[kind], *TEMPLATE_COLUMNS)}
        self._chosen_column = config.prompt_column
        self._names["prompt"] = config.prompt_column or "prompt"
        self.columns = tuple(self._names[name] for name in _COLUMNS[kind])
        self._system = config.system_prompt
        self._chat = config.chat or self._system is not None
        self.settings = (kind, config.prompt_column, self._chat, self._system)
        self._finish = getattr(self, f"_{kind}")
        self._spellings = functools.lru_cache(256)(_spellings)
        self._layout = functools.lru_cache(256)(self._lay_out)

    def __call__(self, given: Any) -> dict[str, Any]:
        """The uniform row. It may share values with `given`, which is left as it was."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise UserError(f'a row must be an object like {{"prompt": "..."}}; got {given!r:.60}')
        row, keys = dict(given), tuple(given)
        # A table gives a row both `answer` and `Answer`, if it has one and another row the other.
        for group in self._spellings(keys):
            for column in [name for name in group if row[name] is None]:
                del row[column]
            if not any(name in row for name in group):
                row[group[0]] = None
            keys = tuple(row)
        renamed, media, for_template = self._layout(keys)
        for column in media:
            refuse_media(row[column], column)
        for name, column in renamed:
            row[name] = row.pop(column) if folded(column) == name else row[column]
        if "chat_template_kwargs" in for_template:
            row["chat_template_kwargs"] = _template_variables(row["chat_template_kwargs"])
        if "tools" in for_template:
            row["tools"], filled = tool_schemas(row["tools"])
            for name in row.keys() & self._names.keys() if filled else ():
                row[name] = without_nulls(row[name])
        self._finish(row)
        return row

    def _lay_out(self, columns: tuple[str, ...]) -> _Layout:
        found = {name: find_column(typed, columns) for name, typed in self._names.items()}
        if self._chosen_column and not found["prompt"]:
            raise UserError(
                f"the row has no {self._chosen_column!r}, which prompt_column names. "
                f"Its keys are {list(columns)!r:.200}"
            )
        renamed = [(name, column) for name, column in found.items() if column and column != name]
        for_template = [name for name in TEMPLATE_COLUMNS if found[name]]
        return _Layout(renamed, media_columns(columns), for_template)

    def _prompts(self, row: dict[str, Any]) -> None:
        if row.get("prompt") is None and (messages := conversation(row)):
            row["prompt"] = _without_last_reply(messages)
        if "prompt" not in row:
            raise _missing(row, '"prompt"', f". {_NAME_THE_COLUMN}")
        prompt = text_or_messages(row["prompt"], "prompt")
        row["prompt"] = self._as_chat(prompt) if self._chat else prompt

    def _completions(self, row: dict[str, Any]) -> None:
        has = {name for name in _COLUMNS["completions"] if row.get(name) is not None}
        if {"prompt", "completion"} <= has:
            has = {"prompt", "completion"}
            self._answered(row, "completion")
        elif "messages" in has:
            has, messages = {"messages"}, text_or_messages(row["messages"], "conversation")
            if isinstance(messages, str):
                raise UserError(f'"messages" must be a list of messages; got {messages!r:.60}')
            row["messages"] = self._as_chat(messages)
        elif (not has or (self._chat and has == {"text"})) and (messages := conversation(row)):
            if not any(message["role"] == "assistant" for message in messages):
                raise _missing(row, '"output" or other reply of the assistant to train on')
            has, row["messages"] = {"messages"}, self._as_chat(messages)
        elif "text" in has:
            has = {"text"}
            if not isinstance(text_or_messages(row["text"], "text"), str):
                raise UserError('"text" holds messages. Name that column "messages"')
            if self._chat:
                raise UserError('chat and system_prompt need a "prompt", and this row is a "text"')
        else:
            advice = '. In Alpaca\'s shape it also needs an "input", which may be empty'
            alpaca = find_column("instruction", row) and not has
            wanted = '"prompt" with a "completion", nor "messages", nor "text"'
            raise _missing(row, wanted, advice if alpaca else "")
        for name in _COLUMNS["completions"]:
            if name not in has:
                row.pop(name, None)

    def _preferences(self, row: dict[str, Any]) -> None:
        for name in ("chosen", "rejected"):
            if name not in row:
                raise _missing(row, f'"{name}"')
            side = [row[name]] if isinstance(row[name], Mapping) else row[name]  # one message
            row[name] = text_or_messages(side, f"{name} completion", may_be_empty=True)
        chosen, rejected, prompt = row["chosen"], row["rejected"], row.get("prompt")
        chats = isinstance(chosen, list), isinstance(rejected, list)
        # Whole conversations often come with a `prompt` that only repeats their question.
        whole = all(chats) and chosen[0] == rejected[0] and chosen[0]["role"] != "assistant"
        if whole and isinstance(prompt, list):
            whole = text_or_messages(prompt, "prompt") == chosen[: len(prompt)]
        if (prompt is None or whole) and (shared := shared_prompt_length(chosen, rejected)):
            row["prompt"] = chosen[:shared]
            row.update(chosen=chosen[shared:], rejected=rejected[shared:])
        else:
            if prompt is None and (messages := conversation(row)):
                row["prompt"] = _without_last_reply(messages)
            if row.get("prompt") is None or (whole and not _move_opening_to_prompt(row)):
                what = '"prompt", and chosen and rejected share no turn of a user'
                raise _missing(row, what, f". {_NAME_THE_COLUMN}")
        self._answered(row, "chosen", "rejected")

    def _answered(self, row: dict[str, Any], *names: str) -> None:
        """Make the prompt and its completions all text, or all messages."""
        prompt = text_or_messages(row["prompt"], "prompt")
        chat = self._chat or isinstance(prompt, list)
        for name in names:
            row[name] = text_or_messages(row[name], name, may_be_empty=True)
            chat = chat or isinstance(row[name], list)
        row["prompt"] = self._as_chat(prompt) if chat else prompt
        for name in names:
            if chat and isinstance(row[name], str):
                row[name] = [{"role": "assistant", "content": row[name]}]

    def _as_chat(self, prompt: Any) -> list[dict[str, Any]]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system is None or any(m["role"] in ("system", "developer") for m in messages):
            return messages
        return [{"role": "system", "content": self._system}, *messages]


def _spellings(columns: tuple[Any, ...]) -> list[list[str]]:
    if not all(isinstance(column, str) for column in columns):
        raise UserError(f"column names must be text; got {list(columns)!r:.200}")
    return spellings(columns)


def _without_last_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _move_opening_to_prompt(row: dict[str, Any]) -> bool:
    """Put the system messages that open both sides in the prompt. False if that cannot be done."""
    chosen, rejected = row["chosen"], row["rejected"]
    count = next((i for i, m in enumerate(chosen) if m["role"] not in ("system", "developer")), 0)
    opening, prompt = chosen[:count], text_or_messages(row["prompt"], "prompt")
    if not 0 < count < len(rejected) or rejected[:count] != opening:
        return False
    if isinstance(prompt, str):
        if any(side[count]["role"] != "assistant" for side in (chosen, rejected)):
            return False
        prompt = [{"role": "user", "content": prompt}]
    prompt = opening + [message for message in prompt if message not in opening]
    row.update(prompt=prompt, chosen=chosen[count:], rejected=rejected[count:])
    return True


def _template_variables(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value.strip() in ("", "{}")):
        return None
    if not isinstance(value := parse_object(value, "chat_template_kwargs"), Mapping):
        raise UserError(
            'chat_template_kwargs must be an object, such as {"enable_thinking": false}; '
            f"got {value!r:.60}"
        )
    return {key: item for key, item in value.items() if item is not None}


def _missing(row: Mapping[str, Any], what: str, advice: str = "") -> UserError:
    return UserError(f"the row has no {what}. Its keys are {list(row)!r:.200}{advice}")
