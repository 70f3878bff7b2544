"""Runs the case tables for several back ends on one device, and totals the results."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch

from rl_engine import backends, ops
from rl_engine.backends.selection import unchecked
from rl_engine.backends.self_check import summary
from rl_engine.verify import catalog, timing, workers
from rl_engine.verify.runner import check

# A back end that has crashed or hung this many processes gets no more of that op's cases.
_MOST_CRASHES = 3


class Task(NamedTuple):
    op: str
    backend: str
    case: int | None  # its place in the op's table; None times the op

    def __str__(self) -> str:
        what = f"timing {self.op}" if self.case is None else catalog.cases(self.op)[self.case]
        return f"{what} on {self.backend}"


class Outcome(NamedTuple):
    value: float = 0.0  # the error as a multiple of the tolerance, or the seconds
    refusal: str | None = None
    failure: str | None = None


@dataclass
class Score:
    """The totals of one op on one back end."""

    planned: int = 0
    ran: int = 0
    refusals: list[str] = field(default_factory=list)
    failed: int = 0
    worst: float = 0.0
    seconds: float | None = None
    crashes: int = 0

    @property
    def left(self) -> int:
        return self.planned - self.ran - len(self.refusals)


def backends_of(op: str, device_type: str) -> list[str]:
    """The back ends that have `op` on this kind of device.

    Every kernel refuses fp64, so `explain` names them all.
    """
    if device_type not in catalog.TABLES[op].kernels_on:
        return [*(catalog.TABLES[op].gpu_libraries if device_type == "cuda" else ()), "torch"]
    case = next(case for case in catalog.cases(op) if case.dtype == torch.float64)
    with backends.use("torch"):
        names = [*backends.explain(getattr(ops, op), **case.inputs()).rejected, "torch"]
    has_native = device_type == "cpu" or catalog.TABLES[op].native_on_gpu
    return [name for name in names if name != "native" or has_native]


def allowance(backend: str, dtype: torch.dtype) -> float:
    """How much wider the tolerance is for a back end than the one that `verify.check` applies.

    An attention library returns each call's part of a result, and each query head's part of a
    key's gradient, already rounded to 16 bits. That about doubles the variance of the error.
    """
    return 1.5 if backend in ("flash_attn", "sdpa") and dtype.itemsize == 2 else 1.0


def perform(device: torch.device, task: Task) -> Outcome:
    try:
        with unchecked(), backends.use(task.backend):
            if task.case is None:
                return Outcome(timing.seconds(task.op, device))
            result = check(catalog.cases(task.op)[task.case], task.backend, device)
    except backends.BackendError as error:
        return Outcome(refusal=str(error).partition(": ")[2])
    except Exception as error:
        if not _alive(device):
            raise workers.Fatal(summary(error)) from error
        return Outcome(math.inf, failure=summary(error))
    wider = allowance(task.backend, result.case.dtype)
    result = replace(result, errors={name: x / wider for name, x in result.errors.items()})
    return Outcome(result.error, failure=None if result.passed else str(result).partition(": ")[2])


def _alive(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


class Survey:
    def __init__(self, pairs: Sequence[tuple[str, str]], device: torch.device, quick: bool) -> None:
        """`pairs` are (op, back end). PyTorch's path is timed even if it is not among them."""
        queues = [_cases(op, backend, quick) for op, backend in pairs]
        self.scores = {pair: Score(len(queue)) for pair, queue in zip(pairs, queues, strict=True)}
        for op, _ in pairs:
            self.scores.setdefault((op, "torch"), Score())
        # In turns, so that a time limit leaves each pair its share, and workers compile apart.
        self._cases = [task for turn in zip_longest(*queues) for task in turn if task]
        self._timings = [Task(op, backend, None) for op, backend in self.scores]
        self._perform = partial(perform, device)

    def run(self, jobs: int, time_limit: float = math.inf) -> Iterator[str]:
        """Fills in `scores`, and yields each failure as it is found."""
        start, share = time.monotonic(), 0.8 if jobs > 1 else 1.0
        yield from self._run([*self._timings, *self._cases], jobs, start + share * time_limit)
        if jobs > 1:  # Time again, alone: the first timings shared the machine with other workers.
            again = [t for t in self._timings if self.scores[t[:2]].seconds is not None]
            for score in self.scores.values():
                score.seconds = None
            yield from self._run(again, 1, start + time_limit)

    def _run(self, tasks: list[Task], jobs: int, deadline: float) -> Iterator[str]:
        wanted = (task for task in tasks if self.scores[task[:2]].crashes < _MOST_CRASHES)
        for task, outcome in workers.run(self._perform, wanted, jobs, deadline):
            score = self.scores[task[:2]]
            if isinstance(outcome, workers.Lost):
                score.crashes += 1
                outcome = Outcome(math.inf, failure=outcome.cause)
            if task.case is None:
                score.seconds = None if outcome.refusal or outcome.failure else outcome.value
            elif outcome.refusal:
                score.refusals.append(outcome.refusal)
            else:
                score.ran += 1
                score.worst = max(score.worst, outcome.value)
            if outcome.failure:
                score.failed += 1
                yield f"{task}: {outcome.failure}"


def _cases(op: str, backend: str, quick: bool) -> list[Task]:
    """The quick cases first, and the rest in a fixed shuffle."""
    cases = [
        (i, "quick" in case.tags)
        for i, case in enumerate(catalog.cases(op))
        if backend == "torch" or not case.torch_only
    ]
    random.Random(backend).shuffle(cases)
    first = [i for i, is_quick in cases if is_quick]
    rest = [] if quick else [i for i, is_quick in cases if not is_quick]
    return [Task(op, backend, i) for i in first + rest]
