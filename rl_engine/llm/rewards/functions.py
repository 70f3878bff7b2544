"""Call a reward function in TRL's form or in verl's, with the arguments that it takes."""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import current_thread, main_thread
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.llm import concurrency
from rl_engine.llm.data.cells import copied, find_column, folded, parse_object
from rl_engine.llm.rewards.think_format import spells_think_block
from rl_engine.llm.rewards.values import CompletionShape, listed

_log = logging.getLogger(__name__)
TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
)
_OPTIONAL_ARGUMENTS = ("turn_ranges", "raw_completions")
# verl's names for one sample and for a batch. A function that takes `solution_str` or
# `solution_strs` is in verl's form.
VERL_ARGUMENTS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
_ANSWER_COLUMNS = ("reward_model", "ground_truth", "answer", "solution")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class TrainerState:
    """Progress, for rewards that change over a run. `global_step` counts finished steps."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class RewardBatch:
    """The samples to score. Every list has one entry for each sample."""

    columns: dict[str, list[Any]]
    """The data's columns, without the prompt."""
    prompts: list[Any]
    texts: Sequence[str]
    raw: Sequence[str]
    """The texts with their reasoning, and with its opening tag if the prompt wrote that."""
    completions: list[Any]
    completion_ids: list[list[int]]
    shapes: list[CompletionShape]
    trainer_state: Any
    group_size: int = 1
    """The number of consecutive samples that share a prompt."""

    def part(self, rows: slice) -> "RewardBatch":
        """Return the batch of only these samples."""
        lists: Any = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Sequence)}
        return replace(self, columns={name: x[rows] for name, x in self.columns.items()}, **lists)

    def with_think_blocks(self) -> "RewardBatch":
        """Return the batch with each single turn's `<think>` block back in its text and content."""
        texts, completions = list(self.texts), list(self.completions)
        for index, (raw, given) in enumerate(zip(self.raw, self.completions, strict=True)):
            if "think>" not in raw or len(self.shapes[index].turns) > 1:
                continue
            if isinstance(given, str):
                texts[index] = completions[index] = raw
            elif len(given) == 1:
                texts[index], completions[index] = raw, [{**given[0], "content": raw}]
        return replace(self, texts=texts, completions=completions)


class Count(float):
    """A figure for `log_metric` that is summed over a batch's parts. Others are averaged."""


class RewardLog:
    """What one call of a reward function passes to `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        figures = self.metrics.setdefault(str(name), [])
        if not isinstance(value, Count):
            figures.append(float(value))
        elif figures and isinstance(figures[-1], Count):
            figures[-1] = Count(figures[-1] + value)
        else:
            figures.append(value)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(values)

    def check(self, function: str, completions: int) -> None:
        """Raise unless each extra column has a value for each of the call's completions."""
        for column, values in self.extras.items():
            if len(values) != completions:
                raise UserError(
                    f"reward function {function!r} gave log_extra {len(values)} values of "
                    f"{column!r} for {completions} completions"
                )


class RewardFunction:
    """A user's reward function, in any form, wrapped to take a `RewardBatch`.

    Attributes:
        by_group: whether it allows a batch's groups to be scored apart.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = inner = function
        while isinstance(inner, functools.partial):
            secrets.remember(inner.keywords)
            inner = inner.func
        self.name = str(getattr(inner, "__name__", type(inner).__name__))
        self.is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        self.main_thread = bool(getattr(inner, "main_thread", False))
        self.by_group = _declared_by_group(function, self.name)
        self._check_columns = getattr(inner, "_check_columns", None)
        parameters = _parameters(function)
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._parameters = {p.name: p for p in parameters if p.kind not in _VARIADIC}
        self._reads_think = "raw_completions" not in self._parameters and (
            # TRL's reasoning_accuracy_reward takes these, and scores 0 if the content has none.
            "reasoning_delimiters" in self._parameters or spells_think_block(function)
        )
        self._announced = False
        self._per_sample = "solution_str" in self._parameters
        self._verl_names: list[str] = []
        if self._per_sample:
            self._verl_names = list(VERL_ARGUMENTS)
        elif "solution_strs" in self._parameters:
            self._verl_names = list(VERL_ARGUMENTS.values())

    def check(self, columns: Sequence[str]) -> None:
        """Raise if it needs an argument that neither we nor the data's `columns` supply."""
        supplied = self._verl_names or [*TRL_ARGUMENTS, *columns]
        for name, parameter in self._parameters.items():
            if parameter.default is not parameter.empty:
                continue
            if self._verl_names and name.startswith("ground_truth"):
                answer_column(columns)
            known = name in supplied
            if not self._verl_names:
                known = known or name in _OPTIONAL_ARGUMENTS or bool(find_column(name, columns))
            if parameter.kind is parameter.POSITIONAL_ONLY or not known:
                raise UserError(
                    f"needs the argument {name!r}, which nothing supplies. "
                    f"It can take, by keyword: {', '.join(supplied)}"
                )
        if self._check_columns:
            self._check_columns(columns)

    def __call__(self, batch: RewardBatch, notes: RewardLog) -> Any:
        """Return the function's result, as a list if it is like one, or an awaitable of that."""
        count = len(batch.texts)
        if self._reads_think:
            batch = self._with_think_blocks(batch)
        if self._per_sample:
            samples = zip(*_verl_arguments(batch), strict=True)
            result = [self._call(dict(zip(VERL_ARGUMENTS, one, strict=True))) for one in samples]
            return _await_each(result) if any(map(inspect.isawaitable, result)) else result
        if self._verl_names:
            result = self._call(dict(zip(self._verl_names, _verl_arguments(batch), strict=True)))
        else:
            result = self._call(self._trl_arguments(batch, notes))
        return _await_list(result, count) if inspect.isawaitable(result) else listed(result, count)

    def _with_think_blocks(self, batch: RewardBatch) -> RewardBatch:
        restored = batch.with_think_blocks()
        if not self._announced and restored.texts != list(batch.texts):
            self._announced = True
            _log.warning(
                "reward function %r looks for a <think> block, so its completions include the "
                "reasoning. To get the answer alone, give it the argument raw_completions",
                self.name,
            )
        return restored

    def _call(self, arguments: dict[str, Any]) -> Any:
        """Call the function with its own copy of the arguments that it takes."""
        if not self._takes_all:
            arguments = {name: arguments[name] for name in self._parameters if name in arguments}
        return self._function(**copied(arguments))

    def _trl_arguments(self, batch: RewardBatch, notes: RewardLog) -> dict[str, Any]:
        columns = dict(batch.columns)
        # A header `Answer` serves a function that asks for `answer`, by name or from `**kwargs`.
        spellings: dict[str, list[str]] = {}
        for column in batch.columns:
            spellings.setdefault(folded(column), []).append(column)
        for name in [*self._parameters, *spellings]:
            if len(alike := spellings.get(folded(name), [])) == 1:
                columns.setdefault(name, batch.columns[alike[0]])
        if "turn_ranges" in self._parameters:
            columns["turn_ranges"] = [list(shape.turns) for shape in batch.shapes]
        if "raw_completions" in self._parameters:
            columns["raw_completions"] = list(batch.raw)
        ours = (batch.prompts, batch.completions, batch.completion_ids, batch.trainer_state)
        loggers = (notes.log_metric, notes.log_extra)
        return columns | dict(zip(TRL_ARGUMENTS, (*ours, *loggers), strict=True))


