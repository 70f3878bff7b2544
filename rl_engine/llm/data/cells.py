"""Column names and cell values as tables hold them.

Names match however people have typed them, and lists and objects may have been saved as text.
"""

import ast
import copy
import functools
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rl_engine.errors import UserError
from rl_engine.text_files import JSON


@contextmanager
def located(where: str) -> Iterator[None]:
    """Prefix the message of a `UserError` with the place in the data that caused it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """Normalise a column's name for matching: `Ground Truth ` becomes `ground_truth`."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())
    return "_".join(words) or name


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return `name` if it is a column, or else the only column that folds to the same, or None."""
    alike = [column for column in columns if folded(column) == folded(name)]
    if name in alike:
        return name
    if len(alike) > 1:
        raise UserError(f"the columns {alike!r:.200} could each be {name!r}. Rename all but one")
    return alike[0] if alike else None


def spellings(columns: Iterable[str]) -> list[list[str]]:
    """Return each group of names that differ only in case and in what separates their words.

    This is narrower than `folded`, to which `C++` and `C#` are alike.
    """
    groups: dict[str, list[str]] = {}
    for column in columns:
        groups.setdefault(re.sub(r"[\s_-]+", "_", column.strip().casefold()), []).append(column)
    return [group for group in groups.values() if len(group) > 1]


MAX_DEPTH = 64
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
OPENS_AN_OBJECT = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")


def parse_literal(text: str) -> Any:
    """Parse JSON, or the `repr` that pandas writes. Return None if `text` is neither."""
    try:
        value = JSON.decode(text)
    except UserError:
        raise
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):  # about backslashes, which stay
                value = ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    if may_be_too_deep(text):
        check_depth([value])
    return value


def parse_object(value: Any, name: str) -> Any:
    """Parse `value` if it is text that starts like a JSON object, or like a list of objects."""
    if not (isinstance(value, str) and OPENS_AN_OBJECT.match(value)):
        return value
    if (parsed := parse_literal(value)) is None:
        raise UserError(f"{name} starts like JSON but is not: {value!r:.80}")
    return parsed


def check_depth(value: Any, allowed: int = MAX_DEPTH) -> None:
    """Raise if `value` is nested more than `allowed` levels deep."""
    if isinstance(value, (dict, list, tuple, Mapping)):
        if not allowed:
            raise UserError(TOO_DEEP)
        for item in value.values() if isinstance(value, (dict, Mapping)) else value:
            if type(item) is not str:
                check_depth(item, allowed - 1)


def may_be_too_deep(text: str) -> bool:
    """Quickly test whether JSON text needs `check_depth`. Nearly all rows do not."""
    return len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH


_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


def copied(value: Any, levels: int = sys.maxsize) -> Any:
    """Copy the containers and arrays in `value`. Other objects are shared, not copied."""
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
