"""Plots the metrics of one run or several as a PNG, with one panel for each metric."""

import io
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.runs.disk import check_target, write_file
from rl_engine.runs.folder import read_config, read_metrics
from rl_engine.runs.progress import printable

_HEADLINES = (
    "reward",
    "eval/reward",
    "episode_return",
    "eval/episode_return",
    "episode_length",
    "rating",
    "win_rate",
    "eval/win_rate",
    "stage",
    "loss",
    "grad_norm",
    "entropy",
    "kl",
    "logprob_gap",
    "completion_length",
    "tokens_per_second",
    "steps_per_second",
)
_COUNTERS = ("env_steps", "episodes", "updates")
_MAX_PANELS = 12
_BAND_POINTS = 200
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_Curve = dict[int, float]
_Path = str | os.PathLike[str]
_INPUTS = (
    "algorithm",
    "custom",
    "files",
    "fingerprints",
    "env",
    "env_name",
    "num_envs",
    "observation_space",
    "action_space",
    "agents",
    "model",
    "tokenizer",
    "data",
    "data_fingerprint",
    "eval_data",
    "eval_fingerprint",
    "rewards",
    "reward_names",
    "tools",
    "environment",
)
# These settings do not change what a run learns, so runs that differ in them are still grouped.
_IGNORED = (
    "steps",
    "stop_at_return",
    "checkpoint_every",
    "keep_checkpoints",
    "eval_every",
    "report_to",
    "workers",
)


class SeedGroup(NamedTuple):
    """Runs that differ only in their seed, and their label in the legend."""

    label: str
    runs: list[Path]


def plot(
    path: _Path | Sequence[_Path], out: _Path | None = None, metrics: Sequence[str] = ()
) -> Path:
    """Draw `metrics` (by default the main ones) of a run to `<run>/curves.png`.

    Several runs share their panels, in `<first run>/comparison.png`. Those that differ only in
    their seed become one mean, in a band from the lowest to the highest.
    """
    given = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not given:
        raise UserError("name at least one run to plot")
    configs = {Path(run).expanduser().resolve(): read_config(run) for run in given}
    rows = {run: read_metrics(run) for run in configs}
    axis = _axis(list(rows.values()))
    curves = {run: _curves(lines, axis) for run, lines in rows.items()}
    if empty := [run for run in curves if not curves[run]]:
        raise UserError(f"{empty[0]} has no metrics to plot yet")

    values: dict[str, set[float]] = {}
    for name, curve in (item for run in curves.values() for item in run.items()):
        values.setdefault(name, set()).update(curve.values())
    if unknown := [name for name in metrics if name not in values]:
        raise UserError(f"{given[0]} has no metric {unknown[0]!r}. It has: {', '.join(values)}")
    default = next(iter(configs)) / ("curves.png" if len(configs) == 1 else "comparison.png")
    target = default if out is None else Path(out).expanduser()
    check_target(target, ".png")
    names = list(dict.fromkeys(metrics)) or _main_metrics(values)
    write_file(target, _draw(group_seeds(configs), curves, names, axis))
    return target


def _axis(runs: list[list[dict[str, Any]]]) -> str:
    """Choose the x axis: env steps, or updates for a run that learns from data alone."""
    for name in ("env_steps", "updates"):
        if all(all(name in row for row in rows) and rows and rows[-1][name] for rows in runs):
            return name
    return "step"


def _main_metrics(values: dict[str, set[float]]) -> list[str]:
    """Choose the headline metrics, the parts of a reward, and then any others that vary."""
    parts = [name for name in values if name.startswith("reward/")]
    moving = [name for name in values if name not in (*parts, *_COUNTERS) and len(values[name]) > 1]
    names = dict.fromkeys([*_HEADLINES, *(parts if len(parts) > 1 else []), *moving])
    return ([name for name in names if name in values] or list(values))[:_MAX_PANELS]


def _curves(rows: list[dict[str, Any]], axis: str) -> dict[str, _Curve]:
    curves: dict[str, _Curve] = {}
    for row in rows:
        for name, value in row.items():
            if name not in ("step", axis) and isinstance(value, (int, float)):
                curves.setdefault(name, {})[row[axis]] = value
    curves.pop("elapsed", None)
    return curves


