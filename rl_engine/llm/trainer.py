"""Assemble a run from a user's model and data, with the cheap checks first."""

import atexit
import dataclasses
import json
import os
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from signal import Signals
from typing import Any, TypeVar

import torch
import transformers

from rl_engine.errors import UserError, as_path
from rl_engine.fingerprint import fingerprints
from rl_engine.llm import tracking
from rl_engine.llm.config import LoopConfig
from rl_engine.llm.data.dataset import load_eval_prompts, load_prompts
from rl_engine.llm.data.prompts import PromptStream
from rl_engine.llm.description import (
    evaluation_basis,
    fingerprint_of,
    report_tokenizer_change,
    resumed,
)
from rl_engine.llm.learner import Learner, MakeOptimizer, optimizer_factory
from rl_engine.llm.loop import LESS_MEMORY, Loop
from rl_engine.llm.model import loading
from rl_engine.llm.objectives.protocol import Objective
from rl_engine.llm.parallel import ranks
from rl_engine.llm.parallel.folder import open_folder
from rl_engine.llm.policy import Policy
from rl_engine.llm.regimes import Evaluation, Regime, held_out_rows, load_held_out
from rl_engine.llm.saved_models import SavedModels
from rl_engine.runs import Progress, RunFolder, dependencies, published, seed_everything
from rl_engine.runs.memory import check_samples_fit, naming_lack_of_memory
from rl_engine.runs.seeds import own_generators

Config = TypeVar("Config", bound=LoopConfig)

_HOST = torch.device("cpu")


def checked_config(config: Config | None, kind: type[Config]) -> Config:
    if config is not None and not isinstance(config, kind):
        given = f"{type(config).__module__}.{type(config).__name__}"
        raise UserError(f"config must be a {kind.__name__} of rl_engine.llm, got {given}")
    return config or kind()


