"""The two ways to learn: from scored rollouts, or from completions that the data holds.

Each knows its kind of data, how to encode it, where a step's samples come from, and how to
evaluate. Making one checks what can be checked before a model loads.
"""

import os
from functools import partial
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprints
from rl_engine.llm import turns
from rl_engine.llm.collection import Collector
from rl_engine.llm.config import LoopConfig, RolloutConfig
from rl_engine.llm.data.dataset import PromptSet, load_eval_prompts, load_prompts
from rl_engine.llm.data.demonstrations import Demonstrations
from rl_engine.llm.data.prompts import Codec, PromptStream
from rl_engine.llm.method_configs import DPOConfig, GRPOConfig, SFTConfig
from rl_engine.llm.objectives import dpo
from rl_engine.llm.objectives.sft import SFTObjective
from rl_engine.llm.parallel.collector import SharedCollector
from rl_engine.llm.policy import Policy
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.sources import Examples, Rollouts, Source
from rl_engine.llm.vllm import connect
from rl_engine.llm.vllm.ahead import Ahead
from rl_engine.llm.workers import Workers


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    """`reward`, `reward/<function>` and the rest of a rollout's figures; for SFT, `loss`."""
    samples: list[dict[str, Any]]
    """One for each sampled completion, like the lines of `samples.jsonl`."""


class FromRewards:
    kind: Any = "prompts"

    def __init__(
        self,
        config: RolloutConfig,
        rewards: Any,
        tools: Any,
        environment: Any,
        workers: Workers | None = None,
    ) -> None:
        self.config, self._workers = config, workers
        connect.check_available(config)
        self._interaction = interaction = turns.load(tools, environment)
        self._rewards = Rewards(
            rewards,
            config.reward_weights,
            config.reward_timeout,
            device=config.device,
            threads=config.reward_threads,
            optional=bool(interaction and interaction.gives_rewards),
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

    def check(self, data: PromptSet) -> None:
        own = self._interaction.reward_columns if self._interaction else []
        self._rewards.check([*data.columns, *own])

    def encoder(self, tokenizer: Any, model_config: Any) -> Any:
        schemas = self._interaction.schemas if self._interaction else None
        self._codec = Codec(tokenizer, model_config, self.config, schemas)
        return self._codec

    def attach(self, policy: Policy) -> None:
        config = self.config
        parts = policy, self._codec, self._rewards, config, self._interaction, self._workers
        make = partial(Collector, *parts)
        self._collector = (
            make() if policy.world.size == 1 else SharedCollector(make, policy, config)
        )

    def source(self, stream: PromptStream) -> Source:
        resamples = self.config.resample_rounds if isinstance(self.config, GRPOConfig) else 0
        collector: Any = self._collector
        if self.config.max_staleness and isinstance(collector, SharedCollector):
            collector.wrap(lambda own: Ahead(own, stream, self.config))
        elif self.config.max_staleness:
            collector = Ahead(collector, stream, self.config)
        return Rollouts(stream, collector, self.config, resamples)

    def evaluate(self, rows: list[Any], state: TrainerState, objective: Any = None) -> Evaluation:
        experience = self._collector.evaluate(rows, state)
        return Evaluation(experience.metrics, experience.records)


class FromExamples:
    def __init__(self, config: SFTConfig | DPOConfig) -> None:
        self.config, self._pairs = config, isinstance(config, DPOConfig)
        self.kind: Any = "preferences" if self._pairs else "completions"
        self.description: dict[str, Any] = {
            "rewards": [],
            "reward_names": [],
            "tools": [],
            "environment": None,
        }

    def check(self, data: PromptSet) -> None:
        """Loading it as this kind has checked all there is."""

    def encoder(self, tokenizer: Any, model_config: Any) -> Any:
        codec = Codec(tokenizer, model_config, self.config)
        return Demonstrations(codec, self.config, pairs=self._pairs)

    def attach(self, policy: Policy) -> None:
        self._policy = policy

    def source(self, stream: PromptStream) -> Source:
        return Examples(stream, self.config)

    def evaluate(self, rows: list[Any], state: TrainerState, objective: Any = None) -> Evaluation:
        """With no `objective` there is no reference."""
        samples = [sample for row in rows for sample in row]
        if objective is None and self._pairs:
            return Evaluation(dpo.measure_alone(self._policy, samples), [])
        return Evaluation((objective or SFTObjective(self._policy)).measure(samples), [])


Regime = FromRewards | FromExamples


def load_held_out(data: Any, config: LoopConfig, kind: Any) -> PromptSet:
    """As data to evaluate on, a built-in task's name means its held-out split."""
    named = isinstance(data, str | os.PathLike)
    if not named or (split := load_eval_prompts(data, config, kind)) is None:
        return load_prompts(data, config, kind)
    split.source = split.source or data
    return split


def held_out_rows(data: PromptSet, encoder: Any, config: LoopConfig) -> list[Any]:
    rows = encoder.encode_all(data, range(len(data))[: config.eval_prompts])
    if not rows:
        raise UserError("every held-out prompt is too long, so there is nothing to evaluate")
    return rows
