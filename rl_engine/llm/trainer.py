"""Assembles a run from an objective, a model and data, with the cheap checks first."""

import atexit
import dataclasses
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from signal import Signals
from typing import Any, cast

import torch

from rl_engine.errors import UserError, as_path
from rl_engine.llm import description as descriptions
from rl_engine.llm import image_runs, learner
from rl_engine.llm.collector import make_collector
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.data.prompts import PromptStream
from rl_engine.llm.data.rows import Kind
from rl_engine.llm.evaluation import Evaluation, encode_held_out, load_held_out, score_held_out
from rl_engine.llm.memory.plan import MemoryPlan
from rl_engine.llm.memory.run_plan import RunPlan
from rl_engine.llm.model import loading
from rl_engine.llm.model import processor as processors
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.model.working_weights import keep_callable
from rl_engine.llm.objectives.custom import AdvantageFn
from rl_engine.llm.objectives.dpo import DPO, DPOConfig
from rl_engine.llm.objectives.grpo import GRPO, GRPOConfig
from rl_engine.llm.objectives.objective import Objective, check_class
from rl_engine.llm.objectives.ppo import PPO, PPOConfig
from rl_engine.llm.objectives.sft import SFT, SFTConfig
from rl_engine.llm.parallel import ranks
from rl_engine.llm.parallel.folder import open_folder
from rl_engine.llm.run import LESS_MEMORY, LLMRun
from rl_engine.llm.workers import Workers
from rl_engine.runs import RunFolder, dependencies, published, seed_everything, trackers
from rl_engine.runs.driver import Driver
from rl_engine.runs.memory import check_samples_fit, naming_lack_of_memory
from rl_engine.runs.seeds import own_generators


