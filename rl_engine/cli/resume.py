"""`rl-engine resume DIR`."""

from pathlib import Path

import tyro

from rl_engine import recipes


def main(argv: list[str]) -> int:
    return tyro.cli(_resume, args=argv, prog="rl-engine resume")


def _resume(run: Path, /, steps: int | None = None) -> int:
    """Continue a run from its newest checkpoint, with the settings that it was started with.

    Args:
        run: The run's folder.
        steps: A new total for the whole run, not a number of further steps.
    """
    return recipes.of_run(run).resume(run, steps)
