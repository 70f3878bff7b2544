"""Built-in generated tasks, for trying the trainer with no data of your own."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_HELD_OUT = 32


@dataclass(frozen=True, kw_only=True)
class BuiltinTask:
    """The rows of a built-in task. The built-in reward of the same name scores them."""

    train: Callable[[], list[dict[str, Any]]]
    held_out: Callable[[], list[dict[str, Any]]]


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


TASKS = {"arithmetic": BuiltinTask(train=lambda: _sums(False), held_out=lambda: _sums(True))}
