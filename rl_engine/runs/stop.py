"""Stopping between steps, so that there is a whole state to save."""

import os
import signal
import threading
from signal import Signals
from typing import Any


class StopRequest:
    """Inside this block, SIGINT and SIGTERM only set `requested` and `signal`.

    A second Ctrl-C raises KeyboardInterrupt at once. Off the main thread, where Python delivers
    no signals, the block does nothing.
    """

    def __init__(self) -> None:
        self.signal: Signals | None = None
        self._previous: dict[Signals, Any] = {}
        self._pid = os.getpid()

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

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked worker inherits this handler. It must still die of `terminate()`, and must
            # outlive the Ctrl-C that the terminal sends to the whole group, to finish the step.
            if number == signal.SIGTERM:
                self.__exit__()
                signal.raise_signal(number)
        elif self.signal is None:
            self.signal = Signals(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
