"""Where a step's samples come from: the policy's own rollouts, or the data as it is."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from rl_engine.llm.collection import Collector, Experience, merged_metrics, summary
from rl_engine.llm.config import LoopConfig, RolloutConfig
from rl_engine.llm.data.prompts import PromptStream
from rl_engine.llm.parallel.collector import SharedCollector
from rl_engine.llm.rewards import TrainerState


class Source(Protocol):
    stream: PromptStream
    updates: int
    """How many optimiser steps each batch serves."""

    def take(self, state: TrainerState) -> Experience: ...


class Examples:
    """For a stream whose rows are already samples."""

    updates = 1

    def __init__(self, stream: PromptStream, config: LoopConfig) -> None:
        self.stream, self._count = stream, config.prompts_per_step

    def take(self, state: TrainerState) -> Experience:
        began = time.perf_counter()
        rows: list[Any] = self.stream.take(self._count)
        samples = [sample for row in rows for sample in row]
        seconds = {"data": time.perf_counter() - began}
        # Every method's lines have these, though here nothing is sampled or scored.
        metrics = dict.fromkeys(("reward", "logprob_gap"))
        return Experience(samples, torch.empty(0), metrics, seconds, [], None)


class Rollouts:
    """Samples and scores completions, with DAPO's dynamic sampling and overlong penalty.

    The metrics and the records are of all that was sampled, and their rewards lack the penalty.
    """

    def __init__(
        self,
        stream: PromptStream,
        collector: Collector | SharedCollector,
        config: RolloutConfig,
        resamples: int = 0,
    ) -> None:
        self.stream, self.updates = stream, config.updates_per_rollout
        self._collector, self._config, self._resamples = collector, config, resamples

    def take(self, state: TrainerState) -> Experience:
        wanted = self._config.prompts_per_step
        rounds: list[Experience] = []
        groups: list[int] = []
        while len(groups) < wanted and len(rounds) <= self._resamples:
            rounds.append(self._collector.collect(self.stream.take(wanted), state, len(rounds)))
            if not self._resamples:
                return _with_flat_groups(self._penalized(rounds[0]))
            groups = _informative(torch.cat([part.rewards for part in rounds]))[:wanted]
        # If no group is any use, a step on the first ones keeps the run's count of steps going.
        joined = _joined(rounds, groups or list(range(wanted)))
        joined.metrics.update(sampling_rounds=len(rounds), informative_groups=len(groups))
        return _with_flat_groups(self._penalized(joined))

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


def _with_flat_groups(experience: Experience) -> Experience:
    """Add the share of the groups to be trained on whose rewards do not differ."""
    flat = 1 - len(_informative(experience.rewards)) / len(experience.rewards)
    return replace(experience, metrics={**experience.metrics, "flat_groups": flat})


def _informative(rewards: Tensor) -> list[int]:
    """The groups whose scores differ."""
    highest, lowest = rewards.nan_to_num(-math.inf).amax(1), rewards.nan_to_num(math.inf).amin(1)
    return (highest > lowest).nonzero().flatten().tolist()


def _joined(rounds: Sequence[Experience], groups: list[int]) -> Experience:
    size = rounds[0].rewards.shape[1]
    chosen = [group * size + i for group in groups for i in range(size)]
    samples = [sample for part in rounds for sample in part.samples]
    records = [{**record, "trained": False} for part in rounds for record in part.records]
    for i in chosen:
        records[i]["trained"] = True
    rewards = torch.cat([part.rewards for part in rounds])
    return Experience(
        [samples[i] for i in chosen],
        rewards[groups],
        merged_metrics(list(map(vars, rounds))) | summary(samples, rewards),
        {name: sum(part.seconds[name] for part in rounds) for name in rounds[0].seconds},
        records,
        None,  # The methods that resample use a sample's whole reward.
    )
