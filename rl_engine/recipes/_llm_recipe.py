"""The commands for a language model. What needs no model is checked before torch is imported."""

import dataclasses
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from rl_engine import llm
from rl_engine.distributed import ray as on_ray
from rl_engine.distributed.ray import WorkerConfig
from rl_engine.distributed.ray.connection import check_installed as check_ray
from rl_engine.errors import UserError, require
from rl_engine.llm import tracking, turns
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.data.tasks import TASKS
from rl_engine.llm.description import CHANGES, report_held_out_change
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.vllm import connect
from rl_engine.llm.vllm.settings import BUILTIN
from rl_engine.recipes import _llm_saved, recipe
from rl_engine.recipes._llm_methods import METHODS, Inputs, RolloutInputs
from rl_engine.recipes.recipe import Report
from rl_engine.runs import RunFolder, dependencies, disk, printable, published, trust
from rl_engine.runs.disk import check_target
from rl_engine.runs.folder import read_description
from rl_engine.runs.memory import check_samples_fit, naming_lack_of_memory
from rl_engine.user_code import with_variables

_TRAINING_ROWS_TO_EVALUATE = 64
_CODE = {"reward": "rewards", "tool": "tools", "environment": "environment"}  # flag: argument
_PATHS = ("model", "data", "eval_data")


class _Setup(NamedTuple):
    config: Any
    workers: WorkerConfig


