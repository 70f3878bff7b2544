"""Reward functions in TRL's form: calling them, checking what they return and adding them up."""

import functools
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm import _deadline
from rl_engine.llm._reward_specs import absolute_spec, describe, load_reward
from rl_engine.llm.data import copied

__all__ = ["Rewards", "Scores", "TrainerState", "load_reward"]

_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_FLOAT32_MAX = 3.4028234e38
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class TrainerState:
    """Progress, for rewards that change over a run. `global_step` counts finished steps."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Scores:
    """One value for each sample in every list. NaN means unscored."""

    total: list[float]
    by_function: dict[str, list[float]]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class Rewards:
    """A weighted sum of reward functions, each given as a callable or as a spec for `load_reward`.

    Attributes:
        names: one for each function, made distinct by a suffix.
        specs: what loads each function from any working directory, or None for a callable.
    """

    def __init__(
        self,
        functions: Any,
        weights: Sequence[float] | None = None,
        timeout: float | None = None,
    ) -> None:
        given = [functions] if isinstance(functions, str) or callable(functions) else functions
        given = list(given or [])
        if not given:
            raise UserError("at least one reward function is needed")
        self._weights = [1.0] * len(given) if weights is None else list(weights)
        if len(self._weights) != len(given) or not all(map(math.isfinite, self._weights)):
            raise UserError(
                f"reward_weights must hold one finite number for each of the {len(given)} "
                f"reward functions; got {self._weights}"
            )
        if timeout is not None and not timeout > 0:
            raise UserError(f"reward_timeout must be above 0 seconds, or None; got {timeout}")
        self._timeout = None if timeout is None or timeout > 1e8 else timeout
        self._functions: dict[str, Callable[..., Any]] = {}
        for item in given:
            function = load_reward(item) if isinstance(item, str) else item
            if not callable(function) or inspect.isclass(function):
                raise UserError(f"a reward must be a function or a callable object; got {item!r}")
            name = _name(function)
            candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            self._functions[next(c for c in candidates if c not in self._functions)] = function
        self.names = list(self._functions)
        self.specs = [absolute_spec(item) if isinstance(item, str) else None for item in given]

    def check(self, columns: Iterable[str]) -> None:
        """Raise if a function needs an argument that neither we nor the data's columns supply."""
        supplied = [*_SUPPLIED, *(column for column in columns if column != "prompt")]
        for name, function in self._functions.items():
            for parameter in _parameters(function):
                if parameter.kind in _VARIADIC or parameter.default is not parameter.empty:
                    continue
                if parameter.kind is parameter.POSITIONAL_ONLY or parameter.name not in supplied:
                    raise UserError(
                        f"reward function {name!r} needs the argument {parameter.name!r}, which "
                        f"nothing supplies. It can take, by keyword: {', '.join(supplied)}"
                    )

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        trainer_state: TrainerState,
    ) -> Scores:
        """Score samples: `rows[i]` is the data row that `completions[i]` answers."""
        arguments = _arguments(rows, completions, completion_ids, trainer_state)
        notes = _Notes(len(rows))
        by_function = self._run(arguments, notes, len(rows))
        total = []
        for values in zip(*by_function.values(), strict=True):
            terms = [w * v for w, v in zip(self._weights, values, strict=True) if not math.isnan(v)]
            total.append(math.fsum(terms) if terms else math.nan)
        metrics = {name: _mean(values) for name, values in notes.metrics.items()}
        metrics |= {f"reward/{name}": _mean(values) for name, values in by_function.items()}
        metrics["unscored"] = sum(map(math.isnan, total))
        return Scores(total, by_function, metrics, notes.extras())

    def _run(self, arguments: dict[str, Any], notes: "_Notes", n: int) -> dict[str, list[float]]:
        """Plain functions in turn, then the async ones together."""
        results = {}
        for name, function in self._functions.items():
            keywords = _accepted(function, arguments | notes.loggers(name))
            with self._blaming(name):
                call = functools.partial(_call, function, keywords, n)
                results[name] = _deadline.call(call, self._timeout)
        futures = {k: _deadline.start(v) for k, v in results.items() if inspect.isawaitable(v)}
        began = time.monotonic()
        try:
            for name, future in futures.items():
                left = self._timeout and max(self._timeout - (time.monotonic() - began), 0)
                with self._blaming(name):
                    results[name] = _listed(_deadline.wait(future, left), n)
        finally:
            for future in futures.values():
                future.cancel()
        return {name: _checked(name, result, n) for name, result in results.items()}

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except _deadline.Expired as error:
            raise UserError(
                f"reward function {name!r} timed out after {self._timeout:g} seconds. "
                "If it needs longer, raise reward_timeout"
            ) from error
        except BaseException as error:
            raise UserError(f"reward function {name!r} raised {describe(error)}") from error


