"""Lists and objects that were saved as text, as a table's cells hold them."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from rl_engine._text_files import JSON
from rl_engine.errors import UserError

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
    """Parse `value` if it is text that opens as an object or a list of them does."""
    if not (isinstance(value, str) and OPENS_AN_OBJECT.match(value)):
        return value
    if (parsed := parse_literal(value)) is None:
        raise UserError(f"{name} starts like JSON but is not: {value!r:.80}")
    return parsed


def check_depth(value: Any, allowed: int = MAX_DEPTH) -> None:
    if isinstance(value, (dict, list, tuple, Mapping)):
        if not allowed:
            raise UserError(TOO_DEEP)
        for item in value.values() if isinstance(value, (dict, Mapping)) else value:
            if type(item) is not str:
                check_depth(item, allowed - 1)


def may_be_too_deep(text: str) -> bool:
    """A test of a row's JSON that spares nearly all rows the walk of `check_depth`."""
    return len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH
