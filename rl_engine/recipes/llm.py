"""The commands for a language model, for any objective or any subclass of a trainer.

What needs no model is checked before transformers is imported, which takes seconds.
"""

import dataclasses
import inspect
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Any, NamedTuple

import torch

from rl_engine.distributed import ray as on_ray
from rl_engine.distributed.ray import WorkerConfig
from rl_engine.distributed.ray.connection import check_installed as check_ray
from rl_engine.errors import UserError, require
from rl_engine.llm import turns
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.data.tasks import TASKS
from rl_engine.llm.objectives.objective import Objective, check_class
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.vllm import connect
from rl_engine.llm.vllm.settings import BUILTIN
from rl_engine.recipes import llm_saved, recipe
from rl_engine.recipes.recipe import Report
from rl_engine.recipes.registry import Method
from rl_engine.runs import RunFolder, dependencies, printable, published, trackers, trust
from rl_engine.runs.folder import read_description
from rl_engine.runs.memory import check_samples_fit, naming_lack_of_memory
from rl_engine.runs.resume import changeable
from rl_engine.settings import with_suggestion
from rl_engine.user_code import with_variables

_CODE = {"reward": "rewards", "tool": "tools", "environment": "environment"}  # flag: argument
_PATHS = ("model", "data", "eval_data")
_WORKER_SETTINGS = frozenset(field.name for field in dataclasses.fields(WorkerConfig))


@dataclass(frozen=True, kw_only=True)
class LLMInputs:
    model: str
    """A Hugging Face causal language model or a LoRA adapter: its name on the hub, or a folder."""
    data: str | None = None
    """A JSON Lines, JSON, CSV, TSV or Parquet file, a dataset's name, or a built-in task. Only a
    dry run can do without."""
    out: str | None = None
    """Folder for the run. Only a dry run can do without."""
    eval_data: str | None = None
    """Held-out rows, in the same form as the data."""
    dry_run: bool = False
    """Print the memory plan and stop, with no weight loaded. With --memory, plan for a GPU of that
    size."""


@dataclass(frozen=True, kw_only=True)
class RolloutInputs(LLMInputs):
    reward: tuple[str, ...] = ()
    """One or more of file.py:function, module:function or a built-in; needed unless an environment
    gives the reward. May be repeated."""
    tool: tuple[str, ...] = ()
    """One or more of file.py:function or module:function for the model to call; may be repeated."""
    environment: str | None = None
    """file.py:Class or module:Class, which answers the model's turns."""


@dataclass(frozen=True, kw_only=True)
class GRPOInputs(RolloutInputs):
    preset: str | None = None
    """The settings of a published variant, which apply under the flags: grpo, dr-grpo, dapo, gspo,
    cispo, rloo or reinforce++."""


class _Setup(NamedTuple):
    config: Any
    workers: WorkerConfig


