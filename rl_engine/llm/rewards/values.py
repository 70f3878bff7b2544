"""Check what a reward function returns, and assign it to the tokens of each sample."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from rl_engine.errors import UserError

_FLOAT32_MAX = 3.4028234e38
_PARTS = ("score", "per_turn", "per_token")


@dataclass(frozen=True)
class CompletionShape:
    """A completion of `length` tokens, of which the model wrote those in `turns`."""

    length: int
    turns: Sequence[range]

    @property
    def written(self) -> int:
        return sum(map(len, self.turns))


@dataclass(frozen=True)
class RewardValue:
    """One function's reward for one sample."""

    total: float
    """NaN if unscored."""
    by_token: list[float] | None = None
    """One value for each token that the model wrote; None for a plain number."""
    notes: Mapping[Any, Any] = field(default_factory=dict)
    """The other entries of a dict, to be logged."""


def listed(result: Any, most: int) -> Any:
    """Convert an array, a generator or another ordered collection, and nothing else, to a list."""
    if hasattr(result, "tolist"):
        return result.tolist()
    if isinstance(result, Iterator):
        return list(itertools.islice(result, most + 1))
    ordered = isinstance(result, Iterable) and not isinstance(result, (str, bytes, Mapping, Set))
    return list(result) if ordered else result


def read_values(
    name: str, result: Any, shapes: Sequence[CompletionShape], first: int = 0
) -> list[RewardValue]:
    """Check what the function `name` returned for a batch's completions from `first` on."""
    if not isinstance(result, list):
        raise UserError(
            f"reward function {name!r} must return a list with one number (or None) for each "
            f"completion; it returned {result!r:.80}"
        )
    if len(result) != len(shapes):
        raise UserError(
            f"reward function {name!r} returned {len(result)} values for {len(shapes)} completions"
        )
    values = []
    for index, (given, shape) in enumerate(zip(result, shapes, strict=True), first):
        try:
            values.append(_value(given, shape))
        except UserError as error:
            raise UserError(
                f"reward function {name!r} returned {given!r:.80} for completion {index}. {error}"
            ) from None
    return values


def _value(given: Any, shape: CompletionShape) -> RewardValue:
    if isinstance(given, (list, tuple)):
        raise UserError(
            'Return one number, or say what these are for: {"per_token": [...]} or '
            '{"per_turn": [...]}'
        )
    if not isinstance(given, Mapping):
        return RewardValue(_number(given))
    if not any(part in given for part in _PARTS):
        raise UserError('A dict must hold "score", "per_turn" or "per_token"')
    notes = {key: item for key, item in given.items() if key not in _PARTS}
    score = _number(given.get("score"))
    if given.get("per_turn") is None and given.get("per_token") is None:
        return RewardValue(score, None, notes)

    placed = [(shape.written - 1, score)]
    if given.get("per_turn") is not None:
        by_turn = _numbers(given["per_turn"], "per_turn", len(shape.turns), "turns")
        ends = itertools.accumulate(map(len, shape.turns))
        placed += [(end - 1, value) for end, value in zip(ends, by_turn, strict=True)]
    if given.get("per_token") is not None:
        placed += enumerate(_written(given["per_token"], shape))
    placed = [(place, value) for place, value in placed if not math.isnan(value)]
    by_token = [0.0] * shape.written
    for place, value in placed if by_token else ():
        by_token[max(place, 0)] += value
    return RewardValue(
        math.fsum(value for _, value in placed) if placed else math.nan, by_token, notes
    )


def _written(given: Any, shape: CompletionShape) -> list[float]:
    """Check per-token rewards, and return those of the tokens that the model wrote."""
    values = _numbers(given, "per_token", shape.length, "completion_ids")
    own = [index for turn in shape.turns for index in turn]
    for index in sorted(set(range(shape.length)).difference(own)):
        if abs(values[index]) > 0:
            raise UserError(
                f"The model did not write token {index}, so its reward must be 0. The argument "
                "turn_ranges says which it wrote"
            )
    return [values[index] for index in own]


def _numbers(given: Any, part: str, count: int, of: str) -> list[float]:
    values = listed(given, count)
    if not isinstance(values, list) or len(values) != count:
        got = len(values) if isinstance(values, list) else type(values).__name__
        raise UserError(f'"{part}" must have a value for each of its {count} {of}; got {got}')
    return list(map(_number, values))


def _number(value: Any) -> float:
    if (number := math.nan if value is None else as_float(value)) is None:
        raise UserError("Return a finite number, or None to leave a completion unscored")
    return number


def as_float(value: Any) -> float | None:
    """Return `value` as a float, or None if it is no number or is too large for fp32. NaN stays."""
    try:
        return None if math.fabs(value) > _FLOAT32_MAX else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
