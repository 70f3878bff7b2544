"""Read CSV and TSV as spreadsheets and people write them. Every cell is text, exactly as typed."""

import csv
import itertools
import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.data.cells import folded, parse_object
from rl_engine.llm.data.readers.protocol import MAX_ROW_CHARACTERS, PADDING, TOO_LONG
from rl_engine.llm.data.rows import SHAPE_COLUMNS

_HEADER_LINES = 100
_DELIMITERS = ",;\t|"
# What verl keeps as objects. A cell can hold only their text.
_OBJECT_COLUMNS = ("reward_model", "extra_info")
_USUAL_COLUMNS = frozenset(
    {"id", "question", "problem", "answer", "solution", "ground_truth", "response"}
    | {"input", "output", *_OBJECT_COLUMNS}
)
_NAME = re.compile(r"[^\W\d][\w .-]*")
_SHORT_NAME = re.compile(r"(?!(?:and|or|then) )[\w.#-]+(?: [\w.#()-]+)?")
_TITLE_LINES = 3


class Header(NamedTuple):
    """The line of a table that names its columns."""

    line: int
    names: list[str]
    cells: int
    """The number of cells, with the empty ones at the end that `names` leaves out."""
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, as in `prompt, answer`."""


class _Table(NamedTuple):
    rows: list[tuple[str, ...]]
    lines: Sequence[int]


class CsvRows:
    """The rows below a header."""

    def __init__(
        self, path: Path, lines: list[str], header: Header, columns: Sequence[str]
    ) -> None:
        self.name = str(path)
        self.source: str | None = str(path.absolute())
        self._header = header
        if repeated := [name for name, n in Counter(header.names).items() if name and n > 1]:
            raise UserError(f"{path} line {header.line}: two columns are named {repeated[0]!r:.60}")
        self._objects = [name for name in header.names if folded(name) in _OBJECT_COLUMNS]
        with _long_cells():
            read = self._read_tabs if header.delimiter == "\t" else self._read
            self._cells, self._lines = read(lines)
        self._refuse_second_header(_wanted(columns))

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        digest(json.dumps(self._header.names).encode())
        for start in range(0, len(self), 10_000):
            digest(json.dumps(self._cells[start : start + 10_000]).encode())
        return ((index, self[index]) for index in range(len(self)))

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: int) -> Any:
        row: dict[str, Any] = dict(zip(self._header.names, self._cells[index], strict=False))
        row.pop("", None)  # pandas' index, or a margin
        for name in self._objects:
            row[name] = parse_object(row[name], f"{self.where(index)}: {name!r}")
        return row

    def where(self, index: int) -> str:
        return f"{self.name} line {self._lines[index]}"

    def _read_tabs(self, lines: list[str]) -> _Table:
        """Read TSV with or without quoting, since many programs write it with none."""
        try:
            quoted = self._read(lines)
        except UserError as error:
            try:
                return self._read(lines, csv.QUOTE_NONE)
            except UserError:
                raise error from None
        rows = zip(quoted.rows, quoted.lines, strict=True)
        if not (line := next((n for row, n in rows if "\n" in "".join(row)), None)):
            return quoted
        try:
            bare = self._read(lines, csv.QUOTE_NONE)
        except UserError:
            return quoted
        raise UserError(
            f'{self.name} line {line}: if the " there opens a cell of several lines, the file has '
            f"{len(quoted.rows)} rows, and if it is part of the text, {len(bare.rows)}. Save the "
            "data as CSV or JSON Lines"
        )

    def _read(self, lines: list[str], quoting: Any = csv.QUOTE_MINIMAL) -> _Table:
        header = self._header
        rows, numbers = [], array("q")
        reader = csv.reader(
            itertools.islice(lines, header.line, None),
            delimiter=header.delimiter,
            skipinitialspace=header.spaced,
            quoting=quoting,
            strict=True,
        )
        width, last, line = len(header.names), header.names[-1], header.line + 1
        padded, first_padded = 0, None
        try:
            for cells in reader:
                text = "".join(cells)
                if len(text) > MAX_ROW_CHARACTERS:
                    raise UserError(f"{self.name} line {line}: {TOO_LONG}")
                if text.strip(PADDING):
                    if len(cells) != width:
                        if len(cells) < width or "".join(cells[width:]).strip(PADDING):
                            raise self._width_error(cells, line)
                        if len(cells) > header.cells:
                            padded, first_padded = padded + 1, first_padded or (cells, line)
                        cells = cells[:width]
                    # Files that were joined repeat the header.
                    if last not in cells[-1] or _stripped(cells) != header.names:
                        rows.append(tuple(cells))
                        numbers.append(line)
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(f"{self.name} line {line}: {TOO_LONG}") from None
            cause = "is never closed" if "end of data" in str(error) else "has text after it"
            raise UserError(
                f"{self.name} line {line}: a quoted cell {cause}. Put the whole cell in quotes, "
                'and write a quote inside it as ""'
            ) from None
        # If only some rows have an extra empty cell, a `1,000` may have shifted their cells.
        if first_padded and padded < len(rows):
            raise self._width_error(*first_padded)
        return _Table(rows, numbers)

    def _width_error(self, cells: list[str], line: int) -> UserError:
        names, delimiter = self._header.names, self._header.delimiter
        advice = (
            f"Put a cell that holds {delimiter!r} in quotes"
            if len(cells) > len(names)
            else f"Quote a cell of several lines, and keep the {delimiter!r} of an empty one"
        )
        count = f"{len(cells)} cells" if len(cells) > 1 else f"{len(cells)} cell"
        return UserError(
            f"{self.name} line {line}: the row has {count} where "
            f"the header, on line {self._header.line}, has {len(names)}: {cells!r:.80}. {advice}"
        )

    def _refuse_second_header(self, wanted: set[str]) -> None:
        """Raise if a row could be the header too, as the one below a title `Prompt:,v2` could."""
        names, rows = self._header.names, self._cells
        places = {folded(name): i for i, name in enumerate(names) if folded(name) in wanted}
        # A label may stand several lines above the real header; another title, just above it.
        labelled = any(names[place].endswith(":") for place in places.values())
        candidates = [
            index
            for index, cells in enumerate(rows[: _HEADER_LINES if labelled else 1])
            for cell in _stripped(cells)
            if (folded(cell) in wanted if labelled else cell in places and cell not in names)
        ]
        known = wanted | _USUAL_COLUMNS
        strange = [name for name in names if name and folded(name) not in known]
        first = {*map(folded, _stripped(rows[0]))} if rows else set()
        if first and first <= known and (labelled or (strange and len(first) > 1)):
            candidates.append(0)
        # Files that were joined may have other columns beside the same ones.
        alike: Sequence[int] = range(len(rows) if len(names) > 1 else min(len(rows), 1))
        for name, place in places.items():
            alike = [index for index in alike if rows[index][place].strip(PADDING).lower() == name]
        if (index := min([*candidates, *alike], default=None)) is not None:
            raise UserError(
                f"{self.where(index)}: {list(rows[index])!r:.80} could be the header, and so could "
                f"line {self._header.line}, {names!r:.80}. Remove one of them"
            )
        if labelled and not all(name.endswith(":") for name in strange):
            raise UserError(
                f"{self.name} line {self._header.line}: {names!r:.80} could be the header, or a "
                "label and its value. Remove the line, or the colon if it is the header"
            )


def find_header(path: Path, lines: list[str], columns: Sequence[str]) -> Header:
    """Find the first line that names one of `columns`, which also shows what the delimiter is.

    Only titles may stand above it. A line as wide as the table is the header, whatever it names.
    """
    delimiters = ("\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ",") + _DELIMITERS
    wanted, above, found = _wanted(columns), [], None
    with _long_cells():
        for number, line in enumerate(lines[:_HEADER_LINES], 1):
            if stated := re.fullmatch(r'"?sep=(.)"?', line.strip(" \n"), re.I):  # Excel's hint
                delimiters = stated[1]
            elif line.strip(PADDING + delimiters):
                readings = [_as_header(line, number, delimiter) for delimiter in delimiters]
                named = [one for one in readings if not wanted.isdisjoint(map(folded, one.names))]
                best = max(named, key=lambda h: (len(h.names), h.delimiter in line), default=None)
                if found:  # One name alone is a title, such as "Prompt", if a wider header follows.
                    found = best if best and len(best.names) > 1 else found
                    break
                if best and len(best.names) > 1:
                    found = best
                    break
                found = best
                above += [] if best else readings
    if found and _has_only_titles_above(found, above, lines, wanted):
        return found
    if not above:
        raise UserError(f"{path} holds no prompts")
    likeliest = max(above, key=lambda one: len(one.names))
    raise UserError(
        f"{path} has no header with a column {' or '.join(map(repr, columns))}. The likeliest is "
        f"{likeliest.names!r:.200}, on line {likeliest.line}. Add a header, leave a blank line "
        "below a title, or name the column of prompts with --prompt-column"
    )


def heads_a_table(path: Path, lines: list[str], header: Header, columns: Sequence[str]) -> bool:
    """Return whether `header` is a real one, and not the first of a list of prompts."""
    is_first = not "".join(lines[: header.line - 1]).strip(PADDING)
    names = [name for name in header.names if name]
    if len(header.names) == 1 or header.delimiter == "\t":
        return is_first or len(header.names) > 1
    usual = _wanted(columns) | _USUAL_COLUMNS
    known = [folded(name) in usual for name in names]
    if all(known) or (header.spaced and not is_first):
        return all(known)
    below = [line for line in lines[header.line :][:_HEADER_LINES] if line.strip(PADDING)]
    with _long_cells():
        fits = [_as_header(line, 0, header.delimiter).cells == header.cells for line in below]
    short = all(map(_SHORT_NAME.fullmatch, names))
    if not header.spaced:
        return short or known[0] or any(fits)
    if known[0] and not short and fits and all(fits):
        raise UserError(
            f"{path} line {header.line}: {names!r:.80} could be a header or a prompt. Name the "
            "file .csv if it is a table, or give the prompts as JSON Lines"
        )
    return short and any(fits)


def _has_only_titles_above(
    header: Header, above: list[Header], lines: list[str], wanted: set[str]
) -> bool:
    """Return whether `header` is surely not a row of data in which a cell happens to say `text`."""

    def blank(number: int) -> bool:
        return number > len(lines) or not lines[number - 1].strip(PADDING + header.delimiter + '"')

    width = len(header.names)
    wide = [
        one.names
        for one in above
        if one.delimiter == header.delimiter
        if len(one.names) >= width or (len(one.names) > 2 and one.cells >= width)
    ]
    names = {folded(name) for name in header.names if name}
    known = names & {*wanted, *_USUAL_COLUMNS}
    if not wide or (len(known) > 1 and known == names):
        return True
    # Below a name such as `type`, the word `text` is more likely to be a cell.
    could_be_cell = names == {"text"} and " " not in "".join(wide[0])
    if width == 1 and not could_be_cell and len({one.line for one in above}) <= _TITLE_LINES:
        return True
    could_be_header = width > 1 and all(map(_NAME.fullmatch, filter(None, wide[0])))
    set_apart = blank(header.line - 1) and not blank(header.line + 1)
    return set_apart and (len(known) > 1 or not could_be_header)


def _as_header(line: str, number: int, delimiter: str) -> Header:
    line = line.rstrip("\n")[:MAX_ROW_CHARACTERS]
    names = _stripped(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    cells = len(names)
    while names and not names[-1]:
        names.pop()
    spaced = len(names) > 1 and line.count(f"{delimiter} ") >= len(names) - 1
    return Header(number, names, cells, delimiter, spaced)


def _wanted(columns: Sequence[str]) -> set[str]:
    return {*map(folded, columns), *SHAPE_COLUMNS}


def _stripped(cells: Sequence[str]) -> list[str]:
    return [cell.strip(PADDING) for cell in cells]


@contextmanager
def _long_cells() -> Iterator[None]:
    """Raise the csv module's limit on the size of a cell during the block."""
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
