"""What the commands ask of a recipe, and what every recipe does before and after it trains."""

import os
import shlex
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from signal import SIGINT, SIGTERM, Signals
from signal import signal as set_handler
from typing import Any, NamedTuple, Protocol

from rl_engine.backends.selection import forced_obstacle
from rl_engine.errors import UserError
from rl_engine.runs import printable


class Report(NamedTuple):
    """The result of `rl-engine eval`: the weights' step, the data, the metrics and some samples."""

    step: int
    data: str
    metrics: dict[str, float]
    samples: list[dict[str, Any]]
    details: Mapping[str, Any] | None = None
    """Further results, as JSON values."""
    text: str = ""
    """The same details as text."""


class Recipe(Protocol):
    """Carries out the commands for one method. `train` and `resume` return the exit code."""

    Inputs: type
    """A dataclass of what the run reads and where it writes."""
    sections: Mapping[str, type]
    """Dataclasses of its settings, each with a default, by the title that `--help` gives them."""
    changeable: Collection[str]
    """The inputs and settings that `resume` takes."""

    @property
    def evaluate(self) -> Callable[..., Report]:
        """Takes the run's folder and, by keyword, the flags of `rl-engine eval` that apply."""
        ...

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> Any:
        """Return the checked settings, from those that the user gave."""
        ...

    def train(self, inputs: Any, config: Any) -> int: ...

    def train_from_python(
        self, out: Path | None, given: Mapping[str, Any], *, resume: bool, preset: Any, quiet: bool
    ) -> tuple[Any, Signals | None]:
        """Return the result of `rl_engine.train`, and the signal that stopped the run, if any."""
        ...

    def resume(self, run: Path, given: Mapping[str, Any]) -> int:
        """Continue a run. `given` holds the inputs and settings that the user names anew."""
        ...

    def export(
        self, run: Path, out: Path, *, best: bool, step: int | None, dtype: str | None = None
    ) -> str:
        """Write the weights to `out`, and return what to tell the user."""
        ...


def leads() -> bool:
    """Return whether this is the only process, or the first of a `torchrun` job."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def check_filled(inputs: Any, *names: str) -> None:
    for name in names:
        if not getattr(inputs, name):  # as from a shell variable that is not set
            raise UserError(f"--{name} is empty")


def check_backend() -> None:
    """Raise if a forced back end is misspelt or missing, which would stop the first step."""
    if obstacle := forced_obstacle():
        raise UserError(obstacle)


@contextmanager
def loading() -> Iterator[None]:
    """Let a signal end the command while a model loads, when there is nothing to save yet."""
    received: list[Signals] = []

    def stop(number: int, frame: object) -> None:
        received.append(Signals(number))
        raise KeyboardInterrupt

    numbers = (SIGINT, SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: set_handler(number, stop) for number in numbers}
    try:
        yield
    except BaseException:  # a library in the middle of its import may raise another in its place
        if not received:
            raise
    finally:
        for number, handler in previous.items():
            set_handler(number, handler)
    if received:
        print(
            f"stopped by {received[0].name} while loading, before any step. Nothing was written; "
            "to start again, repeat the command",
            file=sys.stderr,
        )
        raise SystemExit(128 + received[0])


def report_stop(signal: Signals, step: int, out: object) -> int:
    """Say how to go on, and return the exit code."""
    report = (
        f"stopped by {signal.name} and saved at step {step}. "
        f"To continue: rl-engine resume {shlex.quote(str(out))}"
    )
    print(printable(report), file=sys.stderr)
    return 128 + signal
