"""Rows in ShareGPT's and Alpaca's shapes, and the prompt that two whole transcripts share."""

import re
from collections.abc import Mapping
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm._columns import find_column, folded
from rl_engine.llm._literals import parse_literal
from rl_engine.llm._messages import text_or_messages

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
    """The messages of a ShareGPT or Alpaca row, or None if it has neither shape."""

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
    """How much of two whole chats, or two transcripts, is their prompt.

    It ends at a turn, and holds one of a user's. Otherwise it is 0.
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
    """Alpaca's earlier turns, which are pairs of a request and its reply."""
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
