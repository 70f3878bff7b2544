"""Find how a template lays out an assistant's turn, by rendering dummy chats."""

from dataclasses import dataclass
from typing import NamedTuple

from rl_engine.llm.data.chat_template.rendering import (
    ANSWER,
    ASKED,
    MARK,
    QUESTION,
    SAID,
    THOUGHT,
    Renderer,
    call_id,
    calling,
)


class Reasoning(NamedTuple):
    """The strings around a model's reasoning."""

    opening: str
    closing: str


THINK = Reasoning("<think>", "</think>")
# No dummy chat shows the pair if a template only opens or removes reasoning, or if only the
# tokenizer knows of it, as special tokens.
_KNOWN = (THINK, Reasoning("<|channel>thought", "<channel|>"), Reasoning("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Layout:
    """What a template writes around an assistant's words. A part that it lacks is empty."""

    header: str = ""
    """The text from the end of a user's words to the start of the assistant's turn."""
    ends: tuple[str, ...] = ()
    """The markers that end a turn, with or without tool calls."""
    respelled: tuple[str, str] = ("", "")
    """The marker that ends the last answer, and the one that replaces it once the chat goes on."""
    surplus: str = ""
    """What follows the last turn's end and is not the assistant's, such as the next header."""
    reasoning: Reasoning | None = None
    framing: tuple[str, ...] = ()
    """Markup within a turn that is no part of the answer, such as a channel's name."""
    padding: tuple[str, str] = ("", "")
    """The white space before and after the answer."""
    answers_unclosed: bool = False
    """Whether an answer may follow the prompt's opening of the reasoning with no closing."""


def find_layout(renderer: Renderer) -> Layout:
    """Work out the layout of the renderer's template."""
    asked = renderer.attempt([QUESTION], "prompt").partition(ASKED)[2]
    answered = renderer.attempt([QUESTION, ANSWER]).partition(ASKED)[2]
    before, shown, after = answered.partition(SAID)
    if not shown:
        return Layout()
    thinking = {**ANSWER, "reasoning_content": THOUGHT, "thinking": THOUGHT}
    thought = renderer.attempt([QUESTION, thinking]).partition(ASKED)[2].partition(SAID)[0]
    header = renderer.shared_start(asked, before, thought or before)
    reasoning, separator = _reasoning(renderer, header, thought)
    head = before.removeprefix(header)
    if reasoning:  # A prompt may open or close the reasoning, which is part of the turn.
        header = header.partition(reasoning.opening)[0].rstrip().removesuffix(reasoning.closing)
        head = head.rpartition(reasoning.closing)[2].rpartition(reasoning.opening)[2]

    followed = renderer.attempt([QUESTION, ANSWER, {"role": "user", "content": MARK}])
    following = followed.partition(SAID)[2].partition(MARK)[0]
    last, ongoing = _ends(renderer, after, following)
    foot, _, rest = after.partition(last) if last else ("", "", "")
    # gpt-oss ends an earlier turn with the marker that also ends its reasoning.
    ends = [last, "" if ongoing in separator else ongoing]
    ends += _call_ends(renderer, list(filter(None, ends)), opens_next=not last)
    spare = rest.lstrip() if rest.strip() != renderer.tokenizer.eos_token else ""

    framing = [head.strip(), foot.strip()]
    if reasoning:
        link = separator.partition(reasoning.closing)[2].removesuffix(head).strip()
        framing += [link, reasoning.closing] if link else []
    return Layout(
        header=header.strip(),
        ends=tuple(dict.fromkeys(filter(None, ends))),
        respelled=(last, ongoing),
        surplus=spare,
        reasoning=reasoning,
        framing=tuple(dict.fromkeys(filter(renderer.marker.search, framing))),
        padding=(head[len(head.rstrip()) :], foot[: len(foot) - len(foot.lstrip())]),
        answers_unclosed=reasoning is not None and reasoning.closing not in before,
    )


def _reasoning(renderer: Renderer, header: str, thought: str) -> tuple[Reasoning | None, str]:
    """Return the strings around the reasoning, and the text between it and the answer."""
    before, shown, separator = thought.partition(THOUGHT)
    if shown:
        opening = before.removeprefix(header).strip()
        if not opening and (markers := list(renderer.marker.finditer(before))):
            opening = before[markers[-1].start() :].strip()  # the prompt has opened it
        closing = next(iter(renderer.marker.findall(separator)), separator.strip())
        if opening and closing:
            return Reasoning(opening, closing), separator
    added = renderer.tokenizer.added_tokens_decoder.values()
    known = renderer.source + " ".join(token.content for token in added if token.special)
    named = (pair for pair in _KNOWN if any(text in known for text in pair))
    return next(named, None), ""


def _ends(renderer: Renderer, after: str, following: str) -> tuple[str, str]:
    """Return the marker that ends an answer when it is last, and when a user's message follows."""
    last, ongoing = renderer.marker.findall(after), renderer.marker.findall(following)
    if last and (not ongoing or ongoing[: len(last)] == last) and following.startswith(after):
        return last[-1], last[-1]  # Command R's closes the response, and then the turn.
    if last:
        return last[0], ongoing[0] if ongoing else last[0]
    # GLM's ends a turn only by opening the next.
    return "", ongoing[0] if ongoing and ongoing[0] != renderer.tokenizer.bos_token else ""


def _call_ends(renderer: Renderer, ends: list[str], *, opens_next: bool) -> list[str]:
    """Return the marker that ends a turn with a tool call, if it is not one of `ends`."""
    chat = [QUESTION, calling(("probe", {"x": SAID}))]
    _, shown, after = renderer.attempt(chat).partition(SAID)
    if not shown or not ends or any(end in after for end in ends):
        return []
    if not opens_next:
        return renderer.marker.findall(after)[-1:]
    result = {"role": "tool", "name": "probe", "tool_call_id": call_id(0), "content": MARK}
    following = renderer.attempt([*chat, result]).partition(SAID)[2].partition(MARK)[0]
    return renderer.marker.findall(following.removeprefix(after))[:1]
