"""A run's metrics as a PNG, one panel for each."""

import io
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.runs import _disk
from rl_engine.runs.folder import read_config, read_metrics
from rl_engine.runs.progress import printable

_HEADLINES = (
    *("reward", "eval/reward", "loss", "grad_norm", "entropy", "kl"),
    *("logprob_gap", "completion_length", "tokens_per_second"),
)
_MAX_PANELS = 12


def plot(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    metrics: Sequence[str] = (),
) -> Path:
    """Draw `metrics` (by default the main ones) of the run in `path` to `<run>/curves.png`."""
    read_config(path)
    curves = _curves(read_metrics(path))
    if not curves:
        raise UserError(f"{path} has no metrics to plot yet")
    if unknown := [name for name in metrics if name not in curves]:
        raise UserError(f"{path} has no metric {unknown[0]!r}. It has: {', '.join(curves)}")
    run = Path(path).expanduser().resolve()
    target = run / "curves.png" if out is None else Path(out).expanduser()
    if target.suffix.lower() != ".png":
        raise UserError(f"the plot is a PNG, so its name must end in .png; got {out}")
    chosen = {name: curves[name] for name in metrics or _main_metrics(curves)}
    _disk.replace_file(target, _draw(run.name, chosen))
    return target


def _main_metrics(curves: dict[str, dict[int, float]]) -> list[str]:
    """The headlines, the parts of a reward that has several, then whatever else moves."""
    parts = [name for name in curves if name.startswith("reward/")]
    moving = [name for name in curves if name not in parts and len({*curves[name].values()}) > 1]
    names = dict.fromkeys([*_HEADLINES, *(parts if len(parts) > 1 else []), *moving])
    return ([name for name in names if name in curves] or list(curves))[:_MAX_PANELS]


def _curves(rows: list[dict[str, Any]]) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, value in row.items():
            if name not in ("step", "elapsed") and isinstance(value, (int, float)):
                curves.setdefault(name, {})[row["step"]] = value
    return curves


def _draw(title: str, curves: dict[str, dict[int, float]]) -> bytes:
    import numpy as np
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system
    from matplotlib.ticker import MaxNLocator

    literal: dict[str, Any] = {"parse_math": False, "usetex": False}
    columns = min(len(curves), 3 if len(curves) <= 9 else 4)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(4 * columns, 2.6 * rows + 0.6), layout="constrained")
    figure.suptitle(printable(title, one_line=True), fontweight="bold", **literal)
    figure.supxlabel("step", fontsize="medium")
    axes = None
    for index, (name, curve) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, index, sharex=axes)
        steps, values = list(curve), list(curve.values())
        if (window := len(steps) // 20) > 1:  # a trailing mean over the faint raw curve
            axes.plot(steps, values, color="C0", alpha=0.25, linewidth=1)
            mean = np.convolve(values, np.full(window, 1 / window), "valid")
            axes.plot(steps[window - 1 :], mean, color="C0")
        else:
            axes.plot(steps, values, color="C0", marker=".")
        axes.set_title(printable(name, one_line=True)[:48], loc="left", size="medium", **literal)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
