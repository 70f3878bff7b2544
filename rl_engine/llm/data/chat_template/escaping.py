"""Tokenise text that continues other tokens, and escape control tokens in a tool's output."""

from collections.abc import Callable, Iterable
from typing import Any

from rl_engine.llm.data.chat_template.rendering import any_of

# Letters and digits pass unchanged through a template's filters, such as tojson.
CUT = "Zq7cutHere4f9Xz"


class Escaper:
    """Splits control tokens in untrusted text, so that they are tokenised as plain characters.

    `escape` marks a cut inside each control token, and `encode` tokenises the two sides separately.
    So the model sees the same characters, and text without such tokens gets its usual ids.

    `template` is the source of the chat template.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        special = set(tokenizer.all_special_ids)
        added = tokenizer.added_tokens_decoder
        special |= {id_ for id_, token in added.items() if token.special}
        # Qwen's </tool_response> is not special, yet it would end the tool's message.
        marks = {i for i, t in added.items() if t.content.strip() and t.content in template}
        ids = sorted((special | marks) - {tokenizer.unk_token_id})
        self._control = dict(zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True))
        self._special = any_of(text for id_, text in self._control.items() if id_ in special)

    def escape(self, text: str) -> str:
        """Mark a cut inside each control token in `text`."""
        return CUT.join(self._pieces(text))

    def escape_only(self, text: str, tokens: Iterable[str]) -> str:
        """Mark a cut inside each of these tokens in `text`."""
        for token in tokens:
            text = text.replace(token, f"{token[0]}{CUT}{token[1:]}")
        return text

    def encode(self, text: str, start: Callable[[str], list[int]] | None = None) -> list[int]:
        """Tokenise a text with escaped parts.

        `start` tokenises the first part. Without it, the text continues other tokens.
        """
        first, *others = text.split(CUT)
        ids = (start or self._continuing)(first)
        return ids + [token for piece in others for token in self._continuing(piece)]

    def shown(self, text: str) -> str:
        """Remove the marks that `escape` added."""
        return text.replace(CUT, "")

    def without_special(self, text: str) -> str:
        """Remove the special tokens from `text`."""
        return self._special.sub("", text)

    def _pieces(self, text: str) -> list[str]:
        found = {self._control[token] for token in self._ids(text) if token in self._control}
        if not found:
            return [text]
        if len(text) == 1:
            return ["\ufffd"]
        marked = text
        for token in sorted(found):
            marked = marked.replace(token, f"{token[0]}{CUT}{token[1:]}")
        parts = [part for part in marked.split(CUT) if part]
        if len(parts) == 1:  # the tokenizer's normaliser made the token out of other characters
            parts = [text[: len(text) // 2], text[len(text) // 2 :]]
        return [piece for part in parts for piece in self._pieces(part)]

    def _continuing(self, text: str) -> list[int]:
        """Tokenise `text` without the space that some tokenizers put before the start of a text."""
        alone, line = self._ids(text), self._ids("\n")
        decode = self._tokenizer.decode
        if decode(line + alone) == decode(line) + text:
            return alone
        for lead in ("\n", "0"):  # One of the two does not merge with the text.
            before, joined = self._ids(lead), self._ids(lead + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return alone

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
