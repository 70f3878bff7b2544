"""Rewards that need no code: exact match, a regular expression, length, and maths answers.

Each is a reward function in TRL's form. `name` is what the run logs it as. Only `Length`, and a
pattern that names the tags around it, read the model's reasoning.
"""

import itertools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

from rl_engine.errors import UserError, require
from rl_engine.llm.rewards.answers import (
    accepted,
    canonical,
    names_reasoning,
    own_messages,
    reply,
    tagged_answer,
    was_split,
)
from rl_engine.llm.rewards.functions import Count, answer_column, answers

_NUMBER = re.compile(r"\\?\$?\s*([-+]?(?:\d{1,3}(?:,\d{3}){1,30}|\d{0,99})(?:\.\d{1,99})?)\.?")
# What follows `####` in an answer, rather than in a Markdown heading such as `#### 2. Solve`.
_FINAL = re.compile(r"(?!\d+[.)]\s+\S)[-+\d.$\\({\[]|\S+$")
_HEADING = re.compile(r"^[ \t]*#{1,6}[ \t]+(.*)", re.M)
_NUMBERED = re.compile(r"\d+(?:\.\d+)*([.):]| -)?[ *]+(?=[^\W\d_])")
_INSTRUCTION = re.compile(
    r"(?:solve|simplify|check|verify|find|compute|calculate|substitute|evaluate|add|subtract"
    r"|multiply|divide)\b",
    re.I,
)
_STATES_AN_ANSWER = re.compile(r"answer|\\boxed|=", re.I)
_STEP = re.compile(r"^[ \t*#_-]*step \d+\b", re.I | re.M)
_PROSE = re.compile(r"\$.+\$|\\boxed|\\\(|\\\[|(?<![\\\w{])[A-Za-z]{2,} [A-Za-z]{2}", re.S)


