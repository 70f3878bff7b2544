"""`rl-engine plot DIR`."""

from pathlib import Path

import tyro

from rl_engine import runs


def main(argv: list[str]) -> int:
    return tyro.cli(_plot, args=argv, prog="rl-engine plot")


def _plot(run: Path, /, out: Path | None = None, metrics: tuple[str, ...] = ()) -> int:
    """Draw a run's curves to a PNG, and print its path. The run may still be training.

    Args:
        run: The run's folder.
        out: Where to write it; curves.png in the run's folder by default.
        metrics: Which metrics to draw; the main ones by default.
    """
    print(runs.printable(str(runs.plot(run, out, metrics))))
    return 0