class Trainer:
    """What every method's trainer is; each adds only its objective.

    Attributes:
        model: the model being trained, in fp32 on the training device; under FSDP, its shard.
        tokenizer: its tokenizer.
        config: the run's settings.
    """

    @own_generators()
    @naming_lack_of_memory(LESS_MEMORY)
    def __init__(
        self,
        model: Any,
        data: Any,
        make_regime: Callable[[], Regime],
        *,
        out: str | os.PathLike[str],
        tokenizer: Any,
        eval_data: Any,
        resume: bool,
        algorithm: str,
        make_objective: Callable[[Policy, MakeOptimizer], Objective],
        custom: dict[str, Any] | None = None,
        check_tokenizer: Callable[[Any], None] | None = None,
        before_sharding: Callable[[Policy], None] | None = None,
        keep_critic_base: Callable[[Path], None] | None = None,
    ) -> None:
        """`custom` names the arguments that live only in memory."""
        out = as_path(out, "out").expanduser().absolute()
        resume = resume and (out / "config.json").exists()
        if not resume:
            RunFolder.check_free(out)
        by_name = resume and isinstance(model, str | os.PathLike)
        if kept := published.starting_point(out) if by_name else None:
            model, tokenizer = kept, None if isinstance(tokenizer, str) else tokenizer
        ranks.claim_gpu()
        regime = make_regime()
        config, kind = regime.config, regime.kind
        check_samples_fit(config)
        data = load_prompts(data, config, kind)
        held_out = load_eval_prompts(data, config, kind) if eval_data is None else None
        held_out = held_out if eval_data is None else load_held_out(eval_data, config, kind)
        if config.eval_every and held_out is None:
            raise UserError("eval_every is set, but there is no eval data to evaluate on")
        for rows in filter(None, (data, held_out)):
            regime.check(rows)
        description = {
            "algorithm": algorithm,
            "model": None if kept else loading.location(model),
            "tokenizer": loading.location(tokenizer),
            "data": data.source,
            "data_fingerprint": data.fingerprint,
            "eval_data": held_out.source if held_out else None,
            "eval_fingerprint": held_out.fingerprint if held_out else None,
            "eval_data_given": eval_data is not None,
            **regime.description,
            "custom": {role: _name(function) for role, function in (custom or {}).items()},
            "config": json.loads(json.dumps(dataclasses.asdict(config))),
            "schedule_horizon": config.schedule_steps or config.steps,
            "backends": {},
            "versions": {"transformers": transformers.__version__},
        }
        hashes = fingerprints(**custom or {})
        description["fingerprints"] = regime.description.get("fingerprints", {}) | hashes
        description["files"] = dependencies.hashes(description)
        self._world = world = ranks.join(config)
        description["world_size"] = world.size
        shared = {"algorithm": algorithm, "resume": resume, "the data's hash": data.fingerprint}
        shared |= {"the eval data's hash": held_out and held_out.fingerprint}
        ranks.check_same(world, shared | dataclasses.asdict(config))
        if resume:
            with open_folder(world, out) as folder:
                description = resumed(dependencies.relocated(folder.config, out), description)
        if world.leads:
            tracking.check(config.report_to, folder.config.get("trackers") if resume else None)

        if name := loading.location(model):
            published.verify(Path(name))
        model_config = loading.load_config(model)
        device = world.device or loading.pick_device(config.device, model)
        self.config = config
        self.tokenizer = loading.load_tokenizer(tokenizer, model)
        description["tokenizer_fingerprint"] = fingerprint_of(self.tokenizer)
        if resume:
            report_tokenizer_change(folder.config, description)
        if check_tokenizer:
            check_tokenizer(self.tokenizer)
        encoder = regime.encoder(self.tokenizer, model_config)
        stream = PromptStream(data, encoder, config)
        unseen = held_out_rows(held_out, encoder, config) if held_out else None

        seed_everything(config.seed)  # A new adapter is drawn at random.
        # A model that is to be sharded may not fit on one device.
        sharded = ranks.shards_weights(world, config)
        saved = loading.saved_adapter(out, config) if resume else None
        self.model = loading.load_model(model, _HOST if sharded else device, config, saved)
        policy = Policy(self.model, config, world=world)
        if before_sharding:
            before_sharding(policy)
        policy.distribute()
        regime.attach(policy)
        make_optimizer = optimizer_factory(config, description["schedule_horizon"], world)
        objective = make_objective(policy, make_optimizer)
        learner = Learner(policy, regime.source(stream), objective, config, make_optimizer)
        self._learner, self._evaluate = learner, None
        if unseen:
            self._evaluate = lambda: regime.evaluate(unseen, learner.trainer_state, objective)
        basis = evaluation_basis(description)
        self._loop = Loop(
            self._learner,
            config,
            out,
            description | {"device": str(device)},
            resume=resume,
            # A task's own held-out split is scored only when that is asked for.
            evaluate=self._evaluate if eval_data is not None or config.eval_every else None,
            models=SavedModels(policy, self.tokenizer, basis, keep_critic_base),
            policy=policy,
        )
        self._running: weakref.WeakSet[Generator[dict[str, Any], None, None]] = weakref.WeakSet()
        if world.size > 1:  # Python would close them only once the process group has gone.
            atexit.register(_close, self._running)

    @property
    def step(self) -> int:
        """Optimiser steps taken so far."""
        return self._learner.step

    @property
    def stopped_by(self) -> Signals | None:
        """The signal that ended the last `train` or `steps`, if one did."""
        return self._loop.stopped_by

    def train(self) -> dict[str, Any]:
        """Run to the end with a progress display, and return the last step's metrics."""
        metrics: dict[str, Any] = {}
        if not self._world.leads:
            for latest in self.steps():
                metrics = latest
            return metrics
        with Progress(self.config.steps, self.step) as progress, closing(self.steps()) as steps:
            for metrics in steps:
                progress.update(metrics, self._loop.last_completion)
                for name in ("reward", "loss"):
                    if (value := metrics.get(f"eval/{name}")) is not None:
                        progress.note(f"step {self.step}: held-out {name} {value:.3f}")
        return metrics

    def steps(self) -> Generator[dict[str, Any], None, None]:
        """Yield each step's metrics. Leaving the loop saves the run, and another call goes on."""
        self.close()
        steps = self._loop.steps()
        self._running.add(steps)
        return steps

    def evaluate(self) -> Evaluation:
        """Score the current weights on the held-out data. Training is not affected."""
        if self._evaluate is None:
            raise UserError("there is nothing to evaluate on: pass eval_data")
        self.model.eval()
        with self._world.together():
            return self._evaluate()

    def close(self) -> None:
        """Save and unlock the run, if an unfinished `steps()` is still being held."""
        _close(self._running)


def _close(running: Iterable[Generator[Any, None, None]]) -> None:
    for steps in list(running):
        steps.close()


def _name(function: Callable[..., Any] | None) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)