class ExactMatch:
    """Scores 1 if the completion is the right answer, ignoring white space around it, and else 0.

    An `<answer>` tag stands for the completion, or with a `pattern` the first group of its last
    match does. An answer that is a list accepts any of its items, and a row with none is unscored.
    """

    by_group = True
    main_thread = True  # only there can a pattern that backtracks be interrupted

    def __init__(
        self,
        column: str | None = None,
        *,
        pattern: str | None = None,
        ignore_case: bool = False,
        name: str = "exact_match",
    ) -> None:
        self.__name__, self._column, self._ignore_case = name, column, ignore_case
        self._pattern = None if pattern is None else _compiled(pattern, ignore_case)

    def _check_columns(self, columns: Sequence[str]) -> None:
        answer_column(columns, self._column)

    def __call__(
        self,
        completions: list[Any],
        prompts: list[Any] | None = None,
        raw_completions: list[str] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        texts = _texts(completions, prompts, raw_completions, self._pattern)
        pairs = zip(texts, answers(columns, self._column), strict=True)
        return [self._score(text, accepted(right)) for text, right in pairs]

    def _score(self, text: str, rights: list[str]) -> float | None:
        if not rights:
            return None
        if not self._pattern:
            given = [text, tagged_answer(text) or ""]  # the row's answer may have the tags too
        elif matches := list(self._pattern.finditer(text)):
            given = [matches[-1][min(self._pattern.groups, 1)] or ""]
        else:
            return 0.0
        if self._ignore_case:
            given, rights = [*map(str.casefold, given)], [*map(str.casefold, rights)]
        return float(not {*map(canonical, given)}.isdisjoint(map(canonical, rights)))


class Regex:
    """Scores 1 if `pattern` is found in the completion, and else 0.

    With `full`, it must match the whole completion. `.` also matches a newline.
    """

    by_group = True
    main_thread = True

    def __init__(
        self, pattern: str, *, full: bool = False, ignore_case: bool = False, name: str = "regex"
    ) -> None:
        self.__name__, self._full = name, full
        self._pattern = _compiled(pattern, ignore_case)

    def __call__(
        self,
        completions: list[Any],
        prompts: list[Any] | None = None,
        raw_completions: list[str] | None = None,
    ) -> list[float]:
        texts = _texts(completions, prompts, raw_completions, self._pattern)
        if self._full:
            return [float(bool(self._pattern.fullmatch(text.strip()))) for text in texts]
        return [float(bool(self._pattern.search(text))) for text in texts]


class Length:
    """Scores the length n of what the model wrote. A negative weight makes it a penalty.

    With a `target`, the score is `-|n - target| / target` instead. With `min` or `max`, it is 1
    within those bounds and 0 outside them.
    """

    by_group = True

    def __init__(
        self,
        target: int | None = None,
        *,
        min: int | None = None,
        max: int | None = None,
        unit: Literal["tokens", "words", "characters"] = "tokens",
        name: str = "length",
    ) -> None:
        if unit not in ("tokens", "words", "characters"):
            raise UserError(f"unit must be tokens, words or characters; got {unit!r}")
        for label, value, least in (("target", target, 1), ("min", min, 0), ("max", max, min or 0)):
            if value is not None and (type(value) is not int or value < least):
                raise UserError(f"{label} must be a whole number, at least {least}; got {value!r}")
        self._bounded = min is not None or max is not None
        if self._bounded and target is not None:
            raise UserError("give a target, or min and max, but not both")
        self.__name__, self._unit, self._target = name, unit, target
        self._min, self._max = min or 0, float("inf") if max is None else max

    def __call__(
        self,
        completions: list[Any],
        completion_ids: list[list[int]],
        turn_ranges: list[list[range]] | None = None,
    ) -> list[float]:
        if self._unit != "tokens":
            lengths = [sum(map(self._count, own_messages(one))) for one in completions]
        elif turn_ranges is None:
            lengths = list(map(len, completion_ids))
        else:
            lengths = [sum(map(len, turns)) for turns in turn_ranges]
        if self._target is not None:
            return [-abs(n - self._target) / self._target for n in lengths]
        return [float(self._min <= n <= self._max if self._bounded else n) for n in lengths]

    def _count(self, message: Mapping[str, Any]) -> int:
        reasoning = message.get("reasoning_content") or message.get("thinking")  # or both, alike
        texts = [reasoning or "", message.get("content") or ""]
        return sum(len(text.split() if self._unit == "words" else text) for text in texts)


class MathAnswer:
    """Scores 1 if the final answer is mathematically equal to the right one, and else 0.

    The final answer is in an `<answer>` tag, or after the last `####` as in GSM8K, or else it is
    what math-verify finds. With `marked`, one with neither mark nor `\\boxed{}` scores 0. So does
    one that takes over `seconds` to read or compare, which is counted in `<name>/timeouts`. A row
    whose own answer cannot be read is unscored.
    """

    by_group = True
    main_thread = True  # math-verify's time limits are alarms

    def __init__(
        self,
        column: str | None = None,
        *,
        marked: bool = False,
        seconds: int = 5,
        name: str = "math",
    ) -> None:
        require("math_verify", "llm", "it needs math-verify")
        if type(seconds) is not int or seconds < 1:
            raise UserError(f"seconds must be a whole number, at least 1; got {seconds!r}")
        self.__name__, self._column, self._marked, self._seconds = name, column, marked, seconds

    def _check_columns(self, columns: Sequence[str]) -> None:
        answer_column(columns, self._column)

    def __call__(
        self,
        completions: list[Any],
        log_metric: Callable[..., None] | None = None,
        prompts: list[Any] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        scores: list[float | None] = []
        self._timeouts = 0
        texts = _texts(completions, prompts)
        for text, right in zip(texts, answers(columns, self._column), strict=True):
            verdicts = [self._judge(text, one) for one in accepted(right)]
            scores.append(max((float(v) for v in verdicts if v is not None), default=None))
        if log_metric:
            log_metric(f"{self.__name__}/timeouts", Count(self._timeouts))
        return scores

    def _judge(self, text: str, right: str) -> bool | None:
        text, right = _without_headings(text), reply(right)
        right, final = _marked_answer(right) or right, _marked_answer(text)
        unmarked = self._marked and final is None and "\\boxed" not in text
        given, wanted = _as_number(final or text), _as_number(right)
        if wanted is not None and (unmarked or given == wanted):
            return not unmarked  # This spares the second that importing SymPy takes.
        import math_verify

        def parse(text: str) -> list[Any]:
            return self._limited(math_verify.parse, text, parsing_timeout=self._limit()) or []

        if not (golds := parse(_as_maths(right))):
            return None
        found = [] if unmarked else parse(text if final is None else _as_maths(final))
        return any(
            self._limited(math_verify.verify, gold, one, timeout_seconds=self._limit())
            for gold, one in itertools.product(golds, found)
        )

    def _limit(self) -> int | None:
        return self._seconds if threading.current_thread() is threading.main_thread() else None

    def _limited(self, function: Callable[..., Any], *arguments: Any, **limit: Any) -> Any:
        """Call a function of math-verify, and return None if it fails or times out.

        Errors are caught here, since math-verify would print the model's raw text when it times
        out.
        """
        from math_verify.errors import TimeoutException

        try:
            return function(*arguments, raise_on_error=True, **limit)
        except TimeoutException:
            self._timeouts += 1
        except Exception:  # SymPy raises all kinds on what is not mathematics
            pass
        return None


def _compiled(pattern: str, ignore_case: bool) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL | (re.IGNORECASE if ignore_case else 0))
    except (re.error, TypeError, OverflowError) as error:
        raise UserError(f"{pattern!r} is not a regular expression: {error}") from None


def _texts(
    completions: list[Any],
    prompts: list[Any] | None,
    raw: list[str] | None = None,
    pattern: re.Pattern[str] | None = None,
) -> list[str]:
    """Return each completion's reply, or its whole text if `pattern` is about reasoning."""
    if pattern is None or not names_reasoning(pattern.pattern):
        return list(map(reply, completions, prompts or [None] * len(completions)))
    texts = []
    for index, completion in enumerate(completions):
        last = (own_messages(completion) or [{}])[-1]
        is_one = isinstance(completion, str) or len(completion) == 1
        whole = raw[index] if raw and (is_one or was_split(last)) else None
        texts.append(whole or last.get("content") or "")
    return texts


def _without_headings(text: str) -> str:
    """Drop Markdown headings and step labels, whose numbers math-verify would take for answers."""

    def kept(heading: re.Match[str]) -> str:
        title = heading[1].strip(" *\t\r")
        if words := _after_section_number(title, text[heading.end() :]):
            return words if _STATES_AN_ANSWER.search(words) else ""
        return heading[0] if _FINAL.match(title) or _STATES_AN_ANSWER.search(title) else ""

    return _STEP.sub("", _HEADING.sub(kept, text))


def _after_section_number(title: str, below: str) -> str | None:
    """Return the words of a title like `2 Solve it`, or None for an answer like `2 eggs a day`."""
    if not (number := _NUMBERED.match(title)):
        return None
    words = title[number.end() :]
    is_capitalised = words[0].isupper() and words[1:2].islower()
    goes_on = len(words.split()) > 2 or re.search(r"\d", below)
    return words if number[1] or _INSTRUCTION.match(words) or (is_capitalised and goes_on) else None


def _marked_answer(text: str) -> str | None:
    tagged = tagged_answer(text)
    return _after_mark(text) if tagged is None else _after_mark(tagged) or tagged


def _after_mark(text: str) -> str | None:
    _, mark, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0].strip(" *\t\r")
    is_word = line.rstrip(":").isalpha() and line != rest.strip()
    return line if mark and _FINAL.match(line) and not is_word and "\\boxed" not in rest else None


