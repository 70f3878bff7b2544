"""Find the answer in a completion, and the answers that a row of data accepts."""

import numbers
import re
import unicodedata
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.data.cells import parse_literal
from rl_engine.llm.data.chat_template.rendering import REASONING_KEYS
from rl_engine.llm.data.chat_template.replies import Answer

_REASONING = "(?:seed:)?think|thinking|reasoning|thought"
_REASONING_TAG = re.compile(rf"<(/?)(?:{_REASONING})>|\[(/?)THINK\]")
_TAG_IN_A_PATTERN = re.compile(rf"(?:{_REASONING})\)?\\?[>\]]", re.I)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = rf"(?:{_QUOTED}|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|[Tt]rue|[Ff]alse|None|null|nan)"
# As JSON or Python writes a list, or NumPy, which leaves out the commas.
_LIST = re.compile(rf"\[\s*{_ITEM}(?:[\s,]+{_ITEM})*+[\s,]*\]", re.S)
# As Python or a spreadsheet prints a number. With no sign, `1e5` may be a code.
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d{1,20})?[eE][-+]\d{1,3}")
_WHOLE = re.compile(r"(-?\d+)\.0+")


def own_messages(completion: Any) -> list[Mapping[str, Any]]:
    """Return the messages of a completion that the model wrote. Text counts as one message."""
    if isinstance(completion, str):
        return [{"content": completion}]
    return [message for message in completion if message["role"] == "assistant"]


def reply(completion: Any, prompt: Any = None) -> str:
    """Return the last thing that the model said, without its reasoning.

    Reasoning that was cut off leaves nothing, even if the end of `prompt` opened it.
    """
    last = (own_messages(completion) or [{}])[-1]
    text, said, start = last.get("content") or "", "", 0
    thinking = not isinstance(text, Answer) and not was_split(last) and _opens_reasoning(prompt)
    for tag in _REASONING_TAG.finditer(text):
        closes = bool(tag[1] or tag[2])
        if not thinking:  # a closing tag by itself ends reasoning that a chat template opened
            said = "" if closes else said + text[start : tag.start()]
        start, thinking = tag.end(), not closes
    return said if thinking else said + text[start:]


def was_split(message: Mapping[str, Any]) -> bool:
    """Return whether a message's reasoning has been moved from its content to a key of its own."""
    return any(key in message for key in REASONING_KEYS)


def tagged_answer(text: str) -> str | None:
    """Return what the last `<answer>` tag holds, or None if there is no such tag."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, answer = (before if closed else text).rpartition("<answer>")
    return answer.strip() if opened else None


def names_reasoning(pattern: str) -> bool:
    """Return whether a regular expression looks for reasoning tags, as a format check does."""
    return bool(_TAG_IN_A_PATTERN.search(pattern))


def accepted(answer: Any) -> list[str]:
    """Return the texts that a row's `answer` accepts: none if empty, several if a list."""
    if isinstance(answer, Mapping):
        raise UserError(
            f"an answer must be text, a number or a list of them, and one is an object with the "
            f"keys {list(answer)!r:.80}"
        )
    if isinstance(answer, (list, tuple, Set)) or getattr(answer, "ndim", 0) > 0:
        return [text for item in answer for text in accepted(item)]
    if answer is None or (isinstance(answer, numbers.Real) and answer != answer):
        return []
    texts = [str(answer).strip()]
    # A list with no text in it is left whole: `[1, 2]` is more often one answer than two.
    if _LIST.fullmatch(texts[0]) and re.search(_QUOTED, texts[0], re.S):
        values = map(parse_literal, re.findall(_ITEM, texts[0], re.S))
        texts += [str(value).strip() for value in values if value is not None]
    return [text for text in texts if text]


def canonical(text: str) -> str:
    """Normalise an answer, to undo what spreadsheets and other programs change in saving it.

    `12.0` is `12`, `1e-05` is `0.00001`, and `TRUE` is `true`.
    """
    text = unicodedata.normalize("NFC", text.strip())
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text).normalize():f}"
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def _opens_reasoning(prompt: Any) -> bool:
    """Return whether the prompt ends inside an open reasoning tag."""
    if prompt and not isinstance(prompt, str):
        prompt = prompt[-1].get("content") if prompt[-1]["role"] == "assistant" else None
    tags = list(_REASONING_TAG.finditer(prompt or ""))
    if not tags or "/" in tags[-1][0]:
        return False
    # A prompt that only speaks of the tag, as in "Use <think> tags", opens nothing.
    rest = prompt[tags[-1].end() :]
    return not rest.strip() or (rest[0] == "\n" and prompt[: tags[-1].start()].endswith("\n"))
