"""A plain text file, with a row on each line."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.readers._rows import MAX_ROW_CHARACTERS, PADDING, TOO_LONG


class LineRows:
    """Each line that is not blank is a prompt, or a `text` if that is among `columns`.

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