def answer_column(columns: Iterable[str], chosen: str | None = None) -> str:
    """Return the column of right answers: the `chosen` one, or else the first of the usual ones."""
    columns = [column for column in columns if column not in TRL_ARGUMENTS]
    for name in [chosen] if chosen else _ANSWER_COLUMNS:
        if found := find_column(name, columns):
            return found
    wanted = repr(chosen) if chosen else "answer, solution, ground_truth or reward_model"
    raise UserError(
        f"needs the right answers in a column {wanted}. Besides its prompts, the data has: "
        f"{', '.join(columns) or 'nothing'}"
    )


def answers(columns: Mapping[str, Any], chosen: str | None = None) -> list[Any]:
    """Return each sample's right answer. verl keeps it in `reward_model`, as `ground_truth`."""
    name = answer_column(columns, chosen)
    if folded(name) != "reward_model":
        return columns[name]
    cells = [parse_object(cell, name) for cell in columns[name]]
    return [cell.get("ground_truth") if isinstance(cell, Mapping) else cell for cell in cells]


def _declared_by_group(function: Any, name: str) -> bool:
    """Read the attribute `by_group`. A class that has its own `__call__` does not inherit it."""
    for holder in (function, *type(function).__mro__):
        own = getattr(holder, "__dict__", {})
        if "by_group" in own:
            value = function.by_group
            if not isinstance(value, bool):
                raise UserError(
                    f"by_group of reward function {name!r} must be True or False; got {value!r:.80}"
                )
            return value
        if "__call__" in own:
            break
    is_partial = isinstance(function, functools.partial)
    return is_partial and _declared_by_group(function.func, name)


def _verl_arguments(batch: RewardBatch) -> tuple[Sequence[Any], ...]:
    """Return the batch's values for `VERL_ARGUMENTS`, in that order."""
    absent = [None] * len(batch.texts)

    def column(name: str) -> list[Any]:
        found = find_column(name, batch.columns)
        return batch.columns[found] if found else absent

    has_answers = any(folded(name) in _ANSWER_COLUMNS for name in batch.columns)
    extra: list[Any] = [{} if info is None else info for info in column("extra_info")]
    return (
        column("data_source"),
        batch.texts,
        answers(batch.columns) if has_answers else absent,
        extra,
    )


async def _await_list(result: Awaitable[Any], count: int) -> Any:
    return listed(await result, count)


async def _await_each(results: list[Any]) -> list[Any]:
    async def one(result: Awaitable[Any]) -> Any:
        try:
            return await result
        except (SystemExit, KeyboardInterrupt) as error:  # These would stop the event loop.
            if isinstance(error, KeyboardInterrupt) and current_thread() is main_thread():
                raise
            raise RuntimeError(f"it tried to exit: {error!r}") from error

    pending = {i: one(result) for i, result in enumerate(results) if inspect.isawaitable(result)}
    awaited = dict(zip(pending, await concurrency.gather(pending.values()), strict=True))
    return [awaited.get(i, result) for i, result in enumerate(results)]


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a function's parameters. A decorator's own count, unless they are only variadic."""
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        if all(parameter.kind in _VARIADIC for parameter in parameters):
            is_module = hasattr(function, "forward") and hasattr(function, "state_dict")
            inner = function.forward if is_module else function  # type: ignore[attr-defined]
            parameters = inspect.signature(inner).parameters.values()
    except (TypeError, ValueError):  # compiled code may have no signature
        return [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
    return list(parameters)
