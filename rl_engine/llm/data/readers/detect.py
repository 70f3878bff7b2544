"""Pick the reader for a file, a data set or a list."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.data.readers import arrow
from rl_engine.llm.data.readers.csv_files import CsvRows, find_header, heads_a_table
from rl_engine.llm.data.readers.json_files import JsonRows
from rl_engine.llm.data.readers.protocol import PADDING, LineRows, MemoryRows, Rows
from rl_engine.text_files import open_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_OPENS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_OTHER_FORMATS = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip or Excel",
    b"\xd0\xcf\x11\xe0": "Microsoft Office",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
    b"ARROW1": "Feather",
    b"version https://git-lfs": "Git LFS pointer",
}


def open_rows(data: Any, columns: Sequence[str]) -> Rows | None:
    """Open the rows of `data`. Return None if it is a name, but of no file or data set.

    `columns` are those that the model may read. A table's header has one of them.
    """
    if isinstance(data, (str, os.PathLike)):
        path = Path(os.path.expanduser(data))
        if os.path.exists(path) and not path.is_dir():
            return _open_file(path, columns)
        return arrow.open_dataset(os.fspath(data), columns, held_out=False)
    if isinstance(data, Mapping):
        raise UserError(
            f"data must be a list of rows, and got a mapping with the keys {list(data)[:8]}. "
            'If those are splits, choose one, as in data["train"]'
        )
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        raise UserError(
            "data must be a path, a list of dicts or a dataset with a length; "
            f"got {type(data).__name__}"
        )
    rows = arrow.from_object(data, columns)
    return MemoryRows(data, "data") if rows is None else rows


def open_held_out(name: str, columns: Sequence[str]) -> Rows | None:
    """Open the test split of a data set that is named without a split. Otherwise return None."""
    return arrow.open_dataset(name, columns, held_out=True)


def _open_file(path: Path, columns: Sequence[str]) -> Rows:
    """Open a file by its first bytes, its suffix and its content."""
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device. Give a file, which a run can read again")
    try:
        with open(path, "rb") as binary:
            magic = binary.read(32)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if kind := next((kind for m, kind in _OTHER_FORMATS.items() if magic.startswith(m)), None):
        raise UserError(
            f"{path} is a {kind} file. Give the data as JSON Lines, JSON, CSV, TSV or Parquet"
        )
    suffix = path.suffix.lower()
    if magic.startswith(b"PAR1") or suffix == ".parquet":
        return arrow.from_parquet(path, columns)
    with open_text(path) as file:
        lines = file.readlines()
    start = "".join(lines[:100]).lstrip(PADDING)
    if suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and _OPENS_AS_JSON.match(start)):
        return JsonRows(path, lines, columns)
    if suffix == ".txt" and not _is_table(path, lines, columns):
        return LineRows(path, lines, columns)
    return CsvRows(path, lines, find_header(path, lines, columns), columns)


def _is_table(path: Path, lines: list[str], columns: Sequence[str]) -> bool:
    """Return whether a `.txt` file has a header, as one that a spreadsheet saved does."""
    filled = [line.strip(PADDING) for line in lines[:100] if line.strip(PADDING)]
    try:
        header = find_header(path, lines, columns)
    except UserError:
        # A table that lacks the column must not be trained on line by line.
        bare_names = filled and re.fullmatch(r"(\w+|\"\w+\")([,;|](\w+|\"\w+\"))+", filled[0])
        named = bare_names and re.search(r"[^\W\d]{2}", filled[0])
        return len(filled) > 1 and bool(named or all("\t" in line for line in filled))
    return heads_a_table(path, lines, header, columns)
