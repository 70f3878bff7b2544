"""Matches the names of columns however people have typed them."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from rl_engine.errors import UserError


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """A column's name without what people vary in typing it: `Ground Truth ` is `ground_truth`."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())
    return "_".join(words) or name


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The one of `columns` that is `name`, or else the only one that is typed much like it."""
    alike = [column for column in columns if folded(column) == folded(name)]
    if name in alike:
        return name
    if len(alike) > 1:
        raise UserError(f"the columns {alike!r:.200} could each be {name!r}. Rename all but one")
    return alike[0] if alike else None


def spellings(columns: Iterable[str]) -> list[list[str]]:
    """Each group of names that differ only in case and in what separates their words.

    This is narrower than `folded`, to which `C++` and `C#` are alike.
    """
    groups: dict[str, list[str]] = {}
    for column in columns:
        groups.setdefault(re.sub(r"[\s_-]+", "_", column.strip().casefold()), []).append(column)
    return [group for group in groups.values() if len(group) > 1]
