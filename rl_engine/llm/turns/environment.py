"""Wrap a user's environment: make its instances, call their methods and check the results."""

import inspect
import math
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, NamedTuple

from PIL.Image import Image

from rl_engine import user_code
from rl_engine.errors import UserError
from rl_engine.llm.concurrency import Task, TimedOutError
from rl_engine.llm.data.cells import copied
from rl_engine.llm.rewards.values import as_float
from rl_engine.llm.turns.tools import VARIADIC, Tool

_TEXT_ONLY = "but only text is supported there. Images can be only in a row's prompt"


class StepResult(NamedTuple):
    """What an environment's `step` returned."""

    observation: str
    reward: float | None
    done: bool


class Environment:
    """A user's environment, whose `step` answers each turn or whose public methods are tools.

    The second is TRL's convention. Instances are made once and reset often, since one may hold a
    connection.

    Attributes:
        steps: whether `step` answers the model.
        scores: whether `get_reward` scores each finished episode.
        seeded: whether `reset` names a parameter `seed`.
    """

    def __init__(self, given: Any) -> None:
        self._factory = (
            user_code.load_object(given, "environment") if isinstance(given, str) else given
        )
        if isinstance(given, Mapping):
            raise UserError(
                "environment must be one class, not a dict of several. To mix tasks, let its reset "
                "choose one by a column of the row"
            )
        if not callable(self._factory):
            raise UserError(
                "environment must be a class, or a function that makes an instance, since each "
                f"sample needs its own; got an instance of {type(given).__name__}"
            )
        self.name: str = getattr(self._factory, "__name__", type(self._factory).__name__)
        first = self._make()
        self.name, self._idle = type(first).__name__, [first]
        if not callable(getattr(first, "reset", None)):
            raise UserError(f"environment {self.name} has no method reset")
        self._reset = inspect.signature(first.reset).parameters
        self.seeded = "seed" in self._reset
        self.scores = callable(getattr(first, "get_reward", None))
        self.steps = callable(step := getattr(first, "step", None)) and not _returns_text(step)
        # Listed on the class, so that no property is evaluated.
        methods = [] if self.steps else inspect.getmembers(type(first), inspect.isfunction)
        self.tools = [
            Tool(getattr(first, name), name)
            for name, _ in methods
            if name not in ("reset", "get_reward") and not name.startswith("_")
        ]

    def instances(self, count: int) -> list[Any]:
        """Return `count` instances, making new ones if needed."""
        while len(self._idle) < count:
            self._idle.append(self._make())
        if len({id(instance) for instance in self._idle}) < len(self._idle):
            raise UserError(f"environment {self.name}: its factory must make a new one each time")
        return self._idle[:count]

    def reserve(self, instances: list[Any]) -> Callable[[], None]:
        """Keep these instances from other rollouts, until the returned function is called."""
        ids = set(map(id, instances))
        held = [instance for instance in self._idle if id(instance) in ids]
        self._idle = [instance for instance in self._idle if id(instance) not in ids]
        return lambda: self._idle.extend(held)

    def discard(self, instance: Any) -> None:
        """Never use this instance again, since a call that timed out may still be changing it."""
        self._idle = [other for other in self._idle if other is not instance]

    def reset(self, instance: Any, row: Mapping[str, Any], seed: int) -> Task[str]:
        """Reset an instance with the row's columns that it accepts, and return the observation."""
        keywords = {"seed": seed, **row} if self.seeded else dict(row)
        for name, parameter in self._reset.items():
            needed = parameter.kind not in VARIADIC and parameter.default is parameter.empty
            if needed and name not in keywords:
                raise UserError(
                    f"environment {self.name}: reset needs the argument {name!r}, but the row's "
                    f"columns are {', '.join(row)}"
                )
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._reset.values()):
            keywords = {name: value for name, value in keywords.items() if name in self._reset}
        result = yield from self._call(instance, "reset", **copied(keywords))
        if isinstance(result, tuple) and len(result) == 2:  # Gymnasium's, with an info
            result = result[0]
        return self._text(result, "reset")

    def step(self, instance: Any, action: str) -> Task[StepResult]:
        """Give the model's turn to an instance."""
        result = yield from self._call(instance, "step", action)
        if isinstance(result, tuple | list) and 3 <= len(result) <= 5:
            flags = result[2 : 4 if len(result) == 5 else 3]
            if all(_is_flag(flag) for flag in flags):
                done = any(flags)
                observation = "" if done else self._text(result[0], "step")
                return StepResult(observation, self._reward(result[1], "step"), done)
        raise UserError(
            f"environment {self.name}: step must return (observation, reward, done), or "
            f"Gymnasium's five values; it returned {result!r:.80}"
        )

    def final_reward(self, instance: Any) -> Task[float | None]:
        """Ask an instance for the reward of its finished episode."""
        return self._reward((yield from self._call(instance, "get_reward")), "get_reward")

    def _make(self) -> Any:
        try:
            return self._factory()
        except (Exception, SystemExit) as error:
            cause = user_code.describe(error)
            raise UserError(f"environment {self.name}: making it raised {cause}") from error

    def _call(
        self, instance: Any, method: str, /, *args: Any, **keywords: Any
    ) -> Generator[Callable[[], Any], Any, Any]:
        try:
            return (yield partial(getattr(instance, method), *args, **keywords))
        except TimedOutError as error:
            raise UserError(
                f"environment {self.name}: {method} {error}. If it needs longer, raise "
                "--tool-timeout"
            ) from None
        except Exception as error:
            cause = user_code.describe(error)
            raise UserError(f"environment {self.name}: {method} raised {cause}") from error

    def _text(self, observation: Any, method: str) -> str:
        if observation is None:
            return ""
        if (text := text_of(observation, f"environment {self.name}: {method}")) is None:
            raise UserError(
                f"environment {self.name}: the observation from {method} must be text or None; "
                f"it was {observation!r:.80}"
            )
        return text

    def _reward(self, value: Any, method: str) -> float | None:
        if value is None:
            return None
        if (number := as_float(value)) is not None and not math.isnan(number):
            return number
        raise UserError(
            f"environment {self.name}: the reward from {method} must be a finite number or None; "
            f"it was {value!r:.80}"
        )


def text_of(value: Any, source: str) -> str | None:
    """Return the text of a string or of a list of content parts, or None for any other value."""
    if isinstance(value, str):
        return value
    items = value.values() if isinstance(value, Mapping) else value
    several = isinstance(value, Mapping | list | tuple)
    if any(isinstance(item, Image) for item in (items if several else [value])):
        raise UserError(f"{source} returned an image, {_TEXT_ONLY}")
    if not (isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value)):
        return None
    for part in value:
        kind = part.get("type")
        if kind in ("image", "image_url", "video", "audio") and (kind in part or len(part) == 1):
            raise UserError(f"{source} returned {kind} content, {_TEXT_ONLY}")
    is_text = all(x.get("type") == "text" and isinstance(x.get("text"), str) for x in value)
    return "".join(part["text"] for part in value) if is_text else None


def _returns_text(method: Any) -> bool:
    """Return whether `step` is annotated to return text, and so is a tool that has that name."""
    return inspect.signature(method).return_annotation in (str, "str")


def _is_flag(value: Any) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    return isinstance(value, int) and value in (0, 1)
