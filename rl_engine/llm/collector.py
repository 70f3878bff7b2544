"""Where a step's samples come from: the data as it is, or the policy's own rollouts.

A collector is made before the model loads, and checks then what it can. Under torchrun each rank
samples and scores its share of the prompts, and all of them get the whole result.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprints
from rl_engine.llm import samples, turns
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.data.demonstrations import Demonstrations
from rl_engine.llm.data.prompts import Codec, Prompt, PromptStream
from rl_engine.llm.generation import CompletionGenerator, summary
from rl_engine.llm.loss_scaling import Fp16OverflowError
from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.model.working_weights import matmul_weights
from rl_engine.llm.objectives.grpo import GRPOConfig
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.parallel.ranks import partition
from rl_engine.llm.parallel.sharding import WeightKey
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.rollout.lengths import LengthRecord
from rl_engine.llm.samples import Experience, Media
from rl_engine.llm.vllm import connect
from rl_engine.llm.workers import Workers
from rl_engine.runs import seed_everything
from rl_engine.runs.seeds import derive_seed, own_generators

_log = logging.getLogger(__name__)

REWARD_METRICS = ("reward", "reward_std", "unscored")
_IN_THE_SAMPLE = ("prompt_ids", "completion_ids", "logprobs")


class ExampleCollector:
    """Takes the completions that the data holds."""

    has_rewards = False
    reward_models = ()

    def __init__(self, config: TrainerConfig, kind: str) -> None:
        self._config, self._pairs = config, kind == "preferences"
        self.description: dict[str, Any] = {
            "rewards": [],
            "reward_names": [],
            "tools": [],
            "environment": None,
        }

    def check(self, data: PromptSet) -> None:
        """Do nothing: loading the rows has checked them."""

    def check_engine(self) -> None:
        """Do nothing: nothing is sampled."""

    def encoder(self, tokenizer: Any, model_config: Any, processor: Any = None) -> Any:
        """Return what turns a row into samples."""
        codec = Codec(tokenizer, model_config, self._config, processor=processor)
        return Demonstrations(codec, self._config, pairs=self._pairs)

    def attach(self, policy: LanguagePolicy, description: Mapping[str, Any] | None) -> None:
        """Do nothing: these samples need no model."""

    def release(self) -> None:
        """Do nothing: these samples take no memory on the device."""

    def state_dict(self, step: int) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing: the stream's position is all that these samples depend on."""

    def collect(self, stream: PromptStream, state: TrainerState) -> Experience:
        began = time.perf_counter()
        experience = self.held_out(stream.take(self._config.prompts_per_step), state)
        experience.seconds["data"] = time.perf_counter() - began
        # Every method's lines have these, though here nothing is sampled or scored.
        experience.metrics.update(reward=None, logprob_gap=None)
        return experience

    def held_out(self, examples: Sequence[Any], state: TrainerState, batch: int = 0) -> Experience:
        return Experience(
            [sample for example in examples for sample in example],
            rewards=torch.empty(0),
            metrics={},
            seconds={},
            records=[],
            rows=[example.row for example in examples],
            row_sizes=[len(example) for example in examples],
        )


