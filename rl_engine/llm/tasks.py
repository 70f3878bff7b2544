"""Built-in generated tasks, for trying the trainer with no data of your own."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_engine.llm._answers import canonical, reply, tagged_answer

_HELD_OUT = 32


@dataclass(frozen=True, kw_only=True)
class Task:
    """Its name in `TASKS` serves both as the data and as the reward."""

    train: Callable[[], list[dict[str, Any]]]
    held_out: Callable[[], list[dict[str, Any]]]
    reward: Callable[..., list[float]]


def arithmetic(
    completions: list[Any], answer: list[Any], prompts: list[Any] | None = None
) -> list[float]:
    """1 for the right number, less 0.01 for each other character if the text ends in it; else 0."""
    texts = map(reply, completions, prompts or [None] * len(completions))
    return [
        _score(tagged_answer(text) or text.strip(), canonical(str(right)))
        for text, right in zip(texts, answer, strict=True)
    ]


def _score(text: str, answer: str) -> float:
    last = re.search(r"(-?\d[\d,.]*?)[.!\s]*$", text)
    if last is None or last[1] != answer:
        return 0.0
    return max(1 - 0.01 * (len(text) - len(answer)), 0.5)


def _sums(held_out: bool) -> list[dict[str, Any]]:
    # 7 + 5 and 5 + 7 are one problem, so both fall on the same side of the split.
    pairs = [(a, b) for a in range(1, 20) for b in range(a, 20)]
    random.Random(0).shuffle(pairs)
    if held_out:
        problems = [(a, b) if i % 2 else (b, a) for i, (a, b) in enumerate(pairs[:_HELD_OUT])]
    else:
        problems = pairs[_HELD_OUT:] + [(b, a) for a, b in pairs[_HELD_OUT:] if a != b]
    return [
        {
            "prompt": [
                {"role": "user", "content": f"What is {a} + {b}? Answer with just the number."}
            ],
            "answer": str(a + b),
        }
        for a, b in problems
    ]


TASKS = {
    "arithmetic": Task(train=lambda: _sums(False), held_out=lambda: _sums(True), reward=arithmetic)
}