class LLMRecipe:
    """Trains, resumes, evaluates and exports the runs of one objective or trainer."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._own_trainer: Any = None if issubclass(method.cls, Objective) else method.cls
        self._objective: Any = getattr(self._own_trainer, "objective", method.cls)
        if self._objective is self._own_trainer:
            raise UserError(
                f"{method.name} must name its objective, as in `objective = MyObjective`"
            )
        check_class(self._objective)
        self._Config = getattr(method.cls, "Config", self._objective.Config)
        self._samples = self._objective.data == "prompts"
        self.Inputs: type = LLMInputs
        self.sections: Mapping[str, type] = {method.name.lower().removeprefix("llm-"): self._Config}
        if self._samples:
            self.Inputs = GRPOInputs if hasattr(self._Config, "from_preset") else RolloutInputs
            self.sections = {**self.sections, "ray": WorkerConfig}
        self.changeable: Collection[str] = {*changeable(self.sections.values()), *_PATHS, *_CODE}
        self._settings = {x.name for c in self.sections.values() for x in dataclasses.fields(c)}
        taken = {x.name for x in dataclasses.fields(self.Inputs)} | {"config", "trust", "tokenizer"}
        taken |= {*_WORKER_SETTINGS, *_CODE.values()} if self._samples else set()
        if clash := taken & {field.name for field in dataclasses.fields(self._Config)}:
            raise UserError(
                f"{self._Config.__name__}.{min(clash)} has the name of a flag. Rename it"
            )

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> _Setup:
        return self._setup(given, getattr(inputs, "preset", None))

    def train(self, inputs: Any, config: _Setup) -> int:
        arguments = _arguments(vars(inputs))
        if inputs.dry_run:
            recipe.check_filled(inputs, "model")
            self._dry_run(config.config, arguments, quiet=False)
            return 0
        if missing := [f"--{name}" for name in ("data", "out") if getattr(inputs, name) is None]:
            raise UserError(f"{' and '.join(missing)} must be given, unless this is a --dry-run")
        recipe.check_filled(inputs, "model", "data", "out")
        required = self._samples and self._objective.needs_rewards and not self._own_trainer
        if required and not inputs.reward and inputs.environment is None:
            raise UserError("--reward is required, unless an --environment gives the reward")
        RunFolder.check_free(inputs.out)
        return _report(self._train(inputs.out, config, arguments, command=True), inputs.out)

    def resume(self, run: Path, given: Mapping[str, Any]) -> int:
        if len(given.get("data", "1")) != 1:
            raise UserError("--data takes one file or dataset for a language model")
        arguments = _arguments(given) | ({"data": given["data"][0]} if "data" in given else {})
        settings = {name: value for name, value in given.items() if name in self._settings}
        return _report(self._resume(run, settings, arguments, command=True), run)

    def train_from_python(
        self, out: Path | None, given: Mapping[str, Any], *, resume: bool, preset: Any, quiet: bool
    ) -> tuple[Any, Signals | None]:
        settings, arguments = self._sort_keywords(
            {k: x for k, x in given.items() if k != "dry_run"}
        )
        if given.get("dry_run"):
            setup = self._setup(settings, preset if isinstance(preset, str) else None)
            return self._dry_run(setup.config, arguments, quiet=quiet), None
        if out is None:
            raise UserError("training a language model needs out, the folder for the run")
        if resume and (out.expanduser() / "config.json").exists():
            trainer = self._resume(out, settings, arguments, quiet=quiet)
        elif missing := [name for name in ("model", "data") if name not in arguments]:
            raise UserError(f"training a language model needs {' and '.join(missing)}")
        else:
            setup = self._setup(settings, preset if isinstance(preset, str) else None)
            trainer = self._train(out, setup, arguments, quiet=quiet)
        return trainer, trainer.stopped_by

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
        config = llm_saved.settings(saved, self._Config)
        if self._samples:  # The run's servers may be gone, or still at work for it.
            config = dataclasses.replace(config, **BUILTIN)
        scorers, in_memory = llm_saved.scorers(saved)
        if in_memory:
            scorers = self._scorers_of_own_trainer(run, saved, config, in_memory)
        rows, label, config = llm_saved.rows_to_evaluate(saved, data, config, self._objective.data)
        llm_saved.check_installed(config)
        if self._samples:
            self._check_scorers(config, [rows], scorers)
        model, tokenizer, step, state = llm_saved.weights(run, saved, best=best, step=step)
        if device or (config.device.startswith("cuda") and not torch.cuda.is_available()):
            config = dataclasses.replace(config, device=device or "cpu")
        objective, objective_state = self._objective(config), None
        by_reward = self._samples and (objective.needs_rewards or scorers["rewards"])
        if not by_reward and (objective.needs_reference or not self._method.builtin):
            objective_state = llm_saved.objective_at(run, step, config)

        from rl_engine.llm.evaluation import evaluate_saved

        with naming_lack_of_memory("Give --device cpu, or a device with more memory"):
            result = evaluate_saved(
                objective, model, rows, tokenizer, state, step, objective_state, saved, **scorers
            )
        fields = ("prompt", "completion", "reward")[: 3 if "reward" in result.metrics else 2]
        shown = [{name: sample[name] for name in fields} for sample in result.samples]
        return Report(step, label, result.metrics, shown)

    def export(
        self, run: Path, out: Path, *, best: bool, step: int | None, dtype: str | None = None
    ) -> str:
        return llm_saved.export(run, out, self._Config, best=best, step=step, dtype=dtype)

    def _dry_run(self, config: Any, arguments: Mapping[str, Any], *, quiet: bool) -> Any:
        """Print the memory plan, and return it."""
        if "model" not in arguments:
            raise UserError("a dry run needs model")
        require("transformers", "llm")
        from rl_engine.llm.memory.dry_run import plan_only

        planned = plan_only(self._objective, config, **arguments)
        if not quiet and recipe.leads():
            print(planned)
        return planned.plan

    def _setup(self, given: Mapping[str, Any], preset: str | None) -> _Setup:
        own, ray = self._split_settings(given)
        if preset is None:
            return _Setup(self._Config(**own), WorkerConfig(**ray))
        if not hasattr(self._Config, "from_preset"):
            raise UserError(f"{self._method.name} has no presets, got {preset!r}")
        return _Setup(self._Config.from_preset(preset.lower(), **own), WorkerConfig(**ray))

    def _split_settings(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the objective's settings, and those of Ray's workers."""
        ray = {k: x for k, x in given.items() if self._samples and k in _WORKER_SETTINGS}
        return {k: x for k, x in given.items() if k not in ray}, ray

    def _sort_keywords(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Divide the keywords of `rl_engine.train` into settings and the trainer's arguments."""
        given, settings = {_CODE.get(name, name): x for name, x in given.items()}, {}
        if (config := given.pop("config", None)) is not None:
            if not isinstance(config, self._Config):
                raise UserError(f"config must be a {self._Config.__name__}, got {config!r:.60}")
            settings = dataclasses.asdict(config)
        known = {*_PATHS, "tokenizer", *((*_CODE.values(), "workers") if self._samples else ())}
        for cls in filter(None, (self._objective, self._own_trainer)):
            for base in cls.__mro__[:-1]:
                parameters = inspect.signature(base.__init__).parameters.values()
                known |= {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        arguments = {}
        for name, value in given.items():
            is_object = name in known and not isinstance(value, str)  # such as a loaded critic
            if name in self._settings and not is_object:
                settings[name] = value
            elif name not in known:
                wanted = with_suggestion(name, {*self._settings, *known})
                raise UserError(f"{self._method.name} has no setting {wanted}")
            elif value is not None:
                arguments[name] = value
        return settings, arguments

    def _resume(
        self, run: Path, given: Mapping[str, Any], arguments: Mapping[str, Any], **how: bool
    ) -> Any:
        """Go on with a run, with `given` over its settings and `arguments` over its inputs."""
        if recipe.leads():
            RunFolder.open(run).close()  # This fails now if the run is still going.
        saved = read_description(run)
        self._method.check_is_that_of(saved, "resume")
        named = {*given, *(flag for flag, name in _CODE.items() if name in arguments)}
        trust.check(saved, run, *{*_CODE, *trust.CONNECTIONS} - named)
        own, ray = self._split_settings(given)
        before = saved.get("config", {})
        if own.get("rollout") not in (None, before.get("rollout")):
            own = BUILTIN | own  # The other engine's settings no longer apply.
        elif "vllm_options" in before and "vllm_options" not in own:
            own["vllm_options"] = with_variables(before["vllm_options"])
        config = llm_saved.settings(saved, self._Config, **own)
        workers = self._split_settings(saved.get("workers", {}))[1]
        workers = with_variables({name: x for name, x in workers.items() if name not in ray})
        setup = _Setup(config, WorkerConfig(**workers, **ray))

        saved |= {k: x for k, x in arguments.items() if k in _PATHS and isinstance(x, str)}
        found, in_memory = llm_saved.scorers(saved)
        in_memory += [name for name, value in saved["custom"].items() if value]
        if self._own_trainer:  # It makes again whatever it was not given.
            found, in_memory = llm_saved.given_to_trainer(saved)
        sources = {"model": saved["model"] or published.starting_point(run), "data": saved["data"]}
        in_memory = [name for name, source in sources.items() if not source] + in_memory
        if config.eval_every and not saved["eval_data"] and saved["data"] not in TASKS:
            in_memory.append("eval_data")
        if missing := [name for name in in_memory if name not in arguments]:
            raise UserError(
                f"this run's {' and '.join(missing)} lived only in the memory of the script that "
                f"started it. Run that script again with {self._call_in_script()}(..., resume=True)"
            )
        found |= {"data": saved["data"], "eval_data": saved["eval_data"]}
        if isinstance(arguments.get("model", ""), str):
            model, tokenizer = llm_saved.starting_model(run, saved, own_first=False)
            found, arguments = found | {"tokenizer": tokenizer}, {**arguments, "model": model}
        found = {name: value for name, value in found.items() if value}
        return self._train(run, setup, {**found, **arguments}, saved, **how)

    def _train(
        self,
        out: str | Path,
        setup: _Setup,
        arguments: Mapping[str, Any],
        saved: Mapping[str, Any] | None = None,
        *,
        command: bool = False,
        quiet: bool = False,
    ) -> Any:
        """Make the trainer and run it. `saved` is the `config.json` of a run to resume."""
        (config, workers), model = setup, arguments["model"]
        check_samples_fit(config)
        if workers._wanted:
            workers._check_fits(config.rollout)
            check_ray()
        is_path = isinstance(model, str) and model.startswith(("/", ".", "~"))
        if is_path and not os.path.exists(os.path.expanduser(model)):
            moved = ". If it has moved, give --model" if saved else ""
            raise UserError(f"there is no model folder {model}{moved}")
        llm_saved.check_installed(config)
        if command and not self._own_trainer:
            arguments = {**arguments, **self._checked_data(setup, arguments)}
        trackers.check(config.report_to, saved.get("trackers") if saved else None)

        with ExitStack() as stack:
            with recipe.loading() if command else nullcontext():
                recipe.check_backend()
                if command and recipe.leads():
                    print(printable(f"loading {model}"), file=sys.stderr)
                more: dict[str, Any] = {"resume": True} if saved else {}
                if workers._wanted:
                    more["workers"] = stack.enter_context(on_ray.RayWorkers(workers))
                trainer = self._new_trainer(arguments)
                trainer._quiet = quiet
                self._initialize(trainer, {**arguments, **more, "config": config, "out": out})
            trainer.train()
        return trainer

    def _new_trainer(self, arguments: Mapping[str, Any]) -> Any:
        """Return a trainer that knows its method, which a subclass's constructor would not pass."""
        from rl_engine.llm import trainer as trainers

        cls = self._own_trainer or trainers.TRAINERS.get(self._objective, trainers.Trainer)
        trainer = object.__new__(cls)
        trainer._method = self._method.description
        if self._own_trainer:
            trainer._method |= llm_saved.describe_given(arguments)
        return trainer

    def _initialize(self, trainer: Any, arguments: Mapping[str, Any]) -> None:
        from rl_engine.llm.trainer import Trainer

        keywords = dict(arguments)
        first = [self._objective] if type(trainer).__init__ is Trainer.__init__ else []
        first += [keywords.pop("model"), keywords.pop("data")]
        try:
            inspect.signature(trainer.__init__).bind(*first, **keywords)
        except TypeError as error:
            raise UserError(
                f"{self._method.name} must take the arguments of the trainer that it derives "
                f"from, as with *args and **kwargs: {error}"
            ) from None
        trainer.__init__(*first, **keywords)

    def _scorers_of_own_trainer(
        self, run: Path, saved: Mapping[str, Any], config: Any, in_memory: list[str]
    ) -> dict[str, Any]:
        """Return the rewards, tools and environment that a user's trainer passes to its base."""
        if self._own_trainer:
            given, in_memory = llm_saved.given_to_trainer(saved)
            in_memory = [name for name in in_memory if name in _CODE.values()]
        if in_memory:
            raise UserError(
                f"this run's {' and '.join(in_memory)} lived only in the memory of the script that "
                "started it. Evaluate it from Python, with rl_engine.llm.evaluate"
            )

        class Stop(BaseException):
            """Ends the constructor as soon as it reaches the base class."""

        def stop(scorers: dict[str, Any]) -> None:
            raise Stop(scorers)

        trainer = self._new_trainer({})
        trainer._before_init = stop
        paths = {"model": saved["model"], "data": saved["data"], "config": config, "out": run}
        try:
            self._initialize(trainer, paths | given)
        except Stop as stopped:
            return stopped.args[0]
        raise UserError(f"{self._method.name}.__init__ must call super().__init__")

    def _checked_data(self, setup: _Setup, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Load the data, and check it and the rewards, tools and environment against each other."""
        config, kind, named = setup.config, self._objective.data, arguments.get("eval_data")
        data = load_prompts(arguments["data"], config, kind)
        if held_out := load_eval_prompts(named, config, kind):
            held_out.source = held_out.source or named  # A task's name means its held-out split.
        elif named is not None:
            held_out = load_prompts(named, config, kind)
        elif config.eval_every and load_eval_prompts(data, config, kind) is None:
            raise UserError("--eval-every needs --eval-data to evaluate on")
        if self._samples:
            self._check_scorers(config, [data, held_out], arguments)
            for rows in (rows for rows in (data, held_out) if rows and rows.images):
                from rl_engine.llm.image_runs import refuse_other_samplers

                refuse_other_samplers(rows, config, has_workers=setup.workers._wanted)
            connect.check_available(config)
        return {"data": data, "eval_data": held_out}

    def _check_scorers(
        self, config: Any, data: list[PromptSet | None], arguments: Mapping[str, Any]
    ) -> None:
        interaction = turns.load(arguments.get("tools"), arguments.get("environment"))
        optional = bool(interaction and interaction.gives_rewards)
        rewards = Rewards(
            arguments.get("rewards"),
            config.reward_weights,
            config.reward_timeout,
            optional=optional or not self._objective.needs_rewards,
        )
        for rows in filter(None, data):
            rewards.check([*rows.columns, *(interaction.reward_columns if interaction else ())])

    def _call_in_script(self) -> str:
        return f"{self._objective.__name__}Trainer" if self._method.builtin else "rl_engine.train"


def _arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the trainer's arguments among these flags, less those that were left unset."""
    names = {name: name for name in _PATHS} | _CODE
    given = {names[flag]: x for flag, x in flags.items() if flag in names and x not in (None, ())}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in given.items()}


def _report(trainer: Any, out: str | Path) -> int:
    """Say how the run ended and where its model is, and return the exit code."""
    stopped = trainer.stopped_by and trainer.step < trainer.config.steps
    if not recipe.leads():
        return 128 + trainer.stopped_by if stopped else 0
    if stopped:
        return recipe.report_stop(trainer.stopped_by, trainer.step, out)
    folder = Path(out, "model")
    best = published.read_manifest(Path(out, published.BEST).expanduser())
    if trainer._run.learnt_nothing:
        print(printable(f"nothing was learnt, so {folder} is no better than the starting model"))
        return 0
    if best and best["step"] != trainer.step:
        print(printable(f"step {best['step']} scored best, and is in {folder.with_name('best')}"))
    if (folder.expanduser() / "adapter_config.json").exists():
        print(printable(f"the trained adapter is in {folder}; `rl-engine export` merges it"))
    else:
        print(printable(f"the trained model is in {folder}"))
    return 0