class Trainer:
    """Trains a Hugging Face causal language model for an objective.

    Args:
        objective: a subclass of `Objective`. Further keywords go to its constructor.
        model: a hub name, a folder, or a loaded model, which is then trained in place.
        data: a file, a built-in task's or a hub data set's name, a dataset or a list of dicts.
        rewards: functions in TRL's or verl's form, or specs such as `"rewards.py:exact"`.
        config: the settings; the objective's `Config()` by default.
        out: the run folder.
        tokenizer: a name, a folder, a tokenizer or a processor; by default the model's own.
        eval_data: held-out rows, in any form that `data` takes.
        tools: functions that the model may call, or specs such as `"tools.py:add"`.
        environment: makes an object with `reset` and `step` on text, which the model talks to.
        workers: other processes to sample and score in, such as `distributed.ray.RayWorkers`.
        resume: go on with the run in `out`, if there is one.

    Attributes:
        model: the model being trained, on the training device; under FSDP, its shard.
        tokenizer: its tokenizer.
        config: the run's settings.
    """

    # A recipe sets these before the constructor runs, since a subclass would not pass them on.
    _method: Mapping[str, Any] | None = None  # how config.json names the class
    _quiet = False
    _before_init: Callable[[dict[str, Any]], None] | None = None  # sees what a subclass passes

    @own_generators()
    @naming_lack_of_memory(LESS_MEMORY)
    def __init__(
        self,
        objective: type[Objective],
        model: Any,
        data: Any,
        rewards: Any = None,
        config: TrainerConfig | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        eval_data: Any = None,
        tools: Any = None,
        environment: Any = None,
        workers: Workers | None = None,
        resume: bool = False,
        **arguments: Any,
    ) -> None:
        if self._before_init:
            self._before_init({"rewards": rewards, "tools": tools, "environment": environment})
        check_class(objective)
        self._objective = made = objective(config, **arguments)
        out = as_path(out, "out").expanduser().absolute()
        resume = resume and (out / "config.json").exists()
        made._locate_files(out if resume else None)
        self.config = config = made.config
        if not resume:
            RunFolder.check_free(out)
        by_name = resume and isinstance(model, str | os.PathLike)
        if kept := published.starting_point(out) if by_name else None:
            model, tokenizer = kept, None if isinstance(tokenizer, str) else tokenizer

        ranks.claim_gpu()
        collector = make_collector(made, rewards, tools, environment, workers)
        check_samples_fit(config)
        data, held_out = _load_data(made, data, eval_data)
        sets = [*filter(None, (data, held_out))]
        for rows in sets:
            collector.check(rows)
        image_runs.check(made, model, sets, workers)
        collector.check_engine()
        description = descriptions.describe(
            self._method or descriptions.method_of(objective),
            made,
            {
                "model": None if kept else loading.location(model),
                "tokenizer": loading.location(tokenizer),
            },
            data,
            held_out,
            collector.description | {"eval_data_given": eval_data is not None},
        )
        description, before = self._join_ranks(description, out if resume else None)

        learner.check_optimizer(config, self._world)
        if name := loading.location(model):
            published.verify(Path(name))
        model_config = loading.load_config(model)
        device = self._world.device or loading.pick_device(config.device, model)
        self.tokenizer, processor = image_runs.load(tokenizer, model, config, sets, before)
        if processor is not None:
            description["image_processor"] = processors.settings_of(processor)
        description["tokenizer_fingerprint"] = descriptions.fingerprint_of(self.tokenizer)
        descriptions.report_tokenizer_change(before, description)
        made._check_tokenizer(self.tokenizer)
        encoder = collector.encoder(self.tokenizer, model_config, processor)
        stream = PromptStream(data, encoder, config)
        self._held_out = encode_held_out(held_out, encoder, config) if held_out else None

        resumed = out if resume else None
        with self._world.together():
            memory = RunPlan(
                made,
                model,
                device,
                rows=stream.first_rows,
                held_out=self._held_out or (),
                rewards=collector.reward_models,
                ranks=self._world.size,
                resumed=resumed,
            )
        self._show(shown := str(memory))
        self._policy = policy = self._load_policy(model, device, resumed)
        image_runs.keep_processor(self.model, processor, tokenizer)
        memory.apply(made, policy)
        if str(memory) != shown:
            self._show(str(memory))
        collector.attach(policy, description)
        learner.attach(made, policy, description["schedule_horizon"])
        self._collector = collector
        self._learner = learner.Learner(made, collector, stream, description["schedule_horizon"])
        # A task's own held-out split is scored only when that is asked for.
        scored = self._held_out and (eval_data is not None or config.eval_every)
        self._run = LLMRun(
            self._learner,
            policy,
            self.tokenizer,
            config,
            out,
            description | {"device": str(device)},
            resume=resume,
            evaluate=(lambda: self._score().metrics) if scored else None,
            keep_base=lambda run: made._keep_files(self.tokenizer, run),
        )
        self._driver: Driver | None = None
        self._shows_progress = False
        self._running: weakref.WeakSet[Generator[dict[str, Any], None, None]] = weakref.WeakSet()
        if self._world.size > 1:  # Python would close them only once the process group has gone.
            atexit.register(_close, self._running)

    @property
    def step(self) -> int:
        """Optimiser steps taken so far."""
        return self._learner.step

    @property
    def plan(self) -> MemoryPlan:
        """How the run divides its work to fit in memory. Its `peak` is the bytes expected."""
        return self._policy.plan

    @property
    def stopped_by(self) -> Signals | None:
        """The signal that ended the last `train` or `steps`, if one did."""
        return self._driver.stopped_by if self._driver else None

    def train(self) -> dict[str, Any]:
        """Run to the end with a progress display, and return the last step's metrics."""
        metrics: dict[str, Any] = {}
        self._shows_progress = not self._quiet
        try:
            with closing(self.steps()) as steps:  # A subclass may have its own `steps`.
                for latest in steps:
                    metrics = latest
        finally:
            self._shows_progress = False
        return metrics

    def steps(self) -> Generator[dict[str, Any], None, None]:
        """Yield each step's metrics. Leaving the loop saves the run, and another call goes on."""
        self.close()
        self._driver = Driver(self._run, quiet=not self._shows_progress)
        steps = self._driver.steps()
        self._running.add(steps)
        return steps

    def evaluate(self) -> Evaluation:
        """Score the current weights on the held-out data. Training is not affected."""
        if self._held_out is None:
            raise UserError("there is nothing to evaluate on: pass eval_data")
        self.model.eval()
        with self._world.together():
            return self._score()

    def close(self) -> None:
        """Save and unlock the run, if an unfinished `steps()` is still being held."""
        _close(self._running)

    def _show(self, text: str) -> None:
        if self._world.leads and not self._quiet:
            print(text, file=sys.stderr)

    def _score(self) -> Evaluation:
        assert self._held_out is not None
        state = self._learner.trainer_state
        return score_held_out(self._objective, self._collector, self._held_out, state)

    def _join_ranks(
        self, description: dict[str, Any], resumed: Path | None
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """Check that all ranks, and the run in `resumed`, agree with the description.

        Return the description to save, and the one that was saved before.
        """
        config = self.config
        self._world = world = ranks.join(config)
        description["world_size"] = world.size
        shared = {
            "algorithm": description["algorithm"],
            "resume": resumed is not None,
            "the data's hash": description["data_fingerprint"],
            "the eval data's hash": description["eval_fingerprint"],
        }
        ranks.check_same(world, shared | dataclasses.asdict(config))
        before: Mapping[str, Any] = {}
        if resumed:
            with open_folder(world, resumed) as folder:
                before = dependencies.relocated(folder.config, resumed)
            if self._method is None and before.get("algorithm") == type(self).__name__:
                description |= descriptions.method_in(before)  # A command started this subclass.
            description = descriptions.resumed(before, description, type(config))
        if world.leads:
            trackers.check(config.report_to, before.get("trackers"))
        return description, before

    def _load_policy(
        self, model: Any, device: torch.device, resumed: Path | None
    ) -> LanguagePolicy:
        config, world = self.config, self._world
        seed_everything(config.seed)  # A new adapter is drawn at random.
        if ranks.shards_weights(world, config):
            device = torch.device("cpu")  # A model that is to be sharded may not fit on one GPU.
        saved = loading.saved_adapter(resumed, config) if resumed else None
        self.model = loading.load_model(model, device, config, saved)
        policy = LanguagePolicy(self.model, config, world=world)
        self._objective._before_sharding(policy)
        policy.distribute()
        if not policy.sharded:
            keep_callable(self.model)
        return policy


class GRPOTrainer(Trainer):
    """Samples a group of completions for each prompt, and moves towards the better ones.

    Args:
        model: a hub name, a folder, or a loaded model, which is then trained in place.
        data: a file, a built-in task's or a hub data set's name, a dataset or a list of dicts.
        rewards: functions in TRL's or verl's form, or specs such as `"rewards.py:exact"`.
        config: the settings; `GRPOConfig()` by default.
        out: the run folder.
        tokenizer: a name, a folder, a tokenizer or a processor; by default the model's own.
        eval_data: held-out prompts, in any form that `data` takes.
        tools: functions that the model may call, or specs such as `"tools.py:add"`.
        environment: makes an object with `reset` and `step` on text, which the model talks to.
        advantage_fn: maps rewards `[prompts, group_size]`, NaN where unscored, to advantages.
        loss_fn: replaces the whole loss. It gets by keyword those it names of `logprobs` and
            `entropy` (both differentiable), `old_logprobs`, `advantages`, `ref_logprobs` and
            `sampler_logprobs`, each `[N]` over a micro-batch's completion tokens, and `offsets`
            and `normalizer`. It returns a term for each token or their mean, and optionally a
            dict of metrics. A scalar from a function that names `normalizer` is used as it is.
        workers: other processes to sample and score in, such as `distributed.ray.RayWorkers`.
        resume: go on with the run in `out`, if there is one.
    """

    objective: type[Objective] = GRPO

    def __init__(
        self,
        model: Any,
        data: Any,
        rewards: Any = None,
        config: GRPOConfig | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        eval_data: Any = None,
        tools: Any = None,
        environment: Any = None,
        advantage_fn: AdvantageFn | None = None,
        loss_fn: Callable[..., Any] | None = None,
        workers: Workers | None = None,
        resume: bool = False,
    ) -> None:
        super().__init__(
            type(self).objective,
            model,
            data,
            rewards,
            config,
            out=out,
            tokenizer=tokenizer,
            eval_data=eval_data,
            tools=tools,
            environment=environment,
            workers=workers,
            resume=resume,
            advantage_fn=advantage_fn,
            loss_fn=loss_fn,
        )


class PPOTrainer(Trainer):
    """Learns a value for each token's place, so that rewards may be per token or per turn.

    The arguments are those of `GRPOTrainer`, except for these:

    Args:
        critic: replaces `config.critic`. It may also be a loaded causal language model, which is
            then trained in place, or a reward model with one output, which is copied.
        advantage_fn: maps the rewards `[prompts, group_size]` to advantages that replace GAE's.
            The critic still learns the returns.
        loss_fn: replaces the policy's loss; the critic's is added to it.
    """

    objective: type[Objective] = PPO

    def __init__(
        self,
        model: Any,
        data: Any,
        rewards: Any = None,
        config: PPOConfig | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        eval_data: Any = None,
        tools: Any = None,
        environment: Any = None,
        critic: Any = None,
        advantage_fn: AdvantageFn | None = None,
        loss_fn: Callable[..., Any] | None = None,
        workers: Workers | None = None,
        resume: bool = False,
    ) -> None:
        super().__init__(
            type(self).objective,
            model,
            data,
            rewards,
            config,
            out=out,
            tokenizer=tokenizer,
            eval_data=eval_data,
            tools=tools,
            environment=environment,
            workers=workers,
            resume=resume,
            critic=critic,
            advantage_fn=advantage_fn,
            loss_fn=loss_fn,
        )


class SFTTrainer(Trainer):
    """Raises the likelihood of given text.

    A row of `data` has `prompt` and `completion`, or `messages`, of which the assistant's are
    trained on, or `text`. The other arguments are as for `GRPOTrainer`.
    """

    objective: type[Objective] = SFT

    def __init__(
        self,
        model: Any,
        data: Any,
        config: SFTConfig | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        eval_data: Any = None,
        resume: bool = False,
    ) -> None:
        super().__init__(
            type(self).objective,
            model,
            data,
            config=config,
            out=out,
            tokenizer=tokenizer,
            eval_data=eval_data,
            resume=resume,
        )


class DPOTrainer(Trainer):
    """Moves towards each row's `chosen` completion and away from its `rejected` one.

    The two share one pass over their `prompt`. The other arguments are as for `GRPOTrainer`.
    """

    objective: type[Objective] = DPO

    def __init__(
        self,
        model: Any,
        data: Any,
        config: DPOConfig | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        eval_data: Any = None,
        resume: bool = False,
    ) -> None:
        super().__init__(
            type(self).objective,
            model,
            data,
            config=config,
            out=out,
            tokenizer=tokenizer,
            eval_data=eval_data,
            resume=resume,
        )


TRAINERS = {cls.objective: cls for cls in (GRPOTrainer, PPOTrainer, SFTTrainer, DPOTrainer)}
"""The trainer of each built-in objective."""


def _load_data(
    objective: Objective, data: Any, eval_data: Any
) -> tuple[PromptSet, PromptSet | None]:
    """Return the rows to train on, and the held-out ones, which may be a task's own split."""
    config, kind = objective.config, cast(Kind, objective.data)
    data = load_prompts(data, config, kind)
    if eval_data is not None:
        return data, load_held_out(eval_data, config, kind)
    held_out = load_eval_prompts(data, config, kind)
    if config.eval_every and held_out is None:
        raise UserError("eval_every is set, but there is no eval data to evaluate on")
    return data, held_out


def _close(running: Iterable[Generator[Any, None, None]]) -> None:
    for steps in list(running):
        steps.close()
