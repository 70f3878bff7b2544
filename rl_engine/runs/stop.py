"""Delays Ctrl-C and SIGTERM until the end of a step, when the run can be saved."""

import os
import signal
import sys
import threading
from contextlib import suppress
from signal import Signals
from typing import Any


def requested() -> bool:
    """Whether the active `StopRequest` has had a signal. Code that waits should check this."""
    owner = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    return isinstance(owner, StopRequest) and owner.requested


class StopRequest:
    """Inside this block, SIGINT and SIGTERM only set `requested` and `signal`.

    A second Ctrl-C raises KeyboardInterrupt at once. Off the main thread, where Python delivers
    no signals, the block does nothing.
    """

    def __init__(self) -> None:
        self.signal: Signals | None = None
        self._previous: dict[Signals, Any] = {}
        self._pid = os.getpid()
        self._notice: threading.Thread | None = None

    @property
    def requested(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._notice:
            self._notice.join(timeout=1)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked worker inherits this handler. It must still die of `terminate()`, and must
            # outlive the Ctrl-C that the terminal sends to the whole group, to finish the step.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif self.signal is None:
            self.signal = Signals(number)
            # From a thread, as the code that was interrupted may itself be printing.
            self._notice = threading.Thread(target=_acknowledge, daemon=True)
            self._notice.start()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


def _acknowledge() -> None:
    with suppress(OSError):
        print("finishing this step to save it; Ctrl-C now quits without saving", file=sys.stderr)
