"""Shows a run's progress: a live display on a terminal, and plain lines anywhere else."""

import math
import os
import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

# metric -> (label, format). Those that a run does not have are left out.
_SHOWN = {
    "reward": ("reward", ".3f"),
    "episode_return": ("return", ",.2f"),
    "loss": ("loss", ".3g"),
    "kl": ("kl", ".2g"),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "steps_per_second": ("steps/s", ",.0f"),
}
_SAMPLE_LENGTH = 100

# Control codes other than tab and newline, line separators, bidirectional overrides, surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDTH = 40


def printable(text: str, *, one_line: bool = False) -> str:
    """Escape whatever in `text` a terminal would act on or fail to encode."""
    if one_line:
        text = text.replace("\n", "\\n").replace("\t", "\\t")
    text = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Progress:
    """Shows a run going from step `start` to step `total`. Use it as a context manager."""

    def __init__(self, total: int, start: int = 0) -> None:
        self._total, self._start, self._step = total, start, start
        self._began = time.monotonic()
        self._sample = ""
        self._live: _LiveDisplay | None = None

    def __enter__(self) -> "Progress":
        self._began = time.monotonic()
        if sys.stdout.isatty():
            live = _LiveDisplay(self._total)
            self._live = live if live.start(self._step) else None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    @property
    def live(self) -> bool:
        """Whether updates redraw a display, rather than each printing a line."""
        return self._live is not None

    def update(self, metrics: Mapping[str, Any], sample: str | None = None) -> None:
        """Show a finished step's metrics and, if given, one of its completions."""
        self._step = metrics.get("step", self._step + 1)
        figures = "  ".join(
            f"{label} {metrics[name]:{spec}}"
            for name, (label, spec) in _SHOWN.items()
            if metrics.get(name) is not None
        )
        if sample is not None:
            shortened = sample if len(sample) <= _SAMPLE_LENGTH else sample[:_SAMPLE_LENGTH] + "..."
            self._sample = printable(shortened, one_line=True)
        timing = self._timing()
        if self._live:
            reward = metrics.get("reward", metrics.get("episode_return"))
            self._live.show(self._step, figures, timing, reward, self._sample)
        else:
            line = f"step {self._step}/{self._total}  {figures}  {timing}"
            _write(line if sample is None else f"{line}  | {self._sample}")

    def note(self, text: str) -> None:
        """Print a line that stays, above the live display."""
        if self._live:
            self._live.note(printable(text))
        else:
            _write(printable(text))

    def _timing(self) -> str:
        spent = time.monotonic() - self._began
        if self._step >= self._total:
            return f"took {_clock(spent)}"
        per_step = spent / max(self._step - self._start, 1)
        return f"{_clock(per_step * (self._total - self._step))} left"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _write(line: str) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:  # Ctrl-C also ends `| tee`, and the checkpoint is still to be saved
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class _LiveDisplay:
    """A bar, the latest figures, a sparkline of the reward and a sample, redrawn in place.

    Its text must be printable already, and is never read as markup. rich is imported on first use,
    since every command imports this module.
    """

    def __init__(self, total: int) -> None:
        from rich.console import Console
        from rich.live import Live

        self._total = total
        self._rewards: deque[float] = deque(maxlen=_WIDTH)
        self._console = Console(markup=False, highlight=False, emoji=False)
        # While it runs, what others print appears above it.
        self._live = Live(
            console=self._console, refresh_per_second=2, redirect_stderr=sys.stderr.isatty()
        )

    def start(self, step: int) -> bool:
        """Start the display. Returns False if this terminal cannot redraw a line."""
        if self._console.is_interactive:
            self.show(step, "", "", None, "")
            self._live.start(refresh=True)
        return self._console.is_interactive

    def stop(self) -> None:
        self._live.stop()

    def show(self, step: int, figures: str, timing: str, reward: float | None, sample: str) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if reward is not None and math.isfinite(reward):
            self._rewards.append(reward)
        bar = Table.grid(padding=(0, 2))
        bar.add_row(
            Text(f"step {step}/{self._total}", "bold"),
            ProgressBar(self._total, step, width=_WIDTH),
            Text(timing, "cyan"),
        )
        lines = [Text(figures)] if figures else []
        if len(self._rewards) > 1:
            lines.append(Text.assemble(("reward  ", "dim"), (self._spark(), "green")))
        if sample:
            lines.append(Text.assemble(("sample  ", "dim"), sample))
        self._live.update(Group(bar, *lines))

    def note(self, text: str) -> None:
        from rich.text import Text

        self._console.print(Text(text), soft_wrap=True)

    def _spark(self) -> str:
        levels = "_.-=+*%#" if self._console.options.ascii_only else "▁▂▃▄▅▆▇█"
        low, span = min(self._rewards), max(self._rewards) - min(self._rewards)
        return "".join(levels[round(7 * (r - low) / span) if span else 0] for r in self._rewards)