def _draw(
    groups: list[SeedGroup], curves: dict[Path, dict[str, _Curve]], names: list[str], axis: str
) -> bytes:
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

    columns = min(len(names), 3 if len(names) <= 9 else 4)
    rows = math.ceil(len(names) / columns)
    height = 2.6 * rows + 0.4 + 0.25 * len(groups)
    figure = Figure(figsize=(4 * columns, height), layout="constrained")
    labels = [printable(group.label, one_line=True)[: 45 * columns] for group in groups]
    if len(groups) == 1:
        figure.suptitle(labels[0], fontweight="bold", **_LITERAL)
    else:
        keys = [Line2D([], [], color=f"C{number}") for number in range(len(groups))]
        for text in figure.legend(keys, labels, loc="outside upper left", frameon=False).texts:
            text.set(**_LITERAL)
    figure.supxlabel(axis.replace("_", " "), fontsize="medium")
    axes = None
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index, sharex=axes)
        for number, group in enumerate(groups):
            seeds = [curves[run][name] for run in group.runs if name in curves[run]]
            if len(seeds) == 1:
                _draw_run(axes, seeds[0], f"C{number}")
            elif seeds:
                _draw_seeds(axes, seeds, f"C{number}")
        axes.set_title(printable(name, one_line=True)[:48], loc="left", size="medium", **_LITERAL)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _draw_run(axes: Any, curve: _Curve, color: str) -> None:
    import numpy as np

    steps, values = list(curve), list(curve.values())
    if (window := len(steps) // 20) > 1:  # a trailing mean over the faint raw curve
        axes.plot(steps, values, color=color, alpha=0.25, linewidth=1)
        mean = np.convolve(values, np.full(window, 1 / window), "valid")
        axes.plot(steps[window - 1 :], mean, color=color)
    else:
        axes.plot(steps, values, color=color, marker=".")


def _draw_seeds(axes: Any, seeds: list[_Curve], color: str) -> None:
    """Draw the mean and the range of several seeds.

    The mean covers only the steps that every seed has, since past those it would favour the seeds
    that ran longest. There each seed is drawn alone.
    """
    import numpy as np

    first, last = max(map(min, seeds)), min(map(max, seeds))
    for curve in seeds:
        rest = {step: value for step, value in curve.items() if step >= last}
        axes.plot(list(rest), list(rest.values()), color=color, alpha=0.4, linewidth=1)
    if first <= last:
        steps = np.linspace(first, last, _BAND_POINTS)
        values = np.stack([np.interp(steps, list(curve), list(curve.values())) for curve in seeds])
        axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.2, linewidth=0)
        axes.plot(steps, values.mean(0), color=color, marker="." if first == last else None)


def group_seeds(configs: Mapping[Path, Mapping[str, Any]]) -> list[SeedGroup]:
    """Group the runs, given with their `config.json`, that differ only in `seed`."""
    found: list[tuple[dict[str, Any], dict[Any, Path]]] = []
    for run, config in configs.items():
        setting = _setting(config)
        seed = setting.pop("seed", None)
        if _has_unknown_input(config):
            setting["run"] = run
        # A second run with the same seed is not another sample, so it starts a new group.
        fitting = (seeds for other, seeds in found if other == setting and seed not in seeds)
        if (seeds := next(fitting, None)) is None:
            found.append((setting, seeds := {}))
        seeds[seed] = run
    root = Path(os.path.commonpath([run.parent for run in configs]))
    return [SeedGroup(_label([*seeds.values()], root), [*seeds.values()]) for _, seeds in found]


def _setting(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts of a `config.json` that decide what the run learns."""
    settings = config.get("config")
    if not isinstance(settings, dict):  # a folder of the user's own loop
        return dict(config)
    kept = {name: value for name, value in settings.items() if name not in _IGNORED}
    if _follows_horizon(settings):
        kept["schedule_horizon"] = config.get("schedule_horizon")
    return kept | {f"input {name}": config.get(name) or None for name in _INPUTS}


def _follows_horizon(settings: Mapping[str, Any]) -> bool:
    """Whether a learning rate, exploration or a bonus is spread over the length of the run."""
    return (
        settings.get("schedule", "constant") != "constant"
        or "exploration_fraction" in settings
        or settings.get("bonus", "none") != "none"
    )


def _has_unknown_input(config: Mapping[str, Any]) -> bool:
    """Whether an input lived only in memory, and the run records no more than its name."""
    if not isinstance(config.get("config"), dict):
        return False
    if config.get("model", "") is None:  # No fingerprint covers a loaded model's weights.
        return True
    environment = config.get("environment") or {}
    sources = [config.get("env", ""), environment.get("spec", "")]
    sources += [*config.get("rewards", ()), *config.get("tools", ())]
    in_memory = None in sources or any((config.get("custom") or {}).values())
    return in_memory and not config.get("fingerprints")


def _label(runs: list[Path], root: Path) -> str:
    names = [str(run.relative_to(root)) for run in runs]
    if len(names) == 1:
        return names[0]
    shared = os.path.commonprefix(names)  # noqa: RUF071  (by character is what a label needs)
    return f"{shared + '*' if shared else ', '.join(names)} ({len(names)} seeds)"
