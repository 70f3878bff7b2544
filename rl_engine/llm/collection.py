"""Sample completions for prompts and score them, for training and for evaluation alike."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Codec, Prompt
from rl_engine.llm.policy import Policy
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards, Scores
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.protocol import Rollout
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Sample
from rl_engine.llm.turns import Interaction
from rl_engine.llm.turns.episodes import Episode, EpisodeRunner
from rl_engine.llm.vllm import connect
from rl_engine.llm.workers import Workers
from rl_engine.runs import rng_state, seed_everything, set_rng_state
from rl_engine.runs.seeds import derive_seed


@dataclass(frozen=True)
class Experience:
    samples: list[Sample]
    rewards: Tensor
    """`[prompts, completions]` in fp64 on the host, in the order of `samples`. NaN is unscored."""
    metrics: dict[str, Any]
    seconds: dict[str, float]
    """What each phase took."""
    records: list[dict[str, Any]]
    """The samples as lines of `samples.jsonl`."""
    token_rewards: list[list[float]] | None = None
    """Each sample's reward, spread over the tokens that it chose. None if all are at the end."""


def own_rollout(policy: Policy, tokenizer: Any, config: RolloutConfig) -> Rollout:
    if config.rollout != "builtin":
        return connect.open_rollout(policy, tokenizer, config)
    return (PackedRollout if policy.packs else PaddedRollout)(policy, config.rollout_batch_size)


class Collector:
    def __init__(
        self,
        policy: Policy,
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
        self.sampling = SamplingParams(
            completions=config.group_size,
            max_new_tokens=config.max_new_tokens,
            stop_ids=frozenset(codec.template.stop_ids(policy.model)),
            stop_strings=StopStrings(stop_strings, partial(codec.decode, special=True)),
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
        )
        self.episodes = EpisodeRunner(interaction, codec, config) if interaction else None

    def collect(
        self, prompts: Sequence[Prompt], state: TrainerState, attempt: int = 0
    ) -> Experience:
        """A rollout for training. Its draws depend on the run's seed, the step and the attempt."""
        seed = derive_seed(self._config.seed, "rollout", state.global_step)
        if attempt:
            seed = derive_seed(seed, "attempt", attempt)
        return self._run(prompts, self.sampling, seed, state)

    def evaluate(self, prompts: Sequence[Prompt], state: TrainerState) -> Experience:
        """The same draws each time, and no trace left in the global generators."""
        config = self._config
        sampling = replace(
            self.sampling, completions=config.eval_samples, temperature=config.eval_temperature
        )
        seed, outer = derive_seed(config.seed, "evaluation"), rng_state()
        try:
            seed_everything(seed)
            return self._run(prompts, sampling, seed, state)
        finally:
            set_rng_state(outer)

    def _run(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, seed: int, state: TrainerState
    ) -> Experience:
        began = time.perf_counter()
        self.rollout.sync(state.global_step)
        samples, episodes = self.sample(self.rollout, prompts, sampling, seed)
        return self.scored(samples, episodes, len(prompts), state, began)

    def sample(
        self, rollout: Rollout, prompts: Sequence[Prompt], sampling: SamplingParams, seed: int
    ) -> tuple[list[Sample], list[Episode]]:
        if self.episodes:
            return self.episodes.play(rollout, prompts, sampling, seed)
        samples = rollout.generate([prompt.segment for prompt in prompts], sampling, seed)
        return samples, [Episode(prompt) for prompt in prompts for _ in range(sampling.completions)]

    def scored(
        self,
        samples: list[Sample],
        episodes: list[Episode],
        groups: int,
        state: TrainerState,
        began: float,
    ) -> Experience:
        """`began` is when sampling did, by `time.perf_counter`."""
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
        """The text with its reasoning, for rewards that check the format."""
        cut = self._codec.is_cut(sample, text)
        return self._codec.template.reader.with_opening(text, episode.prompt.text, cut=cut)

    def _answer(self, sample: Sample, episode: Episode, text: str) -> tuple[str, Any]:
        """A single turn without its reasoning: as text, and in the form of its prompt."""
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
        """Several turns as text, without their reasoning."""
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
    """Where in `completion_ids` each of the model's turns starts and ends."""
    segments = sample.segments[1:]
    ends = zip(segments, accumulate(len(segment.ids) for segment in segments), strict=True)
    return [(end - len(s.ids), end) for s, end in ends if s.logprobs is not None]


def summary(samples: list[Sample], rewards: Tensor) -> dict[str, float]:
    mean = rewards.nanmean()
    return {
        "reward": float(mean),
        "reward_std": float((rewards - mean).square().nanmean().sqrt()),
        "completion_length": sum(len(s.logprobs) for s in samples) / len(samples),
        "truncated_fraction": sum(s.finish_reason == "length" for s in samples) / len(samples),
    }


def merged_metrics(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of several rollouts, each with its `metrics` and `records`. `summary` must be taken anew.

    Counts add up. A mean is weighted by the samples that it is over.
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
