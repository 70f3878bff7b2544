"""Notice a stop string in a growing completion, without decoding it for every token."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice

_PART_OF_A_CHARACTER = "\ufffd"


class StopStrings:
    def __init__(self, strings: Sequence[str], decode: Callable[[list[int]], str]) -> None:
        self.strings, self._decode = tuple(strings), decode
        self._endings = {string[-1] for string in strings} | {_PART_OF_A_CHARACTER}
        # A token with any text has at least a byte, and a tokenizer may strip the first one's.
        self._reach = max((len(string.encode()) for string in strings), default=0) + 1
        # Twice, since the space that begins a word shows only after another token.
        self._text = cache(lambda token: decode([token, token]))

    def __bool__(self) -> bool:
        return bool(self.strings)

    def completed(self, ids: list[int]) -> bool:
        """Whether the text of `ids` holds a stop string, given that it did not before the last."""
        if self._endings.isdisjoint(self._text(ids[-1])):
            return False
        recent = list(islice(filter(self._text, reversed(ids)), self._reach))
        tail = self._decode(recent[::-1])
        # The tail only saves time. Cut inside a character or a word, it may read differently.
        return (_PART_OF_A_CHARACTER in tail or self._in(tail)) and self._in(self._decode(ids))

    def _in(self, text: str) -> bool:
        return any(string in text for string in self.strings)
