"""Runs tasks in other processes, so that a kernel which crashes or hangs costs only its task."""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Lost:
    """The answer for a task whose process crashed or hung."""

    cause: str


class Fatal(Exception):
    """Raised by a task that has left its process unusable, as a fault on a GPU does."""


def _serve(function: Callable[[Any], Any], pipe: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    torch.set_num_threads(threads)
    with suppress(EOFError, ConnectionError):
        try:
            while True:
                pipe.send(function(pipe.recv()))
        except Fatal as error:
            pipe.send(Lost(str(error)))


class _Worker:
    def __init__(self, function: Callable[[Any], Any], threads: int) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(function, theirs, threads))
        self._process.start()
        theirs.close()

    def give(self, task: Any) -> None:
        self.task, self.since = task, time.monotonic()
        with suppress(ConnectionError):  # `answer` reports the death.
            self.pipe.send(task)

    def answer(self, patience: float) -> Any:
        """The task's answer, or None while the worker is still busy."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return Lost(f"its process died with exit code {self._process.exitcode}")
        hung = time.monotonic() - self.since > patience
        return Lost(f"gave no answer in {patience:g} s") if hung else None

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def run(
    function: Callable[[Task], Answer],
    tasks: Iterable[Task],
    jobs: int,
    deadline: float = math.inf,
    patience: float = 300.0,
) -> Iterator[tuple[Task, Answer | Lost]]:
    """Yields each task with its answer as it finishes, until `time.monotonic()` is `deadline`.

    `tasks` is read one at a time, so it may depend on the answers so far.
    """
    waiting, threads = iter(tasks), max(1, torch.get_num_threads() // jobs)
    busy: list[_Worker] = []
    idle: list[_Worker] = []
    try:
        while time.monotonic() < deadline:
            while len(busy) < jobs and (task := next(waiting, None)) is not None:
                busy.append(idle.pop() if idle else _Worker(function, threads))
                busy[-1].give(task)
            if not busy:
                return
            wait([worker.pipe for worker in busy], timeout=0.2)
            for worker in list(busy):
                if (answer := worker.answer(patience)) is None:
                    continue
                busy.remove(worker)
                if isinstance(answer, Lost):
                    worker.end()
                else:
                    idle.append(worker)
                yield worker.task, answer
    finally:
        for worker in busy + idle:
            worker.end()