class RolloutCollector:
    """Samples and scores completions, with DAPO's dynamic sampling and overlong penalty.

    The metrics and the records are of all that was sampled, and their rewards lack the penalty.
    """

    def __init__(
        self,
        config: RolloutConfig,
        rewards: Any,
        tools: Any,
        environment: Any,
        workers: Workers | None,
        *,
        needs_rewards: bool,
    ) -> None:
        self._config, self._workers = config, workers
        self._lengths = LengthRecord()
        self._interaction = interaction = turns.load(tools, environment)
        from_environment = bool(interaction and interaction.gives_rewards)
        self._rewards = Rewards(
            rewards,
            config.reward_weights,
            config.reward_timeout,
            device=config.device,
            threads=config.reward_threads,
            optional=from_environment or not needs_rewards,
        )
        self.has_rewards = from_environment or bool(self._rewards.names)
        if not self.has_rewards and (config.eval_samples > 1 or config.eval_temperature):
            _log.warning(
                "--eval-samples and --eval-temperature have no effect with no rewards. The "
                "held-out loss is measured on groups that are sampled as in training"
            )
        self.description: dict[str, Any] = {
            "rewards": self._rewards.specs,
            "reward_names": self._rewards.names,
            "tools": interaction.tool_specs if interaction else [],
            "environment": interaction.environment_description if interaction else None,
            "fingerprints": fingerprints(rewards=rewards, tools=tools, environment=environment),
            "workers": workers.description if workers else {},
        }
        if workers:
            self._rewards.caller = workers.rewards(self._rewards, config)

    @property
    def reward_models(self) -> Sequence[Any]:
        """The rewards that are models, and so take memory."""
        return self._rewards.models

    def check(self, data: PromptSet) -> None:
        """Refuse data that lacks a column that a reward needs."""
        own = self._interaction.reward_columns if self._interaction else []
        self._rewards.check([*data.columns, *own])

    def check_engine(self) -> None:
        """Refuse a sampling engine that is not there."""
        connect.check_available(self._config)

    def encoder(self, tokenizer: Any, model_config: Any, processor: Any = None) -> Any:
        """Return what turns a row into a prompt."""
        schemas = self._interaction.schemas if self._interaction else None
        self._codec = Codec(tokenizer, model_config, self._config, schemas, processor)
        return self._codec

    def attach(self, policy: LanguagePolicy, description: Mapping[str, Any] | None) -> None:
        """Open each rank's sampling engine. Only the first rank talks to vLLM's servers.

        `description` is the `config.json` of the run, if there is one.
        """
        config, world = self._config, policy.world
        self._policy, self._world = policy, world
        on_servers = config.rollout == "vllm-server"
        self._samplers = 1 if on_servers else world.size
        self._dtypes = {} if on_servers else _narrow_dtypes(policy)
        self._generator: Any = None
        device = policy.device if world.rank < self._samplers else None
        with world.together(), policy.whole(device, self._dtypes):
            if device:
                self._generator = CompletionGenerator(
                    policy, self._codec, self._rewards, config, self._interaction, self._workers
                )
                if description is not None:
                    self._generator.draw_as_in(description)

    def release(self) -> None:
        """Free the engine's cache. The next rollout makes it again."""
        if self._generator and hasattr(rollout := self._generator.rollout, "release"):
            rollout.release()

    def state_dict(self, step: int) -> dict[str, Any]:
        """Return what later rollouts depend on, after `step` steps. All ranks have the same."""
        self._lengths.reach(step)
        return {"lengths": self._lengths.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._lengths.load_state_dict(state.get("lengths"))

    def collect(self, stream: PromptStream, state: TrainerState) -> Experience:
        config = self._config
        self._lengths.reach(state.global_step)
        wanted = config.prompts_per_step
        resamples = config.resample_rounds if isinstance(config, GRPOConfig) else 0
        experience = self._rollout(stream, state, 0)
        if not self.has_rewards:
            experience.metrics.update(dict.fromkeys(REWARD_METRICS))
            return experience
        if resamples:
            rounds, groups = [experience], _informative(experience.rewards)
            while len(groups) < wanted and len(rounds) <= resamples:
                rounds.append(self._rollout(stream, state, len(rounds)))
                groups = _informative(torch.cat([part.rewards for part in rounds]))[:wanted]
            # If no group is any use, a step on the first ones keeps the run's count of steps going.
            experience = _chosen_groups(rounds, groups or list(range(wanted)))
            experience.metrics.update(sampling_rounds=len(rounds), informative_groups=len(groups))
        experience = self._penalized(experience)
        flat = 1 - len(_informative(experience.rewards)) / len(experience.rewards)
        return replace(experience, metrics={**experience.metrics, "flat_groups": flat})

    def held_out(
        self, prompts: Sequence[Prompt], state: TrainerState, batch: int = 0
    ) -> Experience:
        """With no rewards the score is the objective's loss, which needs groups as in training.

        Each `batch` of one evaluation has its own draws.
        """
        rank = self._world.rank

        def run(own: Sequence[Prompt]) -> Experience:
            with self._naming_overflow(state):
                return self._generator.evaluate(
                    own, state, rank, batch, as_in_training=not self.has_rewards
                )

        return self._on_all_ranks(prompts, run)

    def _rollout(self, stream: PromptStream, state: TrainerState, attempt: int) -> Experience:
        prompts, world = stream.take(self._config.prompts_per_step), self._world
        attempt = attempt * world.size + world.rank

        def run(own: Sequence[Prompt]) -> Experience:
            expected = self._lengths.expected([prompt.segment for prompt in own])
            with self._naming_overflow(state):
                return self._generator.collect(own, state, attempt, stream, expected)

        with ExitStack() as stack:
            if world.size > 1:
                # Rewards and environments draw from global generators that are this rank's own for
                # the while. Afterwards all ranks have the same, so a checkpoint needs only one set.
                stack.enter_context(own_generators())
                seed_everything(derive_seed(self._config.seed, "ranks", state.global_step, attempt))
            experience = self._on_all_ranks(prompts, run)
        self._lengths.note([prompt.segment for prompt in prompts], experience.samples)
        return experience

    @contextmanager
    def _naming_overflow(self, state: TrainerState) -> Iterator[None]:
        """In fp16, logits that are not finite seldom mean that the weights are ruined."""
        try:
            yield
        except DivergedError as error:
            if self._policy.dtype != torch.float16:
                raise
            what = f"the model's logits after step {state.global_step} are not finite"
            raise Fp16OverflowError(what) from error

    def _on_all_ranks(
        self, prompts: Sequence[Prompt], run: Callable[[Sequence[Prompt]], Experience]
    ) -> Experience:
        """Call `run` on each rank's share of the prompts, and join the results."""
        experience = run(prompts) if self._world.size == 1 else self._shared(prompts, run)
        sizes = [experience.rewards.shape[1]] * len(prompts)
        return replace(experience, rows=[prompt.row for prompt in prompts], row_sizes=sizes)

    def _shared(
        self, prompts: Sequence[Prompt], run: Callable[[Sequence[Prompt]], Experience]
    ) -> Experience:
        began, world, config = time.perf_counter(), self._world, self._config
        room = config.group_size * config.max_new_tokens
        shares = partition([len(prompt.segment.ids) + room for prompt in prompts], self._samplers)
        own = [prompts[i] for i in shares[world.rank]] if self._generator else []
        with world.together():
            # A sharded model samples from a whole copy: gathering each layer for each token would
            # be far slower, and would hold every rank to the pace of the longest completion.
            with self._policy.whole(self._policy.device if own else None, self._dtypes):
                part = run(own) if own else None
            parts = world.gather("samples", part and _to_message(part))
        scoring = part.seconds["reward"] if part else 0.0
        seconds = {"rollout": time.perf_counter() - began - scoring, "reward": scoring}
        places = [i for share in shares for i in share]
        # Every rank has prepared every prompt's images, so no pixels are sent.
        media = [prompt.segment.media for prompt in prompts if prompt.segment.media]
        return _from_messages([*filter(None, parts)], places, seconds, media)

    def _penalized(self, experience: Experience) -> Experience:
        config = self._config
        if not config.overlong_tokens:
            return experience
        used = torch.tensor(
            [len(s.completion_ids) for s in experience.samples], dtype=torch.float64
        )
        over = (used - config.max_new_tokens) / config.overlong_tokens + 1
        penalties = config.overlong_penalty * over.clamp(0, 1).view_as(experience.rewards)
        metrics = {**experience.metrics, "overlong_penalty": float(penalties.mean())}
        return replace(experience, rewards=experience.rewards - penalties, metrics=metrics)


Collector = ExampleCollector | RolloutCollector


def make_collector(
    objective: Objective,
    rewards: Any = None,
    tools: Any = None,
    environment: Any = None,
    workers: Workers | None = None,
) -> Collector:
    """Make the collector for the objective's kind of data."""
    if objective.data == "prompts":
        needed = objective.needs_rewards
        return RolloutCollector(
            objective.config, rewards, tools, environment, workers, needs_rewards=needed
        )
    if rewards or tools or environment or workers:
        raise UserError(
            f"{type(objective).__name__} learns from the {objective.data} in its data and samples "
            "nothing, so it takes no rewards, tools, environment or workers"
        )
    return ExampleCollector(objective.config, objective.data)


def _informative(rewards: Tensor) -> list[int]:
    """Return the groups whose scores differ."""
    highest, lowest = rewards.nan_to_num(-math.inf).amax(1), rewards.nan_to_num(math.inf).amin(1)
    return (highest > lowest).nonzero().flatten().tolist()


def _chosen_groups(rounds: Sequence[Experience], groups: list[int]) -> Experience:
    """Take these groups out of several rollouts, with the metrics and records of them all."""
    size = rounds[0].rewards.shape[1]
    chosen = [group * size + i for group in groups for i in range(size)]
    sampled = [sample for part in rounds for sample in part.samples]
    rows = [row for part in rounds for row in part.rows]
    records = [{**record, "trained": False} for part in rounds for record in part.records]
    for i in chosen:
        records[i]["trained"] = True
    rewards = torch.cat([part.rewards for part in rounds])
    return Experience(
        [sampled[i] for i in chosen],
        rewards[groups],
        merged_metrics(list(map(vars, rounds))) | summary(sampled, rewards),
        {name: sum(part.seconds[name] for part in rounds) for name in rounds[0].seconds},
        records,
        token_rewards=None,  # The methods that resample use a sample's whole reward.
        rows=[rows[group] for group in groups],
        row_sizes=[size] * len(groups),
    )


def merged_metrics(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the `metrics` of several rollouts, all but those of `summary`.

    Counts add up. A mean is weighted by the number of `records` that it is over.
    """
    metrics: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part["metrics"]):
        found = [(part["metrics"].get(name), _weight(name, part["records"])) for part in parts]
        known = [(x, weight) for x, weight in found if x is not None and not math.isnan(x)]
        if not known:
            metrics[name] = math.nan
        elif all(isinstance(x, int) for x, _ in known):
            metrics[name] = sum(x for x, _ in known)
        else:
            metrics[name] = sum(x * weight for x, weight in known) / sum(w for _, w in known)
    return metrics


def _weight(metric: str, records: Sequence[Mapping[str, Any]]) -> int:
    function = metric.removeprefix("reward/")
    if function == metric or function not in records[0]["rewards"]:
        return len(records)
    scores = [record["rewards"][function] for record in records]
    return sum(score is not None and not math.isnan(score) for score in scores)


def _narrow_dtypes(policy: LanguagePolicy) -> dict[WeightKey, torch.dtype]:
    """Find the sharded weights that can be gathered in the products' dtype, at half the size."""
    if not policy.sharded or policy.dtype == torch.float32:
        return {}
    dtypes = {place: policy.dtype for place, _ in matmul_weights(policy.model)}
    with policy.whole(policy.device, dtypes), torch.no_grad():
        try:
            policy.logits(policy.probe_ids(1, 3))
        except PROBE_FAILURES:  # The model multiplies by one of them with autocast turned off.
            return {}
    return dtypes


def _to_message(experience: Experience) -> dict[str, Any]:
    return {
        "samples": samples.to_state(experience.samples, pixels=False),
        "rewards": experience.rewards.tolist(),
        "metrics": experience.metrics,
        "records": [record | dict.fromkeys(_IN_THE_SAMPLE) for record in experience.records],
        "token_rewards": experience.token_rewards,
    }


def _from_messages(
    parts: Sequence[Mapping[str, Any]],
    places: list[int],
    seconds: dict[str, float],
    media: list[Media],
) -> Experience:
    """Join the ranks' rollouts. `places` gives each of their groups' place among the prompts."""
    groups = sorted(range(len(places)), key=places.__getitem__)
    by_group = [row for part in parts for row in part["rewards"]]
    rewards = torch.tensor(by_group, dtype=torch.float64)[groups]
    size = rewards.shape[1]

    def in_order(by_part: Sequence[Sequence[Any]]) -> list[Any]:
        joined = [item for part in by_part for item in part]
        return [joined[group * size + i] for group in groups for i in range(size)]

    chosen = in_order([samples.from_state(part["samples"], media) for part in parts])
    records = [
        record | {name: getattr(sample, name) for name in _IN_THE_SAMPLE}
        for record, sample in zip(in_order([x["records"] for x in parts]), chosen, strict=True)
    ]
    token_rewards = None
    if any(part["token_rewards"] is not None for part in parts):
        given = in_order([x["token_rewards"] or [None] * len(x["records"]) for x in parts])
        pairs = zip(given, chosen, strict=True)
        # What no token is given of a sample's reward goes to its last.
        token_rewards = [own or [0.0] * len(sample.logprobs) for own, sample in pairs]
    metrics = merged_metrics(parts) | summary(chosen, rewards)
    return Experience(chosen, rewards, metrics, seconds, records, token_rewards)
