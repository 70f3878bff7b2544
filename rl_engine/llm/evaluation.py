"""Scores a model on held-out data, during a run or after it."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm import learner, minibatches
from rl_engine.llm.collector import REWARD_METRICS, Collector, make_collector
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.model import loading
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.model.restore import restored_after
from rl_engine.llm.objectives.dpo import DPO
from rl_engine.llm.objectives.grpo import GRPO
from rl_engine.llm.objectives.objective import Metrics, Objective
from rl_engine.llm.objectives.ppo import PPO
from rl_engine.llm.objectives.sft import SFT
from rl_engine.llm.objectives.surrogate import SurrogateConfig
from rl_engine.llm.out_of_memory import with_smaller_passes
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.samples import Experience
from rl_engine.runs import rng_state, seed_everything, set_rng_state
from rl_engine.runs.seeds import derive_seed
from rl_engine.runs.threads import sharing_cores


class Evaluation(NamedTuple):
    """The result of scoring a model on held-out data."""

    metrics: dict[str, Any]
    """`reward`, `reward/<function>` and a rollout's other figures; with no rewards, `loss`."""
    samples: list[dict[str, Any]]
    """One for each sampled completion, like the lines of `samples.jsonl`."""


def evaluate(
    model: Any,
    data: Any,
    rewards: Any = None,
    config: TrainerConfig | None = None,
    tokenizer: Any = None,
    state: Mapping[str, Tensor] | None = None,
    step: int = 0,
    *,
    tools: Any = None,
    environment: Any = None,
) -> Evaluation:
    """Sample and score `data` as the `eval_` settings of `config` say.

    With an `SFTConfig` or a `DPOConfig` it measures the data's own completions, and takes no
    rewards. `state` holds weights to load first, such as a checkpoint's `state["model"]`, and
    `step` is what rewards see as `trainer_state.global_step`. The rest is as for `GRPOTrainer`,
    but a loaded model is left as it was, with its own weights.
    """
    kinds: list[type[Objective]] = [GRPO, PPO]
    if not (rewards or tools or environment):
        kinds += [SFT, DPO]
    config = config or GRPO.Config()
    if isinstance(config, RolloutConfig) and not isinstance(config, SurrogateConfig):
        # Of a user's own config, only the settings of sampling and scoring matter here.
        shared = {field.name: getattr(config, field.name) for field in fields(RolloutConfig)}
        shared["max_staleness"] = 0
        config = PPO.Config(**shared)
    kind = next((x for x in kinds if isinstance(config, x.Config)), None)
    if kind is None:
        raise UserError(
            "config must be a GRPOConfig or a PPOConfig, or with no rewards, tools or environment "
            f"an SFTConfig or a DPOConfig; got {type(config).__name__}"
        )
    scorers = {"rewards": rewards, "tools": tools, "environment": environment}
    return evaluate_saved(kind(config), model, data, tokenizer, state, step, **scorers)


def evaluate_saved(
    objective: Objective,
    model: Any,
    data: Any,
    tokenizer: Any,
    state: Mapping[str, Tensor] | None,
    step: int,
    objective_state: Mapping[str, Any] | None = None,
    description: Mapping[str, Any] | None = None,
    **scorers: Any,
) -> Evaluation:
    """Do what `evaluate` does, for any objective. `objective_state` comes from a checkpoint."""
    config = objective.config
    collector = make_collector(objective, **scorers)
    data = load_held_out(data, config, objective.data)
    collector.check(data)
    model_config = loading.load_config(model)
    encoder = collector.encoder(loading.load_tokenizer(tokenizer, model), model_config)
    rows = encode_held_out(data, encoder, config)

    adapted = None if state is None else config  # An adapter is added only to take its weights.
    restores = state is not None or objective_state is not None
    with restored_after(model, copy_weights=state is not None):
        device = loading.pick_device(config.device, model)
        model = loading.load_model(
            model, device, adapted, state, trains=restores, quantize=config.quantize
        )
        if state is not None:
            loading.load_weights(model, state)
        policy = LanguagePolicy(model, config)
        collector.attach(policy, description)
        experience = collector.held_out(rows, TrainerState(step, config.steps))
        if collector.has_rewards:
            return Evaluation(experience.metrics, experience.records)
        if _restore(objective, policy, objective_state):
            return _fitted_loss(objective, collector, experience)
        if (metrics := objective._evaluate_without_state(policy, experience)) is None:
            raise UserError(
                f"the loss of {type(objective).__name__} depends on its reference model or other "
                f"state, which no checkpoint of this run has for step {step}. Evaluate the "
                "latest weights, or a step that has a checkpoint"
            )
        return Evaluation(metrics, [])


@sharing_cores()
def score_held_out(
    objective: Objective, collector: Collector, rows: list[Any], state: TrainerState
) -> Evaluation:
    """Score the current weights of a run: by its rewards if it has any, or else by its loss."""
    experience = collector.held_out(rows, state)
    if collector.has_rewards:
        return Evaluation(experience.metrics, experience.records)
    return _fitted_loss(objective, collector, experience)


def _fitted_loss(objective: Objective, collector: Collector, experience: Experience) -> Evaluation:
    """Measure the loss, in smaller passes if memory runs out."""

    def attempt() -> Evaluation:
        return _with_loss(objective._disposable_copy(), experience)

    pieces = objective, collector, experience.samples, experience.row_sizes
    return with_smaller_passes(attempt, "the held-out evaluation", *pieces)


def load_held_out(data: Any, config: TrainerConfig, kind: Any) -> PromptSet:
    """Load data to evaluate on. Here a built-in task's name means its held-out split."""
    named = isinstance(data, str | os.PathLike)
    if not named or (split := load_eval_prompts(data, config, kind)) is None:
        return load_prompts(data, config, kind)
    split.source = split.source or data
    return split


def encode_held_out(data: PromptSet, encoder: Any, config: TrainerConfig) -> list[Any]:
    """Encode the held-out rows that `config.eval_prompts` asks for."""
    rows = encoder.encode_all(data, range(len(data))[: config.eval_prompts])
    if not rows:
        raise UserError("every held-out prompt is too long, so there is nothing to evaluate")
    return rows


def _restore(objective: Objective, policy: LanguagePolicy, state: Mapping[str, Any] | None) -> bool:
    """Build the objective and load its state. Return False if it needs state that is missing."""
    if objective.needs_reference:
        # An adapter that had a name of its own has lost it, so its reference would match no weight.
        names = dict(policy.model.named_parameters()).keys()
        if not (state and state["reference"].keys() <= names):
            return False
    objective._before_sharding(policy)
    learner.attach(objective, policy, objective.config.steps)
    if state is not None:
        objective.load_state_dict(state)
    return state is not None or not objective._own_attributes()


def _with_loss(objective: Objective, experience: Experience) -> Evaluation:
    """Measure the objective with the same draws each time, and leave the generators alone."""
    outer = rng_state()
    try:
        seed_everything(derive_seed(objective.config.seed, "held-out loss"))
        with torch.no_grad():
            metrics = _measure(objective, experience)
    finally:
        set_rng_state(outer)
    sampling = {k: x for k, x in experience.metrics.items() if k not in REWARD_METRICS}
    return Evaluation(metrics | sampling, experience.records)


def _measure(objective: Objective, experience: Experience) -> Metrics:
    if (own := objective.evaluate(experience)) is not None:
        return minibatches.numbers(objective, "evaluate", own)
    whole, prepared = minibatches.prepare(objective, experience)
    metrics = prepared | minibatches.backward(objective, whole)
    metrics.pop("logprob_gap", None)  # It describes the sampler, and is no score.
    return metrics