def _as_number(text: str) -> Fraction | None:
    match = _NUMBER.fullmatch(text.strip())
    return Fraction(match[1].replace(",", "")) if match and match[1].strip("+-") else None


def _as_maths(answer: str) -> str:
    """Put a bare answer between the delimiters that math-verify needs to read LaTeX."""
    if match := _NUMBER.fullmatch(answer):
        return match[1].replace(",", "")
    if re.fullmatch(r"-?[\d.]+e[-+]?\d{1,3}", answer):  # how Python prints 0.00001
        return "${} \\times 10^{{{}}}$".format(answer.split("e")[0], int(answer.split("e")[1]))
    has_unit = re.fullmatch(r"\\?\$?-?[\d,.]+(?: [A-Za-z]{3,}(?: an?)?)+\.?", answer)
    return answer if has_unit or _PROSE.search(answer) else f"${answer}$"


def arithmetic(
    completions: list[Any], answer: list[Any], prompts: list[Any] | None = None
) -> list[float]:
    """Score the built-in task: 0 unless the reply ends in the right number.

    If it does, the score is 1, less 0.01 for each other character, and at least 0.5.
    """
    texts = map(reply, completions, prompts or [None] * len(completions))
    return [
        _score_sum(tagged_answer(text) or text.strip(), canonical(str(right)))
        for text, right in zip(texts, answer, strict=True)
    ]


def _score_sum(text: str, answer: str) -> float:
    last = re.search(r"(-?\d[\d,.]*?)[.!\s]*$", text)
    if last is None or last[1] != answer:
        return 0.0
    return max(1 - 0.01 * (len(text) - len(answer)), 0.5)
