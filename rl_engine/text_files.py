"""Reads the text files that users write, whichever editor or spreadsheet saved them."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rl_engine.errors import UserError

_log = logging.getLogger(__name__)

_UNICODE = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
# The code pages that Excel saves in. A few accents fit most single-byte pages, so one of the others
# is chosen only if chardet's confidence in it is higher by more than `_LEAD`.
_LIKELY_PAGES = ("cp1252", "cp932", "cp949", "gb18030", "big5")
_OTHER_PAGES = ("cp874", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257")
_LEAD = 0.03


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` in the encoding that chardet finds. Every line ending reads as a newline."""
    import chardet

    try:
        data = path.read_bytes()
        candidates = chardet.detect_all(
            data,
            ignore_threshold=True,
            max_bytes=len(data) + 1,
            include_encodings=_UNICODE + _LIKELY_PAGES + _OTHER_PAGES,
            compat_names=False,
        )
        del data
        found = max(
            candidates, key=lambda x: x["confidence"] + _LEAD * (x["encoding"] in _LIKELY_PAGES)
        )
        if (encoding := found["encoding"]) is None:
            raise UserError(f"{path} is not a text file: it holds {found['mime_type']}")
        if encoding not in _UNICODE:
            _log.warning("%s is not UTF-8, and is read as %s", path, encoding)
        with open(path, encoding=encoding) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UserError(
            f"{path} is cut short, damaged or in an unknown encoding ({error}). Save it as UTF-8"
        ) from None


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a mapping from its pairs, and refuse a repeated key, which parsers would accept."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"the key {key!r:.60} is given more than once")
    return mapping


# Not strict, because a tab that was typed inside a string is not ambiguous.
JSON = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys)
