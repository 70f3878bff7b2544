"""Reads JSON Lines as editors, shells and Windows save it, and says what is wrong if it is not."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
DECODER = json.JSONDecoder(strict=False)  # a typed tab inside a string is not ambiguous

# Around a row: white space, the byte-order mark of a joined file, and DOS's end-of-file mark.
_PADDING = " \t\n\f\xa0\u200b\ufeff\x1a"
_OTHER_FORMATS = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip or Excel",
    b"PAR1": "Parquet",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"version https://git-lfs": "Git LFS pointer",
}
_FORM = 'JSON Lines has one whole object on each line, like {"prompt": "..."}'


def read_rows(path: Path) -> Iterator[tuple[int, Any, str]]:
    """Yield `(line number, parsed row, its text)` for each line that is not blank."""
    number = 0
    try:
        with open(path, "rb") as binary, _as_text(binary, path) as file:
            while line := file.readline(MAX_ROW_CHARACTERS + 2):
                number += 1
                try:
                    if len(line) > MAX_ROW_CHARACTERS + 1:
                        raise UserError(f"the row is over {MAX_ROW_CHARACTERS:,} characters long")
                    if line := line.strip(_PADDING):
                        yield number, _parse(line), line
                except UserError as error:
                    raise UserError(f"{path} line {number}: {error}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is cut short or damaged after line {number}: {error}") from None


def check_depth(value: Any, allowed: int) -> None:
    if isinstance(value, (dict, list, tuple)):
        if not allowed:
            raise _too_deep()
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, allowed - 1)


def _as_text(binary: io.BufferedReader, path: Path) -> io.TextIOWrapper:
    start = binary.peek(32)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{path} is a {kind} file. {_FORM}")
    encoding = json.detect_encoding(start)
    # Bytes that are not UTF-8 come through as surrogates, so that `_parse` can name their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    return io.TextIOWrapper(binary, encoding, errors)


def _parse(line: str) -> Any:
    try:
        if not line.isascii():
            line.encode()
        row, end = DECODER.raw_decode(line)
        if end < len(line):
            raise json.JSONDecodeError("Extra data", line, end)
    except UnicodeEncodeError as error:
        byte = ord(line[error.start]) & 0xFF
        raise UserError(f"byte {byte:#x} is not UTF-8. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        if line.startswith("["):
            raise UserError(f"a JSON array starts here, but {_FORM}") from None
        cause = error.msg.removesuffix(" at")
        raise UserError(f"not valid JSON ({cause} at column {error.colno}). {_FORM}") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        raise UserError("a number has too many digits. Put it in quotes") from None
    if len(line) > 2 * MAX_DEPTH and line.count("[") + line.count("{") > MAX_DEPTH:
        check_depth(row, MAX_DEPTH)
    return row


def _too_deep() -> UserError:
    return UserError(f"the row is nested more than {MAX_DEPTH} levels deep")
