"""Read JSON Lines and JSON: an array of rows, rows spread over lines, or an object holding them."""

import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.data.cells import TOO_DEEP, check_depth, folded, may_be_too_deep
from rl_engine.llm.data.readers.protocol import MAX_ROW_CHARACTERS, PADDING, TOO_LONG
from rl_engine.llm.data.rows import SHAPE_COLUMNS
from rl_engine.text_files import JSON

_SPACE = re.compile(f"[{PADDING}]*")
_SEPARATOR = re.compile(f"[{PADDING}]*(,?)[{PADDING}]*")
_ROWS_KEYS = ("data", "rows", "records", "items", "examples", "instances", "train")
_LINES_FORM = 'JSON Lines has one whole object on each line, like {"prompt": "..."}'

# A line number (0 if the row has none of its own), the parsed row and its text.
_Found = Iterator[tuple[int, Any, str]]


class JsonRows:
    """The rows of a JSON file, whose form is told from its content.

    They are kept as text, which takes several times less memory than parsed rows.
    """

    def __init__(self, path: Path, lines: list[str], columns: Sequence[str]) -> None:
        self.name = str(path)
        self.source: str | None = str(path.absolute())
        self._is_json, self._columns = path.suffix.lower() == ".json", set(map(folded, columns))
        self._texts: list[str] = []
        self._lines = array("q")
        self._unread: list[str] | None = lines
        self._one_per_line = self._is_json_lines(lines)

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        if (unread := self._unread) is None:
            for index, text in enumerate(self._texts):
                digest(text.encode())
                yield index, self[index]
            return
        found = self._by_line(unread) if self._one_per_line else self._by_value("".join(unread))
        for index, (line, row, text) in enumerate(found):
            self._texts.append(text)
            self._lines.append(line)
            try:
                if len(text) > MAX_ROW_CHARACTERS:
                    raise UserError(TOO_LONG)
                if may_be_too_deep(text):
                    check_depth(row)
            except UserError as error:
                raise UserError(f"{self.where(index)}: {error}") from None
            digest(text.encode())
            yield index, row
        self._unread = None

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Any:
        return JSON.decode(self._texts[index])

    def where(self, index: int) -> str:
        line = self._lines[index]
        if self._one_per_line:
            return f"{self.name} line {line}"
        return f"{self.name} line {line} (row {index})" if line else f"{self.name} row {index}"

    def _is_json_lines(self, lines: list[str]) -> bool:
        filled = (text for line in lines if (text := line.strip(PADDING)))
        start, alone = next(filled, ""), next(filled, None) is None
        if start.startswith("[") or start == "{":
            return False
        try:
            first = JSON.decode(start)
        except (ValueError, RecursionError):
            return not self._is_json
        return not (alone and self._rows_inside(first))

    def _by_line(self, lines: list[str]) -> _Found:
        for index, line in enumerate(lines):
            lines[index] = ""  # Otherwise the file would be in memory twice.
            if line := line.strip(PADDING):
                try:
                    row, end = JSON.raw_decode(line)
                    if end < len(line):
                        raise json.JSONDecodeError("Extra data", line, end)
                except (ValueError, RecursionError) as error:
                    cause = _cause(error)
                    if isinstance(error, json.JSONDecodeError):
                        cause += f". {_LINES_FORM}"
                    raise UserError(f"{self.name} line {index + 1}: {cause}") from None
                yield index + 1, row, line

    def _by_value(self, text: str) -> _Found:
        start = _SPACE.match(text).end()  # type: ignore[union-attr]
        if text.startswith("[", start):
            yield from self._values(text, start + 1, in_array=True)
            return
        for line, value, own_text in self._values(text, start, in_array=False):
            whole_file = not self._texts and not text[start + len(own_text) :].strip(PADDING)
            if whole_file and (held := self._rows_inside(value)):
                yield from ((0, row, json.dumps(row)) for row in held)
            else:
                yield line, value, own_text

    def _values(self, text: str, start: int, *, in_array: bool) -> _Found:
        """Parse the values from `start` on, one at a time, so that each has its line number."""
        line, counted = 1, 0
        start = _SPACE.match(text, start).end()  # type: ignore[union-attr]
        try:
            while not text.startswith("]", start) if in_array else start < len(text):
                line, counted = line + text.count("\n", counted, start), start
                value, end = JSON.raw_decode(text, start)
                yield line, value, text[start:end]
                gap: Any = _SEPARATOR.match(text, end)
                start = gap.end()
                if in_array and not gap[1] and not text.startswith("]", start):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, start)
            if in_array and text[start + 1 :].strip(PADDING):
                extra = _SPACE.match(text, start + 1).end()  # type: ignore[union-attr]
                raise json.JSONDecodeError("Extra data after the array", text, extra)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", line)
            raise UserError(f"{self.name} line {line}: {_cause(error)}") from None

    def _rows_inside(self, whole: Any) -> list[Any] | None:
        """Return the rows in a file's only object, or None if that object is itself a row."""
        if not isinstance(whole, dict):
            return None
        wanted = self._columns.union(SHAPE_COLUMNS)
        read = [key for key in whole if folded(key) in self._columns]
        marks = read or [key for key in whole if folded(key) in wanted]
        if marks and (rows := _from_columns(whole, whole[marks[0]])):
            return rows
        lists = {
            key: set(map(folded, value[0]))
            for key, value in whole.items()
            if key not in read and isinstance(value, list) and value and isinstance(value[0], dict)
        }
        held = [key for key, names in lists.items() if names & wanted]
        if len(held) > 1:
            raise UserError(
                f"{self.name} has rows under each of {held!r:.200}. Give a file with one"
            )
        doubtful = held or [
            key
            for key, value in whole.items()
            if (folded(key) in _ROWS_KEYS and isinstance(value, (list, dict)))
            or (self._is_json and key in lists and len(value) > 1 and folded(key) != "tools")
        ]
        if read and doubtful:
            raise UserError(
                f"{self.name} could be one row, as it has a {read[0]!r}, or hold its rows under "
                f"{doubtful[0]!r}. Give the rows as an array"
            )
        return whole[held[0]] if held else None


def _from_columns(whole: dict[str, Any], prompts: Any) -> list[Any] | None:
    """Convert columns to rows, or return None if `whole` is not made of columns.

    They may be like `{"prompt": ["a", "b"]}`, or like pandas' `{"prompt": {"0": "a", "1": "b"}}`.
    """
    if not all(type(column) is type(prompts) for column in whole.values()):
        return None
    if isinstance(prompts, dict) and "role" not in prompts:
        keys = dict.fromkeys(key for column in (prompts, *whole.values()) for key in column)
        return [{name: column.get(key) for name, column in whole.items()} for key in keys]
    is_column = isinstance(prompts, list) and prompts and not isinstance(prompts[0], dict)
    if is_column and all(len(column) == len(prompts) for column in whole.values()):
        return [dict(zip(whole, row, strict=True)) for row in zip(*whole.values(), strict=True)]
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
