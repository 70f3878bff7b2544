"""Detect a reward function that was written to check the format of a `<think>` block.

TRL leaves that block in a message's content, so a format reward written for it looks there, and
would always score 0 if the block were under a key of its own.
"""

import re
from collections import deque
from typing import Any

from rl_engine.llm.rewards.inspection import Named, parts_of

_TAGS = (re.compile(r"<think\\?>"), re.compile(r"<\\?/think\\?>"))
_DEPTH = 5


def spells_think_block(function: Any) -> bool:
    """Return whether both tags appear in the constants of a function's code, defaults and helpers.

    A docstring does not count. Nor does anything that may hold sampled text: a list, a dict, or a
    variable or attribute that the code assigns to.
    """
    texts: list[Named] = []
    assigned: set[str] = set()
    seen: dict[int, Any] = {}
    left = deque([("", function, 0)])
    while left:
        name, value, depth = left.popleft()
        if isinstance(value, (str, re.Pattern)):
            texts.append((name, str(getattr(value, "pattern", value))))
        elif id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value
            left += [(own or name, part, depth + 1) for own, part in parts_of(value, assigned)]
    constants = [text for name, text in texts if name not in assigned]
    return all(any(map(tag.search, constants)) for tag in _TAGS)
