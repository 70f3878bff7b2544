"""Combine a run's reward functions: check them, call them, weight their results and log each."""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.concurrency import time_limit
from rl_engine.llm.rewards.classifier import Classifier, is_classifier
from rl_engine.llm.rewards.functions import RewardBatch, RewardFunction, TrainerState
from rl_engine.llm.rewards.overlap import Groups, LocalScoring, RewardResult, Scoring
from rl_engine.llm.rewards.specs import absolute_spec, load_reward
from rl_engine.llm.rewards.values import CompletionShape, RewardValue, read_values


@dataclass(frozen=True)
class Scores:
    """The rewards of a batch. Every list has one value for each sample, and NaN means unscored."""

    total: list[float]
    by_function: dict[str, list[float]]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    by_token: list[list[float]] | None = None
    """The total, spread over the tokens that the model wrote, or None if no reward is spread.

    A turn's reward is on that turn's last token, and a plain number on the very last token.
    """


RewardCaller = Callable[[Groups], Scoring]
"""Begins to score a rollout somewhere else."""

GivenRewards = Mapping[str, Sequence[Sequence[float | None]]]
"""Rewards from elsewhere: under each name, for each sample, one for each of its first turns."""


class Rewards:
    """A weighted sum of reward functions, each a callable, a model or a spec for `load_reward`.

    Attributes:
        names: one for each function, made distinct by a suffix.
        specs: what loads each function from any working directory, or None for an object.
        sources: each function's spec, or else the object.
        caller: what calls the functions, unless they run in this process.

    Args:
        timeout: the setting `reward_timeout`.
        device: where reward models load.
        optional: whether the run may have no function at all.
        threads: the setting `reward_threads`.
    """

    def __init__(
        self,
        functions: Any,
        weights: Sequence[float] | None = None,
        timeout: float | None = None,
        *,
        device: Any = None,
        optional: bool = False,
        threads: int = 0,
    ) -> None:
        several = isinstance(functions, Iterable) and not isinstance(functions, str)
        given = [] if functions is None else [functions]
        given = list(functions) if several and not callable(functions) else given
        if not given and not optional:
            raise UserError("at least one reward function is needed")
        self._weights = [1.0] * len(given) if weights is None else list(weights)
        if len(self._weights) != len(given) or not all(map(math.isfinite, self._weights)):
            raise UserError(
                f"reward_weights must hold one finite number for each of the {len(given)} "
                f"reward functions; got {self._weights}"
            )
        if timeout is not None and not timeout > 0:
            raise UserError(f"reward_timeout must be above 0 seconds, or None; got {timeout}")
        self._functions: dict[str, RewardFunction] = {}
        callables = list(map(_callable, given))
        self._device, self._models = device, [c for c in callables if isinstance(c, Classifier)]
        for function in map(RewardFunction, callables):
            self._functions[_unique_name(function.name, self._functions)] = function
        self.names = list(self._functions)
        self.specs = [absolute_spec(item) if isinstance(item, str) else None for item in given]
        self.sources = [spec or item for spec, item in zip(self.specs, given, strict=True)]
        self.caller: RewardCaller | None = None
        self._timeout = time_limit(timeout)
        self._threads = threads

    def check(self, columns: Iterable[str]) -> None:
        """Raise if a function needs an argument that neither we nor the data's columns supply.

        If a device was given, the reward models then load, so that their faults show early too.
        """
        columns = [column for column in columns if column != "prompt"]
        for name, function in self._functions.items():
            with _prefixing_errors(f"reward function {name!r} "):
                function.check(columns)
        if self._device is not None and self.caller is None:
            self.load_models()

    @property
    def models(self) -> list[Any]:
        """The reward models that run in this process, each by its name or as it was loaded."""
        return [] if self.caller else [classifier._model for classifier in self._models]

    def load_models(self) -> None:
        """Load the reward models, if they are not loaded yet."""
        for model in self._models:
            with _prefixing_errors(f"reward {model.__name__}: "):
                model.load(self._device or "auto")

    def begin(self, groups: Groups) -> Scoring:
        """Begin to score a rollout. The caller must close the result."""
        if self.caller:
            return self.caller(groups)
        self.load_models()
        return LocalScoring(self._functions, groups, self._timeout, self._threads)

    def call(self, batch: RewardBatch) -> dict[str, RewardResult]:
        """Call every function on a batch that is complete, and check what it returns."""
        size = batch.group_size

        def part(groups: range) -> RewardBatch:
            return batch.part(slice(groups.start * size, groups.stop * size))

        with closing(self.begin(Groups(len(batch.texts) // size, size, part))) as scoring:
            return scoring.finish()

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        trainer_state: TrainerState,
        *,
        given: GivenRewards | None = None,
        **details: Any,
    ) -> Scores:
        """Score samples that are all at hand. The other arguments are those of `make_batch`."""
        batch = make_batch(rows, completions, completion_ids, trainer_state, **details)
        return self.combine(self.call(batch), batch.shapes, given)

    def combine(
        self,
        results: Mapping[str, RewardResult],
        shapes: Sequence[CompletionShape],
        given: GivenRewards | None = None,
    ) -> Scores:
        """Add up the functions' results by their weights, and the `given` rewards with weight 1."""
        values = {name: result.values for name, result in results.items()}
        for name, samples in (given or {}).items():
            padded = [
                {"per_turn": list(own) + [None] * (len(shape.turns) - len(own))}
                for own, shape in zip(samples, shapes, strict=True)
            ]
            name = _unique_name(name, values)
            values[name] = read_values(name, padded, shapes)
        weights = self._weights + [1.0] * len(given or ())

        by_sample = [[column[i] for column in values.values()] for i in range(len(shapes))]
        total = [_total(sample, weights) for sample in by_sample]
        by_token = None
        if any(value.by_token is not None for sample in by_sample for value in sample):
            pairs = zip(by_sample, shapes, strict=True)
            by_token = [_by_token(sample, weights, shape.written) for sample, shape in pairs]
        by_function = {name: [value.total for value in column] for name, column in values.items()}
        metrics, extras = _logged(results)
        metrics |= {f"reward/{name}": _mean(column) for name, column in by_function.items()}
        metrics["unscored"] = sum(map(math.isnan, total))
        return Scores(total, by_function, metrics, extras, by_token)


def make_batch(
    rows: Sequence[Mapping[str, Any]],
    completions: Sequence[str],
    completion_ids: Sequence[Sequence[int]],
    trainer_state: TrainerState,
    *,
    messages: Sequence[Any] | None = None,
    raw: Sequence[str] | None = None,
    turns: Sequence[Sequence[range | tuple[int, int]]] | None = None,
    group_size: int = 1,
    columns: Iterable[str] = (),
) -> RewardBatch:
    """Make the batch in which `rows[i]` is the data row that `completions[i]` answers.

    `messages[i]` is that completion as a chat, and `raw[i]` as text with all of its reasoning. In a
    multi-turn run, `turns[i]` has the ranges of `completion_ids[i]` that the model wrote. The batch
    has these `columns` even if none of its rows does.
    """
    names = dict.fromkeys(name for name in itertools.chain(columns, *rows) if name != "prompt")
    return RewardBatch(
        columns={name: [row.get(name) for row in rows] for name in names},
        prompts=[row["prompt"] for row in rows],
        texts=completions,
        raw=completions if raw is None else raw,
        completions=list(map(_completion, rows, completions) if messages is None else messages),
        completion_ids=[list(ids) for ids in completion_ids],
        shapes=_shapes(completion_ids, turns),
        trainer_state=trainer_state,
        group_size=group_size,
    )


def _logged(results: Mapping[str, RewardResult]) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Return what the functions logged or added to their dicts, as means and by sample."""
    figures: dict[str, list[float]] = {}
    extras: dict[str, list[Any]] = {}
    for name, (values, notes) in sorted(results.items()):
        for metric, logged in notes.metrics.items():
            figures.setdefault(metric, []).extend(logged)
        columns = dict(notes.extras)
        for key in dict.fromkeys(key for value in values for key in value.notes):
            column = columns[str(key)] = [_plain(v.notes.get(key)) for v in values]
            present = [item for item in column if item is not None]
            if present and all(isinstance(item, numbers.Real) for item in present):
                figures[f"reward/{name}/{key}"] = list(map(float, present))
        for key, column in columns.items():
            extras[f"{name}/{key}" if key in extras else key] = column
    return {name: _mean(logged) for name, logged in figures.items()}, extras


def _callable(item: Any) -> Callable[..., Any]:
    """Turn a spec, a model or a pipeline into a reward function."""
    function: Any = load_reward(item) if isinstance(item, str) else item
    if hasattr(function, "task") and is_classifier(getattr(function, "model", None)):  # a pipeline
        function = Classifier(function.model, tokenizer=function.tokenizer)
    elif hasattr(function, "save_pretrained") and hasattr(function, "config"):
        function = Classifier(function)
    if not callable(function) or inspect.isclass(function):
        # A reward's arguments may be secret, so neither they nor an object's repr are shown.
        kind = f"a value of type {type(function).__name__}"
        if inspect.isclass(function):
            kind = "a class"
        elif isinstance(item, numbers.Real | None):
            kind = str(item)
        got = f"{item.partition('(')[0]} is {kind}" if isinstance(item, str) else f"got {kind}"
        raise UserError(f"a reward must be a function or a callable object; {got}")
    return function


@contextmanager
def _prefixing_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}{error}") from error


def _completion(row: Mapping[str, Any], text: str) -> Any:
    return text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]


def _shapes(
    ids: Sequence[Sequence[int]], turns: Sequence[Sequence[Any]] | None
) -> list[CompletionShape]:
    if turns is None:
        return [CompletionShape(len(one), [range(len(one))]) for one in ids]
    return [
        CompletionShape(
            len(one), [turn if isinstance(turn, range) else range(*turn) for turn in ranges]
        )
        for one, ranges in zip(ids, turns, strict=True)
    ]


def _total(values: Sequence[RewardValue], weights: Sequence[float]) -> float:
    terms = [w * v.total for w, v in zip(weights, values, strict=True) if not math.isnan(v.total)]
    return math.fsum(terms) if terms else math.nan


def _by_token(values: Sequence[RewardValue], weights: Sequence[float], written: int) -> list[float]:
    total = [0.0] * written
    for value, weight in zip(values, weights, strict=True):
        if value.by_token is not None:
            total = [sum_ + weight * one for sum_, one in zip(total, value.by_token, strict=True)]
        elif total and not math.isnan(value.total):
            total[-1] += weight * value.total
    return total


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _mean(values: list[float]) -> float:
    scored = [value for value in values if not math.isnan(value)]
    return sum(scored) / len(scored) if scored else math.nan


def _unique_name(name: str, taken: Mapping[str, Any]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)
