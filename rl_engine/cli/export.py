"""`rl-engine export DIR OUT`."""

from pathlib import Path
from typing import Literal

import tyro

from rl_engine.recipes.training import recipe_of_run
from rl_engine.runs import printable
from rl_engine.runs import trust as trusting


def main(argv: list[str]) -> int:
    pairs_off = (tyro.conf.FlagCreatePairsOff,)
    return tyro.cli(_export, args=argv, prog="rl-engine export", config=pairs_off)


def _export(
    run: Path,
    out: Path,
    /,
    best: bool = False,
    step: int | None = None,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    trust: bool = False,
) -> int:
    """Write an env's policy as ONNX, or a language model with any adapter merged in.

    Args:
        run: The run's folder.
        out: For an env, a file such as policy.onnx; for a language model, a new folder.
        best: Take the weights that scored best in the run's evaluations, not the latest.
        step: For a language model: take the weights that the run keeps of this step.
        dtype: For a language model: round the merged weights to this; by default fp32.
        trust: Let a run folder that came from elsewhere run the code that it names.
    """
    with trusting.granted(trust):
        print(printable(recipe_of_run(run).export(run, out, best=best, step=step, dtype=dtype)))
    return 0
