"""What every reader offers, and the limits that each holds a row to."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

MAX_ROW_CHARACTERS = 16_000_000
TOO_LONG = f"the row is over {MAX_ROW_CHARACTERS:,} characters long"
# Around a row: white space, the byte-order mark of a joined file, and DOS's end-of-file mark.
PADDING = " \t\n\f\xa0\u200b\ufeff\x1a"


class Rows(Protocol):
    """Rows as the user wrote them. `scan` comes first, and may be repeated."""

    name: str
    """What messages call the whole."""
    source: str | None
    """What opens the same rows in another process, if anything does."""

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        """Give all the content to `digest`, and yield `(index, row)` for the caller to check.

        A row may be left out if it is sure to pass whenever one that was yielded does.
        """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """A row that the caller may change."""

    def where(self, index: int) -> str:
        """Where the user can find a row, as in "train.jsonl line 7"."""
