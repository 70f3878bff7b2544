"""What every recipe checks before it trains, and says when a signal has stopped it."""

import os
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGINT, SIGTERM, Signals
from signal import signal as set_handler
from typing import Any

from rl_engine.errors import UserError
from rl_engine.runs import printable


def leads() -> bool:
    """False in the processes of a `torchrun` job other than its first, which speaks for all."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def check_filled(inputs: Any, *names: str) -> None:
    for name in names:
        if not getattr(inputs, name):  # as from a shell variable that is not set
            raise UserError(f"--{name} is empty")


def check_backend() -> None:
    """A misspelt or missing forced back end would otherwise stop the first step."""
    from rl_engine.backends.selection import forced_obstacle

    if obstacle := forced_obstacle():
        raise UserError(obstacle)


def pick_device(name: str, auto: Any) -> Any:
    """The torch device that `name` stands for, which for "auto" is the one given."""
    import torch

    try:
        device = torch.empty(0, device=auto if name == "auto" else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot use device {name!r}: {cause:.300}. Choose another with --device"
        ) from error
    if device.type == "meta":
        raise UserError("cannot use device 'meta': it holds no values")
    return device


@contextmanager
def loading() -> Iterator[None]:
    """Before the first step there is nothing to save, so a signal ends the command, saying that."""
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
