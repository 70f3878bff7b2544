"""Reads a language model's run folder: its settings, its inputs and its weights."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rl_engine.errors import UserError, require
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.description import report_held_out_change
from rl_engine.runs import checkpoints, disk, published, read_checkpoint, read_metrics
from rl_engine.runs.folder import read_description
from rl_engine.runs.memory import naming_lack_of_memory

_log = logging.getLogger(__name__)

_TRAINING_ROWS_TO_EVALUATE = 64


class Weights(NamedTuple):
    model: str
    tokenizer: str | None
    step: int
    state: Any
    """The weights to load into `model`, or None if it already has them."""


def settings(saved: Mapping[str, Any], kind: Any, **flags: Any) -> Any:
    """Return a run's config, with `flags` over its settings."""
    keys = {"config", "model", "tokenizer", "data", "eval_data", "rewards", "custom"}
    if missing := keys - saved.keys():
        raise UserError(f"the run's config.json lacks {', '.join(sorted(missing))}")
    if unknown := saved["config"].keys() - {field.name for field in dataclasses.fields(kind)}:
        raise UserError(f"the run's config.json has unknown settings: {', '.join(sorted(unknown))}")
    return kind(**saved["config"] | flags)


def scorers(saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the specs of a run's rewards, tools and environment, and which of them have none."""
    environment = saved.get("environment")
    specs = {
        "rewards": saved["rewards"],
        "tools": saved.get("tools", []),
        "environment": environment["spec"] if environment else None,
    }
    in_memory = [name for name in ("rewards", "tools") if not all(specs[name])]
    if environment and not environment["spec"]:
        in_memory.append("environment")
    return specs, in_memory


def describe_given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Record which further arguments a user's trainer was given, and whether by name."""

    def is_named(value: Any) -> bool:
        values = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(x, str) for x in values)

    paths = ("model", "tokenizer", "data", "eval_data")
    given = {name: is_named(value) for name, value in arguments.items() if name not in paths}
    return {"algorithm_arguments": given}


def given_to_trainer(saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments of a user's trainer that the run has specs of, and the rest's names."""
    specs, _ = scorers(saved)
    specs |= {name: [*filter(None, specs[name])] for name in ("rewards", "tools")}
    given = saved.get("algorithm_arguments", {})
    found = {name: specs[name] for name, is_named in given.items() if is_named and name in specs}
    return found, [name for name in given if name not in found]


def rows_to_evaluate(
    saved: Mapping[str, Any], data: str | None, config: Any, kind: Any
) -> tuple[PromptSet, str, Any]:
    """Return `data`, or else the run's own rows, with a label for them and the config to use."""
    source = data or saved["eval_data"]
    if rows := load_eval_prompts(source or saved["data"], config, kind):
        label = f"the held-out prompts of {source or saved['data']}"
    elif source:
        rows, label = load_prompts(source, config, kind), source
    elif saved["data"]:
        rows = load_prompts(saved["data"], config, kind)
        count = min(config.eval_prompts or _TRAINING_ROWS_TO_EVALUATE, len(rows))
        config = dataclasses.replace(config, eval_prompts=count)
        label = f"its first {count} training prompts (not held out: give those with --data)"
    else:
        raise UserError("this run's data lived only in memory, so give some with --data FILE")
    if "image_processor" in saved:
        rows.look_for_images()
    if source and not data:
        report_held_out_change(saved, source, rows.fingerprint)
    return rows, label, config


def weights(run: Path, saved: Mapping[str, Any], *, best: bool, step: int | None) -> Weights:
    """Return the run's latest weights, its best, or those of a step."""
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
    # A checkpoint comes first, as it alone has the objective's state.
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


def starting_model(
    run: Path, saved: Mapping[str, Any], *, own_first: bool
) -> tuple[str, str | None]:
    """Return a model and a tokenizer that the run's checkpoints can be loaded into.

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
    """Return the objective's state at `step`, or None if no checkpoint can stand for it."""
    moves = bool(getattr(config, "ref_sync_every", 0))
    exact = moves or step in checkpoints.steps(run.expanduser())
    # A reference that never moves is the same in every checkpoint.
    if not (checkpoint := read_checkpoint(run, only="objective", step=step if exact else None)):
        return None
    state = checkpoint[1]["objective"]
    if checkpoint[0] != step and "attributes" in state:
        _log.warning(
            "step %d has no checkpoint, so the objective's own state is that of step %d",
            step,
            checkpoint[0],
        )
    return state


@naming_lack_of_memory("Exporting needs room for a layer in fp32, and for a base that is quantised")
def export(
    run: Path, out: Path, kind: Any, *, best: bool, step: int | None, dtype: str | None = None
) -> str:
    """Write a run's weights as a plain transformers model. `kind` is the class of its config."""
    saved = read_description(run)
    config = settings(saved, kind)
    target = _free_folder(out)
    check_installed(config)
    source, tokenizer, step, state = weights(run, saved, best=best, step=step)

    from rl_engine.llm.model import export as exporting
    from rl_engine.llm.model import loading, lora, quantized, tokenizer_loading
    from rl_engine.llm.model import processor as processors

    quantized.check_dequantizable(loading.load_config(source), "export")
    processor = None
    if "image_processor" in saved:
        processor = tokenizer_loading.load_processor(
            tokenizer, source, {}, saved["image_processor"]
        )
    tokenizer = tokenizer_loading.load_tokenizer(processor or tokenizer, source)
    model = loading.load_model(source, torch.device("cpu"), config, state, trains=False)
    if processor is not None:
        processors.attach(model, processor)
    if state is not None:
        loading.load_weights(model, state, share=True)
    how = f" in {dtype}" if dtype else ""
    if lora.has_adapter(model):
        base = "to the dequantised base" if quantized.method_of(model.config) else ""
        how += f", with its adapter merged in{base}"
    with disk.replace_folder(target) as folder:
        exporting.write(model, tokenizer, folder, dtype or "fp32")
        _free_folder(out)  # Check again, since whatever is there by now would be deleted.
    return f"wrote {out}: the model at step {step}{how}, for transformers' from_pretrained"


def check_installed(config: Any) -> None:
    """Raise if a library that a run with this config needs is missing."""
    require("transformers", "llm")
    if config.lora_rank is not None:
        require("peft", "llm")
    if config.quantize != "none":
        require("bitsandbytes", "quantize", f"--quantize {config.quantize} needs bitsandbytes")


def _free_folder(out: Path) -> Path:
    target = out.expanduser().resolve()
    if target.suffix.lower() == ".onnx":
        raise UserError(f"a language model is exported as a folder, not as ONNX; got {out}")
    disk.check_target(target / "config.json")
    if target.exists() and any(target.iterdir()):
        raise UserError(f"{out} is not empty. Name a new folder")
    return target


def _holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