class _Notes:
    """What the functions pass to `log_metric` and `log_extra` during one `score`."""

    def __init__(self, samples: int) -> None:
        self.metrics: dict[str, list[float]] = {}
        self._extras: dict[tuple[str, str], list[Any]] = {}
        self._samples = samples

    def loggers(self, function: str) -> dict[str, Callable[..., None]]:
        def log_metric(name: str, value: float) -> None:
            self.metrics.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            self._extras.setdefault((function, str(column)), []).extend(values)

        return {"log_metric": log_metric, "log_extra": log_extra}

    def extras(self) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        for (function, column), values in sorted(self._extras.items()):
            if len(values) != self._samples:
                raise UserError(
                    f"reward function {function!r} gave log_extra {len(values)} values of "
                    f"{column!r} for {self._samples} completions"
                )
            columns[f"{function}/{column}" if column in columns else column] = values
        return columns


def _arguments(
    rows: Sequence[Mapping[str, Any]],
    completions: Sequence[str],
    completion_ids: Sequence[Sequence[int]],
    trainer_state: TrainerState,
) -> dict[str, Any]:
    names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, completions, strict=True)
        ],
        "completion_ids": [list(ids) for ids in completion_ids],
        "trainer_state": trainer_state,
    }


def _name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A decorator's own parameters count, unless all it does with them is pass them on."""
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        if all(parameter.kind in _VARIADIC for parameter in parameters):
            is_module = hasattr(function, "forward") and hasattr(function, "state_dict")
            inner = function.forward if is_module else function  # type: ignore[attr-defined]
            parameters = inspect.signature(inner).parameters.values()
    except (TypeError, ValueError):  # compiled code may have no signature
        return [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
    return list(parameters)


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The function's own copy of the arguments that it takes."""
    parameters = _parameters(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        arguments = {p.name: arguments[p.name] for p in parameters if p.name in arguments}
    return copied(arguments)


def _call(function: Callable[..., Any], keywords: dict[str, Any], n: int) -> Any:
    result = function(**keywords)
    return result if inspect.isawaitable(result) else _listed(result, n)


def _listed(result: Any, n: int) -> Any:
    if hasattr(result, "tolist"):
        return result.tolist()
    if isinstance(result, Iterator):
        return list(itertools.islice(result, n + 1))
    ordered = isinstance(result, Iterable) and not isinstance(result, (str, bytes, Mapping, Set))
    return list(result) if ordered else result


def _checked(name: str, result: Any, n: int) -> list[float]:
    if not isinstance(result, list):
        raise UserError(
            f"reward function {name!r} must return a list with one number (or None) for each "
            f"completion; it returned {result!r:.80}"
        )
    if len(result) != n:
        raise UserError(
            f"reward function {name!r} returned {len(result)} values for {n} completions"
        )
    for index, value in enumerate(result):
        if not _is_score(value):
            raise UserError(
                f"reward function {name!r} returned {value!r:.80} for completion {index}. "
                "Return a finite number, or None to leave a completion unscored"
            )
    return [math.nan if value is None else float(value) for value in result]


def _is_score(value: Any) -> bool:
    try:
        return value is None or not math.fabs(value) > _FLOAT32_MAX
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _mean(values: list[float]) -> float:
    scored = [value for value in values if not math.isnan(value)]
    return sum(scored) / len(scored) if scored else math.nan
