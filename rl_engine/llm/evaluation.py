"""Scores a model on held-out data, during a run or after it."""

import heapq
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm import image_runs, learner, minibatches
from rl_engine.llm.collector import REWARD_METRICS, Collector, make_collector, merged_metrics
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.data.preview import Encoder, preview, tokens_of, with_unusual_images
from rl_engine.llm.generation import reward_summary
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

_ROWS_WITH_IMAGES = 16  # the fewest in one batch of an evaluation


class Evaluation(NamedTuple):
    """The result of scoring a model on held-out data."""

    metrics: dict[str, Any]
    """`reward`, `reward/<function>` and a rollout's other figures; with no rewards, `loss`."""
    samples: list[dict[str, Any]]
    """One for each sampled completion, like the lines of `samples.jsonl`."""


class HeldOut(list[Any]):
    """The encoded held-out rows that `config.eval_prompts` asks for.

    With images it lists only a preview, to plan memory for. The rows are then encoded again for
    each evaluation, a batch at a time, so that their pixels are not held.
    """

    def __init__(self, data: PromptSet, encoder: Encoder, config: TrainerConfig) -> None:
        self._data, self._encoder = data, encoder
        self._indices = [*range(len(data))[: config.eval_prompts]]
        self._size = max(config.prompts_per_step, _ROWS_WITH_IMAGES)
        with_unusual_images(encoder, data, self._indices)
        super().__init__(preview(encoder, data, self._indices, self._size))
        if data.images is not None:
            self[:] = heapq.nlargest(self._size, self, key=tokens_of)
        if not self:
            raise UserError("every held-out prompt is too long, so there is nothing to evaluate")

    def batches(self) -> Iterator[list[Any]]:
        if self._data.images is None:
            yield self
            return
        rows = filter(None, (self._encoder.encode(self._data, index) for index in self._indices))
        while batch := list(itertools.islice(rows, self._size)):
            yield batch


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
    image_runs.check(objective, model, [data], trains=False)
    collector.check_engine()
    model_config = loading.load_config(model)
    tokenizer, processor = image_runs.load(tokenizer, model, config, [data], description)
    encoder = collector.encoder(tokenizer, model_config, processor)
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
        measure = partial(_fitted_loss, objective, collector)
        if not collector.has_rewards and not _restore(objective, policy, objective_state):
            measure = partial(_without_state, objective, policy, step)
        return _in_batches(objective, collector, rows, TrainerState(step, config.steps), measure)


@sharing_cores()
def score_held_out(
    objective: Objective, collector: Collector, rows: HeldOut, state: TrainerState
) -> Evaluation:
    """Score the current weights of a run: by its rewards if it has any, or else by its loss."""
    measure = partial(_fitted_loss, objective, collector)
    return _in_batches(objective, collector, rows, state, measure)


def _in_batches(
    objective: Objective,
    collector: Collector,
    rows: HeldOut,
    state: TrainerState,
    measure: Callable[[Experience], Evaluation],
) -> Evaluation:
    """Score each batch by its rewards, or else with `measure`, and join the results."""
    results, rewards, weights = [], [], []
    for number, batch in enumerate(rows.batches()):
        experience = collector.held_out(batch, state, number)
        scored = Evaluation(experience.metrics, experience.records)
        results.append(scored if collector.has_rewards else measure(experience))
        rewards.append(experience.rewards)
        sizes = {"tokens": int(experience.lengths.sum()), "samples": len(experience.samples)}
        weights.append(sizes.get(getattr(objective, "average_over", "rows"), len(batch)))
        del batch, experience  # Their pixels go before the next batch's are made.
    if len(results) == 1:
        return results[0]
    records = [record for result in results for record in result.samples]
    if collector.has_rewards:
        parts = [{"metrics": result.metrics, "records": result.samples} for result in results]
        return Evaluation(merged_metrics(parts) | reward_summary(torch.cat(rewards)), records)
    metrics = {}
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        pairs = [(x.metrics.get(name), weight) for x, weight in zip(results, weights, strict=True)]
        known = [(x, weight) for x, weight in pairs if x is not None] or [(math.nan, 1)]
        metrics[name] = sum(x * weight for x, weight in known) / sum(w for _, w in known)
    if isinstance(objective, SFT) and "perplexity" in metrics:
        metrics["perplexity"] = float(torch.tensor(metrics["loss"], dtype=torch.float64).exp())
    return Evaluation(metrics, records)


def _without_state(
    objective: Objective, policy: LanguagePolicy, step: int, experience: Experience
) -> Evaluation:
    if (metrics := objective._evaluate_without_state(policy, experience)) is None:
        raise UserError(
            f"the loss of {type(objective).__name__} depends on its reference model or other "
            f"state, which no checkpoint of this run has for step {step}. Evaluate the "
            "latest weights, or a step that has a checkpoint"
        )
    return Evaluation(metrics, [])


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


def encode_held_out(data: PromptSet, encoder: Any, config: TrainerConfig) -> HeldOut:
    """Encode the held-out rows that `config.eval_prompts` asks for."""
    return HeldOut(data, encoder, config)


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