class LLMRecipe:
    changeable: Collection[str] = frozenset(
        {*CHANGES.names, *_PATHS, *_CODE, *(x.name for x in dataclasses.fields(WorkerConfig))}
    )

    def __init__(self, algorithm: str) -> None:
        self._method = METHODS[algorithm]
        self._samples = issubclass(self._method.inputs, RolloutInputs)
        self.Inputs: type = self._method.inputs
        self.sections: Mapping[str, type] = {algorithm.removeprefix("llm-"): self._method.config}
        if self._samples:
            self.sections = {**self.sections, "ray": WorkerConfig}

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> _Setup:
        own, ray = _apart(given)
        if (preset := getattr(inputs, "preset", None)) is not None:
            return _Setup(
                self._method.config.from_preset(preset.lower(), **own), WorkerConfig(**ray)
            )
        return _Setup(self._method.config(**own), WorkerConfig(**ray))

    def train(self, inputs: Any, config: _Setup) -> int:
        recipe.check_filled(inputs, "model", "data", "out")
        scorers = {}
        if self._samples:
            if not inputs.reward and inputs.environment is None:
                raise UserError("--reward is required, unless an --environment gives the reward")
            scorers = {"rewards": list(inputs.reward), "tools": list(inputs.tool)}
            scorers["environment"] = inputs.environment
        RunFolder.check_free(inputs.out)
        return self._train(inputs, config, scorers)

    def resume(self, run: Path, given: Mapping[str, Any]) -> int:
        if recipe.leads():
            RunFolder.open(run).close()  # fails now if the run is still going
        saved = read_description(run)
        trust.check(saved, run, *{*_CODE, *trust.CONNECTIONS} - given.keys())
        own, ray = _apart({k: v for k, v in given.items() if k not in (*_PATHS, *_CODE)})
        before = saved.get("config", {})
        if own.get("rollout") not in (None, before.get("rollout")):
            own = BUILTIN | own  # The other engine's settings no longer apply.
        elif "vllm_options" in before and "vllm_options" not in own:
            own["vllm_options"] = with_variables(before["vllm_options"])
        config = _llm_saved.settings(saved, self._method.config, **own)
        workers = {k: v for k, v in _apart(saved.get("workers", {}))[1].items() if k not in ray}
        setup = _Setup(config, WorkerConfig(**with_variables(workers), **ray))
        if len(given.get("data", "1")) != 1:
            raise UserError("--data takes one file or dataset for a language model")
        paths = {name: given[name] for name in _PATHS if name in given}
        saved |= paths | ({"data": given["data"][0]} if "data" in given else {})
        scorers, unnamed = _llm_saved.scorers(saved)
        scorers |= {name: given[flag] for flag, name in _CODE.items() if flag in given}
        unnamed = [name for flag, name in _CODE.items() if name in unnamed and flag not in given]
        known = {"model": saved["model"] or published.starting_point(run), "data": saved["data"]}
        in_memory = [name for name, source in known.items() if not source] + unnamed
        if config.eval_every and not saved["eval_data"] and saved["data"] not in TASKS:
            in_memory.append("eval_data")
        if in_memory := in_memory + [name for name, given in saved["custom"].items() if given]:
            raise UserError(
                f"this run's {' and '.join(in_memory)} lived only in the memory of the script that "
                f"started it. Run that script again with {self._method.trainer}(..., resume=True)"
            )
        model, tokenizer = _llm_saved.starting_model(run, saved, own_first=False)
        saved["tokenizer"] = tokenizer
        inputs = Inputs(model=model, data=saved["data"], out=str(run), eval_data=saved["eval_data"])
        return self._train(inputs, setup, scorers if self._samples else {}, saved)

    def evaluate(
        self,
        run: Path,
        data: str | None = None,
        device: str | None = None,
        best: bool = False,
        step: int | None = None,
    ) -> Report:
        saved = read_description(run)
        trust.check(saved, run, *_CODE)
        dependencies.report_changes(saved, saved)
        config = _llm_saved.settings(saved, self._method.config)
        if self._samples:  # the run's servers may be gone, or still at work for it
            config = dataclasses.replace(config, **BUILTIN)
        scorers, in_memory = _llm_saved.scorers(saved)
        if in_memory:
            raise UserError(
                f"this run's {' and '.join(in_memory)} lived only in the memory of the script that "
                "started it. Evaluate it from Python, with rl_engine.llm.evaluate"
            )
        kind, source = self._method.rows, data or saved["eval_data"]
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
        if source and not data:
            report_held_out_change(saved, source, rows.fingerprint)
        _check_installed(config)
        if self._samples:
            _check_scorers(config, [rows], **scorers)

        model, tokenizer, step, state = _llm_saved.weights(run, saved, best=best, step=step)
        is_dpo = saved["algorithm"] == "dpo"
        dpo_state = _llm_saved.objective_at(run, step, config) if is_dpo else None

        import torch

        from rl_engine.llm.evaluation import evaluate_saved

        if device or (config.device.startswith("cuda") and not torch.cuda.is_available()):
            config = dataclasses.replace(config, device=device or "cpu")
        with naming_lack_of_memory("Give --device cpu, or a device with more memory"):
            result = evaluate_saved(
                getattr(llm, self._method.trainer).objective(config),
                model,
                rows,
                tokenizer,
                state,
                step,
                dpo_state,
                **(scorers if self._samples else {}),
            )
        shown = [{k: s[k] for k in ("prompt", "completion", "reward")} for s in result.samples]
        return Report(step, label, result.metrics, shown)

    @naming_lack_of_memory("Exporting needs room for the whole model in fp32")
    def export(self, run: Path, out: Path, *, best: bool, step: int | None) -> str:
        saved = read_description(run)
        config = _llm_saved.settings(saved, self._method.config)
        target = _free_folder(out)
        _check_installed(config)
        source, tokenizer, step, state = _llm_saved.weights(run, saved, best=best, step=step)

        import torch

        from rl_engine.llm.model import loading, lora

        tokenizer = loading.load_tokenizer(tokenizer, source)
        model = loading.load_model(source, torch.device("cpu"), config, state)
        if state is not None:
            loading.load_weights(model, state)
        how = ", with its adapter merged in" if lora.has_adapter(model) else ""
        model = loading.standalone(model)
        with disk.replace_folder(target) as folder:
            loading.save_model(model, tokenizer, folder)
            _free_folder(out)  # again, since whatever is there by now would be deleted
        return f"wrote {out}: the model at step {step}{how}, for transformers' from_pretrained"

    def _train(
        self, inputs: Inputs, setup: _Setup, scorers: dict[str, Any], saved: Any = None
    ) -> int:
        """`saved` is the `config.json` of a run to resume."""
        config, workers = setup
        check_samples_fit(config)
        if workers._wanted:
            workers._check_fits(config.rollout)
            check_ray()
        if inputs.model.startswith(("/", ".", "~")) and not os.path.exists(
            os.path.expanduser(inputs.model)
        ):
            moved = ". If it has moved, give --model" if saved else ""
            raise UserError(f"there is no model folder {inputs.model}{moved}")
        _check_installed(config)
        kind = self._method.rows
        data = load_prompts(inputs.data, config, kind)
        if held_out := load_eval_prompts(inputs.eval_data, config, kind):
            # A task's name, which here means its held-out split.
            held_out.source = held_out.source or inputs.eval_data
        elif inputs.eval_data is not None:
            held_out = load_prompts(inputs.eval_data, config, kind)
        elif config.eval_every and load_eval_prompts(data, config, kind) is None:
            raise UserError("--eval-every needs --eval-data to evaluate on")
        if scorers:
            _check_scorers(config, [data, held_out], **scorers)
            connect.check_available(config)
        tracking.check(config.report_to, saved and saved.get("trackers"))

        with ExitStack() as stack:
            with recipe.loading():
                recipe.check_backend()
                if recipe.leads():
                    print(printable(f"loading {inputs.model}"), file=sys.stderr)
                if workers._wanted:
                    scorers = {
                        **scorers,
                        "workers": stack.enter_context(on_ray.RayWorkers(workers)),
                    }
                trainer = getattr(llm, self._method.trainer)(
                    inputs.model,
                    data,
                    config=config,
                    out=inputs.out,
                    tokenizer=saved and saved["tokenizer"],
                    eval_data=held_out,
                    resume=saved is not None,
                    **scorers,
                )
            trainer.train()
        stopped = trainer.stopped_by and trainer.step < config.steps
        if not recipe.leads():
            return 128 + trainer.stopped_by if stopped else 0
        if stopped:
            return recipe.report_stop(trainer.stopped_by, trainer.step, inputs.out)
        folder = Path(inputs.out, "model")
        best = published.read_manifest(Path(inputs.out, published.BEST).expanduser())
        if trainer._loop.idle_steps.throughout:
            print(
                printable(f"nothing was learnt, so {folder} is no better than the starting model")
            )
            return 0
        if best and best["step"] != trainer.step:
            print(
                printable(f"step {best['step']} scored best, and is in {folder.with_name('best')}")
            )
        if (folder.expanduser() / "adapter_config.json").exists():
            print(printable(f"the trained adapter is in {folder}; `rl-engine export` merges it"))
        else:
            print(printable(f"the trained model is in {folder}"))
        return 0


def _apart(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The method's settings, and the workers'."""
    theirs = {field.name for field in dataclasses.fields(WorkerConfig)} & given.keys()
    return {k: v for k, v in given.items() if k not in theirs}, {k: given[k] for k in theirs}


def _check_installed(config: Any) -> None:
    for name in ["transformers"] + ["peft"] * (config.lora_rank is not None):
        require(name, "llm")


def _check_scorers(
    config: Any, data: list[PromptSet | None], rewards: Any, tools: Any, environment: Any
) -> None:
    interaction = turns.load(tools, environment)
    optional = bool(interaction and interaction.gives_rewards)
    scorer = Rewards(rewards, config.reward_weights, config.reward_timeout, optional=optional)
    for rows in filter(None, data):
        scorer.check([*rows.columns, *(interaction.reward_columns if interaction else ())])


def _free_folder(out: Path) -> Path:
    target = out.expanduser().resolve()
    if target.suffix.lower() == ".onnx":
        raise UserError(f"a language model is exported as a folder, not as ONNX; got {out}")
    check_target(target / "config.json")
    if target.exists() and any(target.iterdir()):
        raise UserError(f"{out} is not empty. Name a new folder")
    return target
