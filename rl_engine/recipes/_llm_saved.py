"""What a language model's run folder says: its settings, its sources and its weights."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.runs import checkpoints, published, read_checkpoint, read_metrics


class Weights(NamedTuple):
    model: str
    tokenizer: str | None
    step: int
    state: Any
    """To load into `model`; None if that is already the latest."""


def settings(saved: dict[str, Any], kind: Any, **flags: Any) -> Any:
    """A run's config, under `flags`."""
    keys = {"config", "model", "tokenizer", "data", "eval_data", "rewards", "custom"}
    if missing := keys - saved.keys():
        raise UserError(f"the run's config.json lacks {', '.join(sorted(missing))}")
    if unknown := saved["config"].keys() - {field.name for field in dataclasses.fields(kind)}:
        raise UserError(f"the run's config.json has unknown settings: {', '.join(sorted(unknown))}")
    return kind(**saved["config"] | flags)


def scorers(saved: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The specs of a run's rewards, tools and environment, and which of the three have none."""
    environment = saved.get("environment")
    specs = {
        "rewards": saved["rewards"],
        "tools": saved.get("tools", []),
        "environment": environment["spec"] if environment else None,
    }
    in_memory = [name for name in ("rewards", "tools") if not all(specs[name])]
    return specs, in_memory + ["environment"] * bool(environment and not environment["spec"])


def weights(run: Path, saved: dict[str, Any], *, best: bool, step: int | None) -> Weights:
    """The run's latest weights, its best, or those of a step."""
    if best and step is not None:
        raise UserError("give --best or --step, not both: each says which weights to take")
    latest, finest = (run.expanduser() / name for name in (published.LATEST, published.BEST))
    kept = {x: m["step"] for x in (latest, finest) if (m := published.read_manifest(x))}
    if best and finest not in kept:
        raise UserError(
            f"{run} has no best model, which is kept only while a run is scored on held-out data"
        )
    steps = checkpoints.steps(run.expanduser())
    if not best and step not in (None, *steps, *kept.values()):
        listed = ", ".join(map(str, sorted({*steps, *kept.values()}))) or "none"
        raise UserError(f"{run} does not keep the weights of step {step}. It has: {listed}")
    # A checkpoint comes first, as it alone has DPO's reference.
    checkpoint = None
    if not best and (step is None or step in steps):
        checkpoint = read_checkpoint(run, only="model", step=step)
    fitting = [x for x in kept if (x == finest if best else step in (None, kept[x]))]
    folder = max(fitting, key=kept.__getitem__, default=None)
    if checkpoint and (folder is None or kept[folder] <= checkpoint[0]):
        return Weights(
            *starting_model(run, saved, own_first=True), checkpoint[0], checkpoint[1]["model"]
        )
    if folder:
        published.verify(folder)
        return Weights(str(folder), None, kept[folder], None)
    if not _holds_model(latest):
        raise UserError(f"{run} has no checkpoint yet")
    last = max((row["step"] for row in read_metrics(run)), default=0)  # Format 1 has no manifest.
    return Weights(str(latest), None, last, None)


def starting_model(run: Path, saved: dict[str, Any], *, own_first: bool) -> tuple[str, str | None]:
    """A model and a tokenizer that the run's checkpoints can be loaded into.

    The run's own copy serves if the one that it began with has gone, or always with `own_first`.
    """
    own, source = run.expanduser() / published.LATEST, saved["model"]
    if not (own_first and _holds_model(own)) and (kept := published.starting_point(run)):
        return kept, None
    gone = source is None or (os.path.isabs(source) and not os.path.isdir(source))
    if (own_first or gone) and _holds_model(own):
        return str(own), None
    if source is None:
        raise UserError(f"this run's model was made in memory, and {run} has no copy of it yet")
    return source, saved["tokenizer"]


def objective_at(run: Path, step: int, config: Any) -> Any:
    """DPO's reference at `step`, or None if no checkpoint has it."""
    wanted = step if config.ref_sync_every else None  # If it never moves, any checkpoint has it.
    checkpoint = read_checkpoint(run, only="objective", step=wanted)
    return checkpoint[1]["objective"] if checkpoint else None


def _holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
