"""`rl-engine eval DIR`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import tyro

from rl_engine import recipes
from rl_engine.errors import UserError
from rl_engine.runs import printable


def main(argv: list[str]) -> int:
    return tyro.cli(_eval, args=argv, prog="rl-engine eval", config=(tyro.conf.FlagCreatePairsOff,))


def _eval(
    run: Path,
    /,
    data: str | None = None,
    show: int = 5,
    device: str | None = None,
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
) -> int:
    """Score a run's latest weights on held-out data. The run may still be training.

    Args:
        run: The run's folder, which is only read.
        data: Prompts to use in place of the run's held-out data.
        show: How many samples to print.
        device: A torch device to use in place of the run's.
        as_json: Print one JSON object with the step, the data and the metrics, and no samples.
    """
    if show < 0:
        raise UserError(f"--show must be at least 0, got {show}")
    report = recipes.of_run(run).evaluate(run, data, device)
    if as_json:
        metrics = {name: v if math.isfinite(v) else None for name, v in report.metrics.items()}
        print(json.dumps({**metrics, "step": report.step, "data": report.data}))
        return 0
    print(printable(f"{run} at step {report.step}, on {report.data}"))
    _print_table(report.metrics)
    for sample in report.samples[:show]:
        print()
        _print_table(sample)
    return 0


def _print_table(table: dict[str, Any]) -> None:
    width = max(map(len, table))
    for name, value in table.items():
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        if len(text) > 300:  # a long prompt's question is at its end, a completion's answer too
            text = f"{text[:100]} ... {text[-200:]}"
        print(printable(f"  {name:<{width}}  {text}", one_line=True))
