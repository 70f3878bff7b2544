"""Parse a sampled turn into a message: its answer, its reasoning and its tool calls."""

import re
from collections.abc import Callable
from typing import NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template import calls as forms
from rl_engine.llm.data.chat_template.calls import Call, Malformed
from rl_engine.llm.data.chat_template.layout import THINK, Layout
from rl_engine.llm.data.chat_template.rendering import (
    ANSWER,
    QUESTION,
    SAID,
    Renderer,
    any_of,
    calling,
)


class Reply(NamedTuple):
    """What a model said in one turn."""

    content: str
    """The text outside the calls and the reasoning. A malformed call stays in it."""
    reasoning: str | None = None
    calls: tuple[Call | Malformed, ...] = ()


class Answer(str):
    """Text that follows reasoning which the prompt opened, and so is known to be the answer.

    After that prompt, the same words as a plain `str` would count as reasoning that was cut off.
    """

    __slots__ = ()


class ReplyReader:
    """Reads turns of one layout. In a run with no tools, a call stays in the text.

    Attributes:
        has_own_parser: whether the tokenizer has a usable response template, which is preferred.
        needed: whether a turn can hold more than its answer.
    """

    def __init__(self, renderer: Renderer, layout: Layout) -> None:
        self._renderer, self._layout = renderer, layout
        self._tools = tools = renderer.tools
        # A call that is only thought about must not run, whatever the template knows.
        self._reasoning = layout.reasoning or (THINK if tools else None)
        starts = [forms.START] if tools else []
        if self._reasoning:
            starts.append(f"(?P<reasoning>{re.escape(self._reasoning.opening)})")
        self._start = re.compile("|".join(starts) or "(?!)")
        # A channel may have other names than the dummy chat's, such as commentary for final.
        self._framing = re.compile(re.sub(r"\w+(?=<)", r"\\w+", any_of(layout.framing).pattern))
        self.has_own_parser = self._own_parser_fits() and not (tools and self._own_parser_garbles())
        self.needed = bool(self._reasoning or layout.framing or self.has_own_parser)

    def read(self, text: str, prompt: str, *, cut: bool, clean: Callable[[str], str]) -> Reply:
        """Parse `text`, which has its special tokens and follows `prompt`.

        `cut` says that sampling stopped it short, and `clean` removes special tokens.
        """
        if not self.needed:
            return Reply(self._unpadded(clean(self.without_end(text))))
        content, reasoning, calls = self._split(self.without_end(text), self.opened(prompt), cut)
        # transformers' parser takes reasoning that was never closed for an answer.
        if self.has_own_parser and (content.strip() or calls):
            own = self._parsed(text, prompt)
            if own is None and self._tools and not calls:
                calls = [Malformed(forms.UNREADABLE)]
            elif own is not None and own.calls and not self._tools:
                calls = [*own.calls]  # Nothing runs them, so their text stays for the rewards.
            elif own is not None and len(own.calls) >= len(calls):
                content, reasoning, calls = own.content, own.reasoning or reasoning, [*own.calls]
        content = clean(self._framing.sub("", content))
        has_parts = reasoning is not None or calls or self._layout.framing
        content = content.strip() if has_parts else self._unpadded(content)
        return Reply(content, clean(reasoning or "").strip() or None, tuple(calls))

    def without_end(self, text: str) -> str:
        """Remove the marker that ends the turn."""
        ended = text.rstrip()
        return next((ended.removesuffix(e) for e in self._layout.ends if ended.endswith(e)), text)

    def opened(self, prompt: str) -> bool:
        """Return whether the prompt leaves the model inside its reasoning."""
        if self._reasoning is None:
            return False
        opening, closing = self._reasoning
        # A tag before the header is in a user's words, such as "reason inside <think>".
        begun = self.begun(prompt)
        return prompt.rstrip().endswith(opening) or begun.rfind(opening) > begun.rfind(closing)

    def begun(self, prompt: str) -> str:
        """Return what follows the assistant's last header in a prompt."""
        header = self._layout.header
        return prompt.rpartition(header)[2] if header and header in prompt else ""

    def with_opening(self, text: str, prompt: str, *, cut: bool) -> str:
        """Return a turn with the opening tag of its reasoning, if the prompt wrote that tag."""
        text, begun = self.without_end(text), self.begun(prompt).lstrip()
        if self._reasoning is None:
            return text
        opening, closing = self._reasoning
        tag = re.match(rf"{re.escape(opening)}\s*", begun)
        if not tag or closing in begun or text.lstrip().startswith(opening):
            return text
        return tag[0] + text if self._starts_with_reasoning(text, cut) else text

    def turn_so_far(self, text: str) -> str:
        """Return the tag with which a plain-text prompt has opened the reasoning, if it has."""
        return self._reasoning.opening if self._reasoning and self.opened(text) else ""

    def _starts_with_reasoning(self, text: str, cut: bool) -> bool:
        """Return whether a turn whose prompt opened the reasoning begins with some."""
        closed = self._reasoning is not None and self._reasoning.closing in text
        return cut or closed or not self._layout.answers_unclosed

    def _unpadded(self, content: str) -> str:
        lead, trail = self._layout.padding
        return content.removeprefix(lead).removesuffix(trail)

    def _split(
        self, text: str, opened: bool, cut: bool
    ) -> tuple[str, str | None, list[Call | Malformed]]:
        """Split a turn into its content, its reasoning and its calls."""
        opening, closing = self._reasoning or ("", "")
        thoughts: list[str] = []
        if opened and self._starts_with_reasoning(text, cut):
            thought, _, text = text.partition(closing)
            thoughts.append(thought.strip().removeprefix(opening))
        content, at = "", 0
        calls: list[Call | Malformed] = []
        while start := self._start.search(text, at):
            if start.lastgroup == "reasoning":
                thought, _, rest = text[start.end() :].partition(closing)
                thoughts.append(thought)
                # Slicing lets a call that must open the answer do so.
                content, text, at = content + text[: start.start()], rest, 0
                continue
            found, end = forms.read_calls(start, self._tools)
            calls += found
            if end is None:
                at = max(start.end(), start.start() + 1)
            else:
                content, text, at = content + text[: start.start()], text[end:], 0
        rest = self._framing.sub("", text).strip()
        if (
            cut
            and self._layout.framing
            and any(markup.startswith(rest) for markup in (opening, *self._layout.framing))
        ):
            text = ""  # It stopped inside the markup.
        reasoning = "\n".join(thought.strip() for thought in thoughts) if thoughts else None
        return content + text, reasoning, calls

    def _own_parser_fits(self) -> bool:
        """Test the tokenizer's response template, which may be meant for another chat template."""
        if not getattr(self._renderer.tokenizer, "response_template", None):
            return False
        try:
            prompt, _, text = self._renderer.turn([QUESTION, ANSWER], {})
        except UserError:
            return not self._renderer.source
        own = self._parsed(text.removesuffix(self._layout.surplus).rstrip(), prompt)
        return own is not None and self.without_end(own.content).strip() == SAID

    def _own_parser_garbles(self) -> bool:
        """Test whether it misreads an argument that we read, as TRL's for LFM2 does a quote."""
        call = Call("probe", {"x": "it's (a=1),\nb"})
        try:
            prompt, _, text = self._renderer.turn([QUESTION, calling(call)], {})
        except UserError:
            return False
        own = self._parsed(text.rstrip(), prompt)
        ours = self._split(text, self.opened(prompt), cut=False)[2]
        return ours == [call] and (own is None or own.calls != (call,))

    def _parsed(self, text: str, prompt: str) -> Reply | None:
        """Parse with the tokenizer's own response template. Return None if that fails."""
        parse = self._renderer.tokenizer.parse_response
        try:
            message = parse(text, prefix=prompt, tools=self._tools)
        except Exception:  # it runs the model's own patterns on whatever was sampled
            return None
        calls = forms.calls_of(message)
        reasoning = message.get("reasoning_content") or message.get("thinking")
        return Reply(str(message.get("content") or ""), reasoning and str(reasoning), tuple(calls))
