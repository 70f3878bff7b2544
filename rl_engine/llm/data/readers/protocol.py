"""The interface of a reader, the limits on a row, and the readers of lists and of plain text."""

import gc
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from rl_engine.errors import UserError
from rl_engine.llm.data.cells import MAX_DEPTH, copied
from rl_engine.llm.data.messages import holds_media, image_columns

MAX_ROW_CHARACTERS = 16_000_000
TOO_LONG = f"the row is over {MAX_ROW_CHARACTERS:,} characters long"
# Stripped from around a row: white space, a joined file's byte-order mark, and DOS's end-of-file
# mark.
PADDING = " \t\n\f\xa0\u200b\ufeff\x1a"


class Rows(Protocol):
    """Rows as the user wrote them. Call `scan` before anything else; it may be repeated."""

    name: str
    """What error messages call the data."""
    source: str | None
    """The path or name that opens the same rows in another process, if there is one."""

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        """Give all the content to `digest`, and yield `(index, row)` for the caller to check.

        A row may be left out if it is sure to pass whenever one that was yielded does.
        """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """Return a row, which the caller may change."""

    def where(self, index: int) -> str:
        """Say where the user can find a row, as in "train.jsonl line 7"."""


_HASHED_TOGETHER = 1000


class MemoryRows:
    """Rows from a list of dicts, or from anything else with a length and an index.

    They are copied, so later changes by the caller have no effect.
    """

    def __init__(self, rows: Any, name: str, source: str | None = None) -> None:
        self.name, self.source = name, source
        if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame iterates its columns
            if not rows.columns.is_unique:
                raise UserError(f"{name}: two of the columns {list(rows.columns)} share a name")
            rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
        self._rows: list[Any] = []
        given = rows if isinstance(rows, Iterable) else (rows[i] for i in range(len(rows)))
        collecting = gc.isenabled()
        # Otherwise it walks millions of new containers again and again, and frees none.
        gc.disable()
        try:
            for row in given:
                self._rows.append(copied(row, MAX_DEPTH))
        except UserError as error:
            raise UserError(f"{self.where(len(self))}: {error}") from None
        finally:
            if collecting:
                gc.enable()

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        for start in range(0, len(self), _HASHED_TOGETHER):
            rows = self._rows[start : start + _HASHED_TOGETHER]
            yield from enumerate(rows, start)  # first, so that each is known to be a mapping
            rows = _without_image_bytes(rows)
            text = _encode([sorted(row.items()) for row in rows])
            digest(text.encode(errors="surrogatepass"))
            for index, row in enumerate(rows, start) if len(text) > MAX_ROW_CHARACTERS else ():
                if len(_encode(row)) > MAX_ROW_CHARACTERS:
                    raise UserError(f"{self.where(index)}: {TOO_LONG}")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return copied(self._rows[index])

    def where(self, index: int) -> str:
        return f"{self.name} row {index}"


def _without_image_bytes(rows: list[Any]) -> list[Any]:
    """Leave out images that the rows hold themselves, which are hashed as they are checked."""
    columns = image_columns({column for row in rows for column in row})
    held = [x for x in columns if any(holds_media(row.get(x)) for row in rows)]
    return [{**row, **dict.fromkeys(held)} for row in rows] if held else rows


def _stable(value: Any) -> Any:
    """Convert a value that JSON lacks to one that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)


_encode = json.JSONEncoder(default=_stable, skipkeys=True, ensure_ascii=False).encode


class LineRows:
    """A text file in which each line is a prompt, or a `text` if `columns` has that.

    White space at its end is dropped: an editor does not show it, and it would be a token.
    """

    def __init__(self, path: Path, lines: list[str], columns: Sequence[str]) -> None:
        self.name = str(path)
        self.source: str | None = str(path.absolute())
        self._column = "text" if "text" in columns else columns[0]
        self._lines = lines
        self._numbers = [number for number, line in enumerate(lines, 1) if line.strip(PADDING)]

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        for index in range(len(self)):
            row = self[index]
            if len(row[self._column]) > MAX_ROW_CHARACTERS:
                raise UserError(f"{self.where(index)}: {TOO_LONG}")
            digest(f"{row[self._column]}\n".encode())
            yield index, row

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Any:
        return {
            self._column: self._lines[self._numbers[index] - 1].lstrip("\ufeff").rstrip(PADDING)
        }

    def where(self, index: int) -> str:
        return f"{self.name} line {self._numbers[index]}"
