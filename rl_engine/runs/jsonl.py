"""Reads and writes logs in strict JSON Lines, whose rows are in order of `step`."""

import json
import math
import mmap
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rl_engine.runs import disk

# UTF-8 cannot hold a lone surrogate, and `str.splitlines` takes the others for line ends.
_MUST_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False).encode


def plain(value: Any) -> Any:
    """Convert `value` to JSON's types. Tensors and arrays become numbers, and NaN and inf None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Append all of the rows, or none if the write fails."""
    text = "".join(_encode(plain(row)) + "\n" for row in rows)
    if not text.isascii():
        text = _MUST_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    disk.append(path, text.encode())


def read(path: Path) -> list[dict[str, Any]]:
    """Read every complete row. A line that is torn, or still being written, is left out."""
    if not path.exists():
        return []
    with open(path, "rb") as file:
        return [row for row in map(_parse, file) if row is not None]


def rewind(path: Path, step: int) -> dict[str, Any] | None:
    """Cut the file after its last complete row of `step` or earlier, and return that row."""
    if not path.exists() or not (end := path.stat().st_size):
        return None
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            row = _parse(data[start:end])
            if row is not None and row["step"] <= step:
                break
            end = start
    os.truncate(path, end)
    return row if end else None


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
