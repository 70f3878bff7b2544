"""Check rows, and convert them to TRL's forms for prompts, completions and preferences.

Rows in ShareGPT's and Alpaca's shapes are accepted too.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.cells import find_column, folded, parse_literal, parse_object, spellings
from rl_engine.llm.data.messages import (
    image_columns,
    media_columns,
    refuse_media,
    text_or_messages,
    tool_schemas,
    without_nulls,
)

Kind = Literal["prompts", "completions", "preferences"]

_COLUMNS = {
    "prompts": ("prompt",),
    "completions": ("prompt", "completion", "messages", "text"),
    "preferences": ("prompt", "chosen", "rejected"),
}
# Columns for the chat template. Tables often keep them as JSON text.
TEMPLATE_COLUMNS = ("chat_template_kwargs", "tools")
_NAME_THE_COLUMN = "Name the column of prompts with --prompt-column"


class _ColumnPlan(NamedTuple):
    """What must be done to the rows that have one set of keys."""

    renamed: list[tuple[str, str]]
    media: list[str]
    for_template: list[str]


class RowForm:
    """Checks a row of one kind, and gives it the columns and types that the trainers expect.

    Attributes:
        columns: the names under which the data may hold what the model reads.
        outputs: the names under which a converted row holds it.
        settings: equal for two forms that give the same rows.
    """

    def __init__(self, config: TrainerConfig | None, kind: Kind) -> None:
        if kind not in _COLUMNS:
            raise UserError(f"kind must be one of {', '.join(_COLUMNS)}; got {kind!r}")
        config = config or TrainerConfig()
        self._names = {name: name for name in (*_COLUMNS[kind], *TEMPLATE_COLUMNS)}
        self._chosen_column = config.prompt_column
        self._names["prompt"] = config.prompt_column or "prompt"
        self.columns = tuple(self._names[name] for name in _COLUMNS[kind])
        self.outputs = _COLUMNS[kind]
        self._system = config.system_prompt
        self._chat = config.chat or self._system is not None
        self.settings = (kind, config.prompt_column, self._chat, self._system)
        self._finish = getattr(self, f"_{kind}")
        self._spellings = functools.lru_cache(256)(_spellings)
        self._plan = functools.lru_cache(256)(self._make_plan)

    def __call__(self, given: Any) -> dict[str, Any]:
        """Return the converted row. `given` is not changed, but may share values with it."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise UserError(f'a row must be an object like {{"prompt": "..."}}; got {given!r:.60}')
        row, keys = dict(given), tuple(given)
        # If one row has `answer` and another has `Answer`, a table gives both to every row.
        for group in self._spellings(keys):
            for column in [name for name in group if row[name] is None]:
                del row[column]
            if not any(name in row for name in group):
                row[group[0]] = None
            keys = tuple(row)
        renamed, media, for_template = self._plan(keys)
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

    def _make_plan(self, columns: tuple[str, ...]) -> _ColumnPlan:
        found = {name: find_column(typed, columns) for name, typed in self._names.items()}
        if self._chosen_column and not found["prompt"]:
            raise UserError(
                f"the row has no {self._chosen_column!r}, which --prompt-column names. "
                f"Its keys are {list(columns)!r:.200}"
            )
        renamed = [(name, column) for name, column in found.items() if column and column != name]
        for_template = [name for name in TEMPLATE_COLUMNS if found[name]]
        refused = [name for name in media_columns(columns) if name not in image_columns(columns)]
        return _ColumnPlan(renamed, refused, for_template)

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
            self._match_forms(row, "completion")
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
                raise UserError(
                    '--chat and --system-prompt need a "prompt", and this row is a "text"'
                )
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
        self._match_forms(row, "chosen", "rejected")

    def _match_forms(self, row: dict[str, Any], *names: str) -> None:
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
    """Move the system messages that open both sides to the prompt. Return False if it cannot."""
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


SHAPE_COLUMNS = ("conversations", "instruction")
"""The columns that mark a row as ShareGPT's or Alpaca's."""

_ALPACA = {"instruction", "output", "system", "history", "id", "chosen", "rejected"}
# Where the assistant's turn opens in a transcript that is plain text.
_ASSISTANT_TURN = re.compile(
    r"\n(?:### )?(?:Assistant|ASSISTANT|Response):|\[/INST\]|<\|im_start\|>assistant\n"
    r"|<\|assistant\|>\n?|<\|start_header_id\|>assistant<\|end_header_id\|>\n\n"
    r"|<start_of_turn>model\n"
)
_USER_TURN = re.compile(
    r"(?:^|>|\.) *(?:### )?(?:Human|HUMAN|User|USER|Instruction):|\[INST\]|<\|im_start\|>user\n"
    r"|<\|user\|>|<\|start_header_id\|>user<|<start_of_turn>user\n",
    re.MULTILINE,
)


def conversation(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Return the messages of a ShareGPT or Alpaca row, or None if it has neither shape."""

    def cell(name: str) -> Any:
        return row[column] if (column := find_column(name, row)) else None

    def said(role: str, content: Any) -> dict[str, Any]:
        return {"role": role, "content": content}

    if (turns := cell("conversations")) is not None:
        if isinstance(messages := text_or_messages(turns, "conversation"), str):
            raise UserError(f'"conversations" must be a list of messages; got {turns!r:.60}')
    elif (instruction := cell("instruction")) is not None:
        # Without an `input`, some other column may hold what the instruction is about.
        if not find_column("input", row) and not _ALPACA.issuperset(map(folded, row)):
            return None
        request = text_or_messages(instruction, "instruction")
        given = cell("input")
        if isinstance(request, str) and given == given and given is not None and str(given).strip():
            request += f"\n\n{given}"
        messages = [*_history(cell("history")), said("user", request)]
        if (output := cell("output")) is not None:
            messages.append(said("assistant", output))
        messages = text_or_messages(messages, "conversation")
    else:
        return None
    system = cell("system")
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        return [said("system", system), *messages]
    return messages


def shared_prompt_length(chosen: Any, rejected: Any) -> int:
    """Return the length of the prompt that two whole chats, or two transcripts, share.

    The prompt ends at a turn, and must hold a user's turn. If there is none, the length is 0.
    """
    if isinstance(chosen, str) != isinstance(rejected, str):
        return 0
    if isinstance(chosen, str):
        if not (asked := _USER_TURN.search(chosen)):
            return 0
        ends = [turn.end() for turn in _ASSISTANT_TURN.finditer(chosen, asked.end())]
        return next((end for end in reversed(ends) if rejected.startswith(chosen[:end])), 0)
    most = min(len(chosen), len(rejected)) - 1  # each keeps something to be judged on
    shared = next((i for i in range(most) if chosen[i] != rejected[i]), most)
    return shared if any(message["role"] == "user" for message in chosen[:shared]) else 0


def _history(pairs: Any) -> list[dict[str, Any]]:
    """Convert Alpaca's earlier turns, which are pairs of a request and its reply, to messages."""
    if pairs is None or (isinstance(pairs, str) and not pairs):
        return []
    if isinstance(pairs, str) and (parsed := parse_literal(pairs)) is not None:
        pairs = parsed
    try:
        if not any(isinstance(pair, (str, Mapping)) for pair in pairs):
            return [
                {"role": role, "content": text}
                for pair in pairs
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
    except (TypeError, ValueError):
        pass
    raise UserError(f'"history" must be a list of [request, reply] pairs; got {pairs!r:.60}')
