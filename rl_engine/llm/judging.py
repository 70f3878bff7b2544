"""Turn a rollout's samples into what reward functions take, and score each group as it ends."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

from rl_engine.llm.data.prompts import Codec, Prompt
from rl_engine.llm.rewards.functions import RewardBatch, TrainerState
from rl_engine.llm.rewards.overlap import Groups
from rl_engine.llm.rewards.scoring import Rewards, Scores, make_batch
from rl_engine.llm.samples import Sample
from rl_engine.llm.turns.episodes import Episode, EpisodeRunner


class _Reading(NamedTuple):
    """A sample that has ended, in each form that a reward may take."""

    sample: Sample
    episode: Episode
    text: str
    raw: str
    answer: str
    messages: Any


class Judging:
    """The scoring of one rollout, from its first token on. The caller must close it.

    Attributes:
        seconds: the time that it has taken from the calling thread.
    """

    def __init__(
        self,
        rewards: Rewards,
        codec: Codec,
        episodes: EpisodeRunner | None,
        prompts: Sequence[Prompt],
        group_size: int,
        state: TrainerState,
    ) -> None:
        self.group_size, self.seconds = group_size, 0.0
        self._rewards, self._codec, self._episodes, self._state = rewards, codec, episodes, state
        self._total = len(prompts)
        self._columns = dict.fromkeys(name for prompt in prompts for name in prompt.row)
        self._readings: dict[int, _Reading] = {}
        self._ended_in_group = Counter[int]()
        groups = Groups(len(prompts), group_size, self._batch)
        with self._timed():
            self._scoring = rewards.begin(groups)

    def advance(self, ended: Mapping[int, tuple[Sample, Episode]]) -> None:
        """Read the samples that have ended, and go on with the scoring of whole groups."""
        with self._timed():
            groups = []
            for i, pair in ended.items():
                self._readings[i] = self._read(*pair)
                self._ended_in_group[group := i // self.group_size] += 1
                if self._ended_in_group[group] == self.group_size:
                    groups.append(group)
            self._scoring.advance(groups)

    def finish(self, samples: list[Sample], episodes: list[Episode]) -> tuple[Scores, list[str]]:
        """Return the scores and the texts of the whole rollout."""
        with self._timed():
            for i, pair in enumerate(zip(samples, episodes, strict=True)):
                if i not in self._readings:
                    self._readings[i] = self._read(*pair)
            results = self._scoring.finish()
            given = self._episodes.rewards(episodes) if self._episodes else None
            scores = self._rewards.combine(results, self._batch(range(self._total)).shapes, given)
        return scores, [self._readings[i].text for i in range(len(samples))]

    def close(self) -> None:
        """Abandon the calls that still run."""
        self._scoring.close()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began

    def _batch(self, groups: range) -> RewardBatch:
        size, runner = self.group_size, self._episodes
        own = [self._readings[i] for i in range(groups.start * size, groups.stop * size)]
        return make_batch(
            runner.rows([x.episode for x in own])
            if runner
            else [x.episode.prompt.row for x in own],
            [x.answer for x in own],
            [x.sample.completion_ids for x in own],
            self._state,
            messages=[x.messages for x in own],
            raw=[x.raw for x in own],
            turns=[turn_ranges(x.sample) for x in own] if runner else None,
            group_size=size,
            columns=self._columns,
        )

    def _read(self, sample: Sample, episode: Episode) -> _Reading:
        text = self._codec.completion(sample, episode.prompt)
        if self._episodes is None:
            answer, messages = self._answer(sample, episode, text)
        else:
            answer = self._dialogue(episode, text)
            # As with one turn, the completion of a prompt that is text is text.
            messages = answer if isinstance(episode.prompt.row["prompt"], str) else episode.messages
        return _Reading(sample, episode, text, self._raw(sample, episode, text), answer, messages)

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


def turn_ranges(sample: Sample) -> list[tuple[int, int]]:
    """Return where in `completion_ids` each of the model's turns starts and ends."""
    segments = sample.segments[1:]
    ends = zip(segments, accumulate(len(segment.ids) for segment in segments), strict=True)
    return [(end - len(s.ids), end) for s, end in ends if s.logprobs is not None]
