"""The terminal's display: a bar, the latest figures, the reward's recent course and a sample."""

import math
import sys
from collections import deque

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_WIDTH = 40


class LiveDisplay:
    """Takes text that is already printable, and never reads it as markup."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._rewards: deque[float] = deque(maxlen=_WIDTH)
        self._console = Console(markup=False, highlight=False, emoji=False)
        # While it runs, what others print appears above it.
        self._live = Live(
            console=self._console, refresh_per_second=2, redirect_stderr=sys.stderr.isatty()
        )

    def start(self, step: int) -> bool:
        """False if this terminal cannot redraw a line."""
        if self._console.is_interactive:
            self.show(step, "", "", None, "")
            self._live.start(refresh=True)
        return self._console.is_interactive

    def stop(self) -> None:
        self._live.stop()

    def show(self, step: int, figures: str, timing: str, reward: float | None, sample: str) -> None:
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
        self._console.print(Text(text), soft_wrap=True)

    def _spark(self) -> str:
        levels = "_.-=+*%#" if self._console.options.ascii_only else "▁▂▃▄▅▆▇█"
        low, span = min(self._rewards), max(self._rewards) - min(self._rewards)
        return "".join(levels[round(7 * (r - low) / span) if span else 0] for r in self._rewards)
