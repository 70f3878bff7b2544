"""`rl-engine eval DIR`."""

import inspect
import json
import math
from pathlib import Path
from typing import Annotated, Any

import tyro

from rl_engine.errors import UserError
from rl_engine.recipes.recipe import Report
from rl_engine.recipes.training import recipe_of_run
from rl_engine.runs import printable, read_config
from rl_engine.runs import trust as trusting


def main(argv: list[str]) -> int:
    return tyro.cli(_eval, args=argv, prog="rl-engine eval", config=(tyro.conf.FlagCreatePairsOff,))


def _eval(
    run: Path,
    /,
    device: str | None = None,
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
    episodes: int | None = None,
    seed: int | None = None,
    best: bool = False,
    stochastic: bool = False,
    env: str | None = None,
    num_envs: int | None = None,
    max_steps: int | None = None,
    gif: Path | None = None,
    player: str | None = None,
    opponent: str | None = None,
    data: str | None = None,
    step: int | None = None,
    show: int = 5,
    trust: bool = False,
) -> int:
    """Score a run's latest weights, in its env or on held-out data. It may still be training.

    Args:
        run: The run's folder, which is only read.
        device: A torch device to run the weights on.
        as_json: Print one JSON object with the step, the data and the metrics, and no samples.
        episodes: For an env: how many episodes to play; 100 by default.
        seed: For an env: episode i has this seed plus i; 1000000 by default.
        best: Take the weights that scored best in the run's evaluations.
        stochastic: For an env: draw the actions, rather than take the likeliest.
        env: For an env: an id or file.py:factory to use in place of the run's.
        num_envs: For an env: how many episodes to play at once; as in training by default.
        max_steps: For an env: cut an episode short here; the run's eval_max_steps by default.
        gif: For an env: also record the first episode to this file.
        player: For self-play: a past policy or another learner to score, by its name in the table.
        opponent: For self-play: such a name, a run's folder or file.py:function; else random.
        data: For a language model: rows to use in place of the run's held-out data.
        step: For a language model: take the weights that the run keeps of this step.
        show: For a language model: how many samples to print.
        trust: Let a run folder that came from elsewhere run the code that it names.
    """
    if show < 0:
        raise UserError(f"--show must be at least 0, got {show}")
    flags = {
        "device": device,
        "episodes": episodes,
        "seed": seed,
        "best": best or None,
        "stochastic": stochastic or None,
        "env": env,
        "num_envs": num_envs,
        "max_steps": max_steps,
        "gif": gif,
        "data": data,
        "player": player,
        "opponent": opponent,
        "step": step,
    }
    with trusting.granted(trust):
        report = _report(run, {name: value for name, value in flags.items() if value is not None})
    if as_json:
        metrics = {
            name: v if v is not None and math.isfinite(v) else None
            for name, v in report.metrics.items()
        }
        where = {"step": report.step, "data": report.data}
        print(json.dumps({**metrics, **where, **(report.details or {})}))
        return 0
    print(printable(f"{run} at step {report.step}, on {report.data}"))
    _print_table(report.metrics)
    if report.text:
        print(printable(f"\n{report.text}"))
    for sample in report.samples[:show]:
        print()
        _print_table(sample)
    return 0


def _report(run: Path, flags: dict[str, Any]) -> Report:
    evaluate = recipe_of_run(run).evaluate
    if foreign := [name for name in flags if name not in inspect.signature(evaluate).parameters]:
        flag, algorithm = foreign[0].replace("_", "-"), read_config(run)["algorithm"]
        raise UserError(f"--{flag} does not apply to a run of {algorithm}")
    return evaluate(run, **flags)


def _print_table(table: dict[str, Any]) -> None:
    width = max(map(len, table))
    for name, value in table.items():
        text = str(value)
        if isinstance(value, float):
            text = f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
        if len(text) > 300:  # a long prompt's question is at its end, a completion's answer too
            text = f"{text[:100]} ... {text[-200:]}"
        print(printable(f"  {name:<{width}}  {text}", one_line=True))
