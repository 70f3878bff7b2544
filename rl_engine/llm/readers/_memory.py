"""Rows that a script holds: a list of dicts, or anything else with a length and an index."""

import copy
import gc
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm._literals import MAX_DEPTH, TOO_DEEP
from rl_engine.llm.readers._rows import MAX_ROW_CHARACTERS, TOO_LONG

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})
_HASHED_TOGETHER = 1000


class MemoryRows:
    """Copies the rows, so that what the script does with them later changes nothing."""

    def __init__(self, rows: Any, name: str, source: str | None = None) -> None:
        self.name, self.source = name, source
        if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame iterates its columns
            if not rows.columns.is_unique:
                raise UserError(f"{name}: two of the columns {list(rows.columns)} share a name")
            rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
        self._rows: list[Any] = []
        given = rows if isinstance(rows, Iterable) else (rows[i] for i in range(len(rows)))
        collecting = gc.isenabled()
        gc.disable()  # or it walks millions of new containers again and again, and frees none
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


def copied(value: Any, levels: int = sys.maxsize) -> Any:
    """A copy of the containers and arrays in `value`. Other objects, which may not copy, stay."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    is_list = kind in (list, tuple, set)
    if not (is_list or kind is dict or isinstance(value, Mapping)):
        return copy.deepcopy(value) if hasattr(value, "tolist") else value
    if not levels:
        raise UserError(TOO_DEEP)
    if is_list:
        return kind([copied(item, levels - 1) for item in value])
    result = dict(value)
    for key, item in result.items():
        if type(item) not in _IMMUTABLE:
            result[key] = copied(item, levels - 1)
    return result


def _stable(value: Any) -> Any:
    """A stand-in for a value that JSON lacks, free of addresses and of hash order."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)


_encode = json.JSONEncoder(default=_stable, skipkeys=True, ensure_ascii=False).encode
