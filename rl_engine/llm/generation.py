"""Samples completions for prompts in this process, and scores them with the rewards."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Codec, Prompt, PromptStream
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards, Scores
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.protocol import Rollout
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Experience, Sample
from rl_engine.llm.turns import Interaction
from rl_engine.llm.turns.episodes import Episode, EpisodeRunner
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
    ) -> Experience:
        """Make a rollout for training. Its draws depend on the run's seed, the step and `attempt`.

        With `max_staleness`, servers then sample ahead from the `stream` that gave `prompts`.
        """
        if self._config.max_staleness and stream is not None:
            return self._collect_prefetched(prompts, state, stream)
        seed = derive_seed(self._config.seed, "rollout", state.global_step)
        if attempt:
            seed = derive_seed(seed, "attempt", attempt)
        return self._run(prompts, self.sampling, seed, state)

    def evaluate(
        self,
        prompts: Sequence[Prompt],
        state: TrainerState,
        rank: int = 0,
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
        experience = self._scored(batch.samples, batch.episodes, len(prompts), state, began)
        batch.release()
        experience.metrics.update(batch.metrics)
        return experience

    def _run(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, seed: int, state: TrainerState
    ) -> Experience:
        began = time.perf_counter()
        self.rollout.sync(state.global_step)
        samples, episodes = self._sample(self.rollout, prompts, sampling, seed)
        return self._scored(samples, episodes, len(prompts), state, began)

    def _sample(
        self, rollout: Rollout, prompts: Sequence[Prompt], sampling: SamplingParams, seed: int
    ) -> tuple[list[Sample], list[Episode]]:
        if self.episodes:
            return self.episodes.play(rollout, prompts, sampling, seed)
        samples = rollout.generate([prompt.segment for prompt in prompts], sampling, seed)
        return samples, [Episode(prompt) for prompt in prompts for _ in range(sampling.completions)]

    def _scored(
        self,
        samples: list[Sample],
        episodes: list[Episode],
        groups: int,
        state: TrainerState,
        began: float,
    ) -> Experience:
        """Score the samples. `began` is when sampling started, by `time.perf_counter`."""
        sampled = time.perf_counter()
        ids = [sample.completion_ids for sample in samples]
        texts = [
            self._codec.completion(s, e.prompt) for s, e in zip(samples, episodes, strict=True)
        ]
        scores = self._score(samples, episodes, texts, state, len(samples) // groups)
        rewards = torch.tensor(scores.total, dtype=torch.float64).view(groups, -1)
        seconds = {"rollout": sampled - began, "reward": time.perf_counter() - sampled}

        records = [
            {
                "prompt": episodes[i].prompt.text,
                "completion": texts[i],
                "reward": scores.total[i],
                "rewards": {name: values[i] for name, values in scores.by_function.items()},
                "finish_reason": sample.finish_reason,
                "weight_version": sample.weight_version,
                "prompt_ids": sample.prompt_ids,
                "completion_ids": ids[i],
                "logprobs": sample.logprobs,
            }
            for i, sample in enumerate(samples)
        ]
        metrics = summary(samples, rewards)
        if self.episodes:
            metrics |= self.episodes.metrics(episodes)
            for record, sample, episode in zip(records, samples, episodes, strict=True):
                record |= {"turns": _turns(sample), **self.episodes.record(episode)}
        elif self._codec.template.reader.needed:
            for record, episode in zip(records, episodes, strict=True):
                record |= {"messages": episode.messages} if episode.messages else {}
        for name, values in scores.extras.items():
            for record, value in zip(records, values, strict=True):
                record[f"extra/{name}" if name in record or name == "step" else name] = value
        metrics |= {name: value for name, value in scores.metrics.items() if name not in metrics}
        return Experience(samples, rewards, metrics, seconds, records, scores.by_token)

    def _score(
        self,
        samples: list[Sample],
        episodes: list[Episode],
        texts: list[str],
        state: TrainerState,
        group_size: int,
    ) -> Scores:
        ids = [sample.completion_ids for sample in samples]
        raw = list(map(self._raw, samples, episodes, texts))
        score = partial(self._rewards.score, raw=raw, group_size=group_size)
        if self.episodes is None:
            pairs = map(self._answer, samples, episodes, texts)
            answers, messages = map(list, zip(*pairs, strict=True))
            return score([e.prompt.row for e in episodes], answers, ids, state, messages=messages)
        rows = self.episodes.rows(episodes)
        answers = list(map(self._dialogue, episodes, texts))
        # As with one turn, the completion of a prompt that is text is text.
        messages = [
            answer if isinstance(row["prompt"], str) else episode.messages
            for row, answer, episode in zip(rows, answers, episodes, strict=True)
        ]
        turns, given = list(map(_turns, samples)), self.episodes.rewards(episodes)
        return score(rows, answers, ids, state, messages=messages, turns=turns, given=given)

    def _raw(self, sample: Sample, episode: Episode, text: str) -> str:
        """Return the text with its reasoning, for rewards that check the format."""
        cut = self._codec.is_cut(sample, text)
        return self._codec.template.reader.with_opening(text, episode.prompt.text, cut=cut)

    def _answer(self, sample: Sample, episode: Episode, text: str) -> tuple[str, Any]:
        """Return a single turn without its reasoning: as text, and in its prompt's form."""
        template, prompt = self._codec.template, episode.prompt
        cut = self._codec.is_cut(sample, text)
        if isinstance(prompt.row["prompt"], str):
            answer = template.read_text(text, prompt.text, cut=cut)
            return answer, answer
        reply = template.read(text, prompt.text, cut=cut)
        episode.messages = [template.message(reply)]
        if prompt.row["prompt"][-1]["role"] != "assistant":
            return reply.content, episode.messages
        answer = template.as_answer(reply.content, prompt.text)  # That message may have opened it.
        return answer, [episode.messages[0] | {"content": answer}]

    def _dialogue(self, episode: Episode, text: str) -> str:
        """Return several turns as text, without their reasoning."""
        template, prompt, messages = self._codec.template, episode.prompt, episode.messages
        is_text = isinstance(prompt.row["prompt"], str)
        reasoned = any("reasoning_content" in message for message in messages)
        if self._codec.keeps_markup(prompt) or (reasoned and not is_text):
            text = "\n".join(filter(None, (message["content"] for message in messages)))
        elif reasoned:
            return text
        was_read = is_text and template.is_formatted(prompt.text)
        return template.as_answer(text, prompt.text) if was_read else text


def _turns(sample: Sample) -> list[tuple[int, int]]:
    """Return where in `completion_ids` each of the model's turns starts and ends."""
    segments = sample.segments[1:]
    ends = zip(segments, accumulate(len(segment.ids) for segment in segments), strict=True)
    return [(end - len(s.ids), end) for s, end in ends if s.logprobs is not None]


def summary(samples: list[Sample], rewards: Tensor) -> dict[str, float]:
    """Return the metrics that every rollout has."""
    mean = rewards.nanmean()
    return {
        "reward": float(mean),
        "reward_std": float((rewards - mean).square().nanmean().sqrt()),
        "completion_length": sum(len(s.logprobs) for s in samples) / len(samples),
        "truncated_fraction": sum(s.finish_reason == "length" for s in samples) / len(samples),
    }
