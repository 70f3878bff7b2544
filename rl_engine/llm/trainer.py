"""Assemble a run from a user's model, data and rewards, with the cheap checks first."""

import dataclasses
import json
import os
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Any

import transformers

from rl_engine.errors import UserError
from rl_engine.llm import loading
from rl_engine.llm.collection import Collector
from rl_engine.llm.config import LoopConfig
from rl_engine.llm.data import load_eval_prompts, load_prompts
from rl_engine.llm.description import resumed
from rl_engine.llm.evaluation import Evaluation, held_out_prompts, load_held_out
from rl_engine.llm.learner import Learner
from rl_engine.llm.loop import Loop
from rl_engine.llm.objectives import Objective
from rl_engine.llm.policy import Policy
from rl_engine.llm.prompts import Codec, Prompt, PromptStream
from rl_engine.llm.rewards import Rewards
from rl_engine.runs import Progress, RunFolder, seed_everything


class Trainer:
    """What every method's trainer is; each adds only its objective.

    Attributes:
        model: the model being trained, in fp32 on the training device.
        tokenizer: its tokenizer.
        config: the run's settings.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        rewards: Any,
        *,
        config: LoopConfig,
        out: str | os.PathLike[str],
        tokenizer: Any,
        eval_data: Any,
        resume: bool,
        algorithm: str,
        make_objective: Callable[[Policy], Objective],
        custom: dict[str, Callable[..., Any] | None],
    ) -> None:
        out = Path(out).expanduser().absolute()
        resume = resume and (out / "config.json").exists()
        if not resume:
            RunFolder.check_free(out)
        data = load_prompts(data)
        held_out = load_eval_prompts(data) if eval_data is None else load_held_out(eval_data)
        if config.eval_every and held_out is None:
            raise UserError("eval_every is set, but there is no eval data to evaluate on")
        rewards = Rewards(rewards, config.reward_weights, config.reward_timeout)
        rewards.check(data.columns)
        if held_out is not None:
            rewards.check(held_out.columns)
        description = {
            "algorithm": algorithm,
            "model": loading.location(model),
            "tokenizer": loading.location(tokenizer),
            "data": data.source,
            "data_fingerprint": data.fingerprint,
            "eval_data": held_out.source if held_out else None,
            "rewards": rewards.specs,
            "reward_names": rewards.names,
            "custom": {role: _name(function) for role, function in custom.items()},
            "config": json.loads(json.dumps(dataclasses.asdict(config))),
            "schedule_horizon": config.steps,
            "backends": {},
            "versions": {"transformers": transformers.__version__},
        }
        if resume:
            with RunFolder.open(out) as folder:
                description = resumed(folder.config, description)

        model_config = loading.load_config(model)
        device = loading.pick_device(config.device, model)
        self.config = config
        self.tokenizer = loading.load_tokenizer(tokenizer, model)
        codec = Codec(self.tokenizer, model_config, config)
        stream = PromptStream(data, codec, config)
        prompts = held_out_prompts(held_out, codec, config) if held_out else None

        seed_everything(config.seed)  # weights that the files lack are drawn at random
        self.model = loading.load_model(model, device)
        policy = Policy(self.model, config)
        collector = Collector(policy, codec, rewards, config)
        horizon = description["schedule_horizon"]
        self._learner = Learner(policy, stream, collector, make_objective(policy), config, horizon)
        self._evaluate = partial(_evaluate, collector, self._learner, prompts) if prompts else None
        self._loop = Loop(
            self._learner,
            config,
            out,
            description | {"device": str(device)},
            resume=resume,
            # A task's own held-out split is scored only when that is asked for.
            evaluate=self._evaluate if eval_data is not None or config.eval_every else None,
            save_model=partial(loading.save_model, self.model, self.tokenizer),
        )
        self._running: weakref.WeakSet[Generator[dict[str, Any], None, None]] = weakref.WeakSet()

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
        with Progress(self.config.steps, self.step) as progress, closing(self.steps()) as steps:
            for metrics in steps:
                progress.update(metrics, self._loop.last_completion)
                if "eval/reward" in metrics:
                    progress.note(f"step {self.step}: held-out reward {metrics['eval/reward']:.3f}")
        return metrics

    def steps(self) -> Generator[dict[str, Any], None, None]:
        """Yield each step's metrics. Leaving the loop saves the run, and another call goes on."""
        self.close()
        steps = self._loop.steps()
        self._running.add(steps)
        return steps

    def evaluate(self) -> Evaluation:
        """Score the current weights on the held-out prompts. Training is not affected."""
        if self._evaluate is None:
            raise UserError("there is nothing to evaluate on: pass eval_data")
        self.model.eval()
        return self._evaluate()

    def close(self) -> None:
        """Save and unlock the run, if an unfinished `steps()` is still being held."""
        for steps in list(self._running):
            steps.close()


def _evaluate(collector: Collector, learner: Learner, prompts: list[Prompt]) -> Evaluation:
    experience = collector.evaluate(prompts, learner.trainer_state)
    return Evaluation(experience.metrics, experience.records)


def _name(function: Callable[..., Any] | None) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)
