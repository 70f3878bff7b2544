"""Sends a run's lines of metrics to its folder, its trackers and the terminal."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from rl_engine.runs.folder import RunFolder, read_metrics
from rl_engine.runs.progress import Progress
from rl_engine.runs.trackers import reporting

_HOLD_SECONDS = 0.25
_PRINT_SECONDS = 5  # between the lines of progress where there is no terminal to redraw
_CHART_EVERY = 1000  # env steps or updates between the points of TensorBoard and the trackers

Line = Mapping[str, Any]


class MetricsLogger:
    """Logs a run whose metric `counter` goes from `start` to `total`. Use it as a context manager.

    If the counter is "step", each line is written, charted and shown at once. Otherwise a line can
    take less time than a write, so lines are held and written together, and only some are charted.
    Which ones depends on the counts alone, never on the clock.
    """

    def __init__(
        self,
        folder: Callable[[], RunFolder | None],
        counter: str,
        start: int,
        total: int,
        *,
        trackers: Sequence[str],
        quiet: bool,
    ) -> None:
        self.complete = True
        """False once a write has failed, after which no checkpoint may be saved."""
        self._folder, self._counter, self._trackers = folder, counter, trackers
        self._count = self._flushed_count = start
        self._every_line = counter == "step"
        self._progress = None if quiet else Progress(total, start)
        self._report: Callable[[Line], None] | None = None
        self._held: list[Line] = []
        self._unshown: Line | None = None
        self._unreported: Line | None = None
        self._sample: str | None = None
        self._flushed_at = -_HOLD_SECONDS  # The first line is due at once.
        self._shown_at = time.monotonic()
        self._stack = ExitStack()

    def __enter__(self) -> "MetricsLogger":
        if self._trackers and (folder := self._folder()):
            self._start_trackers(folder)
        if self._progress:
            self._stack.enter_context(self._progress)
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self._show()
            if self._report and self._unreported:  # so that a tracker ends on the last line
                self._report(self._for_trackers(self._unreported))
        finally:
            self._stack.__exit__(*exception)

    def add(self, metrics: Line, sample: str | None, notes: Iterable[str]) -> bool:
        """Log a line, and print `notes` after it. Returns whether the held lines were written."""
        self._count, self._unshown, self._sample = metrics[self._counter], metrics, sample
        self._held.append(metrics)
        if due := self._every_line or time.monotonic() - self._flushed_at >= _HOLD_SECONDS:
            self.flush()
        if self._progress:
            for note in filter(None, notes):
                self._progress.note(f"step {self._count}: {note}")
        return due

    def flush(self) -> None:
        lines, self._held = self._held, []
        if lines:
            complete, self.complete = self.complete, False
            if folder := self._folder():
                self._write(folder, lines)
            self.complete = complete
        self._flushed_at = now = time.monotonic()
        at_once = self._every_line or (self._progress and self._progress.live)
        if at_once or now - self._shown_at >= _PRINT_SECONDS:
            self._show()

    def _write(self, folder: RunFolder, lines: list[Line]) -> None:
        if self._trackers and not self._report:
            self._start_trackers(folder)
        charted = self._charted(lines, self._flushed_count)
        folder._log_many(lines, charted)
        self._flushed_count = self._count
        if self._report:
            for line in charted:
                self._report(self._for_trackers(line))
            self._unreported = None if charted and charted[-1] is lines[-1] else lines[-1]

    def _charted(self, lines: Iterable[Line], count: int) -> list[Line]:
        """Return the lines to chart. `count` is the counter's value before the first."""
        chosen = []
        for line in lines:
            before, count = count, line[self._counter]
            passed = count // _CHART_EVERY > before // _CHART_EVERY
            if self._every_line or passed or not before or "eval/episode_return" in line:
                chosen.append(line)
        return chosen

    def _start_trackers(self, folder: RunFolder) -> None:
        lines = read_metrics(folder.path)
        earlier = self._charted(lines, 0)
        earlier += [line for line in lines[-1:] if line is not earlier[-1]]
        rows = list(map(self._for_trackers, earlier))
        self._report = self._stack.enter_context(reporting(self._trackers, folder, rows))

    def _for_trackers(self, line: Line) -> Line:
        """A tracker's x axis is `step`, so that becomes the counter."""
        return {**line, "step": line[self._counter]}

    def _show(self) -> None:
        if self._progress and self._unshown:
            self._progress.update({**self._unshown, "step": self._count}, self._sample)
        self._unshown, self._shown_at = None, time.monotonic()
