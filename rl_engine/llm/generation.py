"""Samples completions for prompts in this process, and scores them with the rewards."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Codec, Prompt, PromptStream
from rl_engine.llm.judging import Judging, turn_ranges
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.protocol import Rollout, generate_guided
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Experience, Sample
from rl_engine.llm.turns import Interaction
from rl_engine.llm.turns.episodes import Episode, EpisodeProgress, EpisodeRunner
from rl_engine.llm.vllm import connect
from rl_engine.llm.vllm.prefetch import Prefetcher
from rl_engine.llm.workers import Workers
from rl_engine.runs import rng_state, seed_everything, set_rng_state
from rl_engine.runs.seeds import derive_seed


def own_rollout(policy: LanguagePolicy, tokenizer: Any, config: RolloutConfig) -> Rollout:
    """Open the engine that `config.rollout` names."""
    if config.rollout != "builtin":
        return connect.open_rollout(policy, tokenizer, config)
    return (PackedRollout if policy.packs else PaddedRollout)(policy)


class CompletionGenerator:
    """Samples and scores one rollout at a time, for training and for evaluation."""

    def __init__(
        self,
        policy: LanguagePolicy,
        codec: Codec,
        rewards: Rewards,
        config: RolloutConfig,
        interaction: Interaction | None = None,
        workers: Workers | None = None,
    ) -> None:
        self._codec, self._rewards, self._config = codec, rewards, config
        remote = workers.rollout(policy, codec.tokenizer, config) if workers else None
        self.rollout = remote or own_rollout(policy, codec.tokenizer, config)
        stop_strings = [*config.stop_strings, *codec.template.stop_strings]
        self.sampling = SamplingParams.from_config(
            config,
            codec.template.stop_ids(policy.model),
            StopStrings(stop_strings, partial(codec.decode, special=True)),
        )
        self.episodes = EpisodeRunner(interaction, codec, config) if interaction else None
        self._prefetcher: Prefetcher | None = None

    def draw_as_in(self, description: Mapping[str, Any]) -> None:
        """Draw tokens in the way that a run's `config.json` records."""
        self.sampling = replace(self.sampling, keyed_draws=description.get("draws") == "keyed")

    def collect(
        self,
        prompts: Sequence[Prompt],
        state: TrainerState,
        attempt: int = 0,
        stream: PromptStream | None = None,
        expected: Sequence[float] | None = None,
    ) -> Experience:
        """Make a rollout for training. Its draws depend on the run's seed, the step and `attempt`.

        With `max_staleness`, servers then sample ahead from the `stream` that gave `prompts`.
        `expected` is how long each prompt's completions are likely to run.
        """
        if self._config.max_staleness and stream is not None:
            return self._collect_prefetched(prompts, state, stream)
        seed = derive_seed(self._config.seed, "rollout", state.global_step)
        if attempt:
            seed = derive_seed(seed, "attempt", attempt)
        return self._run(prompts, self.sampling, seed, state, expected)

    def evaluate(
        self,
        prompts: Sequence[Prompt],
        state: TrainerState,
        rank: int = 0,
        batch: int = 0,
        *,
        as_in_training: bool = False,
    ) -> Experience:
        """Make a rollout with the same draws each time, and leave the global generators alone."""
        config, sampling = self._config, self.sampling
        if not as_in_training:
            sampling = replace(
                sampling, completions=config.eval_samples, temperature=config.eval_temperature
            )
        seed, outer = derive_seed(config.seed, "evaluation"), rng_state()
        if rank:  # Draws and environments are seeded by a prompt's place in its rank's share.
            seed = derive_seed(seed, "rank", rank)
        if batch:
            seed = derive_seed(seed, "batch", batch)
        try:
            seed_everything(seed)
            return self._run(prompts, sampling, seed, state)
        finally:
            set_rng_state(outer)

    def _collect_prefetched(
        self, prompts: Sequence[Prompt], state: TrainerState, stream: PromptStream
    ) -> Experience:
        began = time.perf_counter()
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(
                self.rollout, self.sampling, self._sample, self.episodes, self._config
            )
        batch = self._prefetcher.take(prompts, state, stream)
        with closing(self._judging(prompts, self.sampling, state)) as judging:
            experience = self._scored(batch.samples, batch.episodes, judging, began)
        batch.release()
        experience.metrics.update(batch.metrics)
        return experience

    def _run(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        seed: int,
        state: TrainerState,
        expected: Sequence[float] | None = None,
    ) -> Experience:
        began = time.perf_counter()
        self.rollout.sync(state.global_step)
        with closing(self._judging(prompts, sampling, state)) as judging:
            sampled = self._sample(self.rollout, prompts, sampling, seed, expected, judging.advance)
            return self._scored(*sampled, judging, began)

    def _judging(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, state: TrainerState
    ) -> Judging:
        size = sampling.completions
        return Judging(self._rewards, self._codec, self.episodes, prompts, size, state)

    def _sample(
        self,
        rollout: Rollout,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        seed: int,
        expected: Sequence[float] | None = None,
        progress: EpisodeProgress | None = None,
    ) -> tuple[list[Sample], list[Episode]]:
        if self.episodes:
            return self.episodes.play(rollout, prompts, sampling, seed, expected, progress)
        episodes = [Episode(prompt) for prompt in prompts for _ in range(sampling.completions)]

        def report(ended: Mapping[int, Sample]) -> None:
            if progress:
                progress({i: (sample, episodes[i]) for i, sample in ended.items()})

        roots = [prompt.segment for prompt in prompts]
        samples = generate_guided(
            rollout, roots, sampling, seed, expected=expected, progress=report
        )
        return samples, episodes

    def _scored(
        self, samples: list[Sample], episodes: list[Episode], judging: Judging, began: float
    ) -> Experience:
        """Finish scoring the samples. `began` is when sampling started, by `time.perf_counter`."""
        scores, texts = judging.finish(samples, episodes)
        rewards = torch.tensor(scores.total, dtype=torch.float64).view(-1, judging.group_size)
        elapsed = time.perf_counter() - began
        seconds = {"rollout": elapsed - judging.seconds, "reward": judging.seconds}

        records = [
            {
                "prompt": episodes[i].prompt.text,
                "completion": texts[i],
                "reward": scores.total[i],
                "rewards": {name: values[i] for name, values in scores.by_function.items()},
                "finish_reason": sample.finish_reason,
                "weight_version": sample.weight_version,
                "prompt_ids": sample.prompt_ids,
                "completion_ids": sample.completion_ids,
                "logprobs": sample.logprobs,
            }
            for i, sample in enumerate(samples)
        ]
        for record, episode in zip(records, episodes, strict=True):
            if images := episode.prompt.images:
                record["images"] = images.names
        metrics = summary(samples, rewards)
        if self.episodes:
            metrics |= self.episodes.metrics(episodes)
            for record, sample, episode in zip(records, samples, episodes, strict=True):
                record |= {"turns": turn_ranges(sample), **self.episodes.record(episode)}
        elif self._codec.template.reader.needed:
            for record, episode in zip(records, episodes, strict=True):
                record |= {"messages": episode.messages} if episode.messages else {}
        for name, values in scores.extras.items():
            for record, value in zip(records, values, strict=True):
                record[f"extra/{name}" if name in record or name == "step" else name] = value
        metrics |= {name: value for name, value in scores.metrics.items() if name not in metrics}
        return Experience(samples, rewards, metrics, seconds, records, scores.by_token)


def summary(samples: list[Sample], rewards: Tensor) -> dict[str, float]:
    """Return the metrics that every rollout has."""
    return reward_summary(rewards) | {
        "completion_length": sum(len(s.logprobs) for s in samples) / len(samples),
        "truncated_fraction": sum(s.finish_reason == "length" for s in samples) / len(samples),
    }


def reward_summary(rewards: Tensor) -> dict[str, float]:
    mean = rewards.nanmean()
    return {"reward": float(mean), "reward_std": float((rewards - mean).square().nanmean().sqrt())}
