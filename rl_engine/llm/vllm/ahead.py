"""Asynchronous mode: servers sample the next rollouts while the trainer updates on this one."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.collection import Collector, Experience
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Prompt, PromptStream
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.samples import Sample, Segment
from rl_engine.llm.turns.episodes import Episode
from rl_engine.llm.vllm.rollout import VLLMRollout
from rl_engine.runs.seeds import derive_seed

_PROBE_TOKENS, _PROBE_COMPLETIONS = 16, 4

_Sampled = tuple[list[Sample], list[Episode], Callable[[], None]]


class _Batch(NamedTuple):
    end: int
    """The stream's position after its prompts."""
    version: int
    gap: float
    result: Future[_Sampled]


class Ahead:
    """Stands in for a collector. When the last batch is taken, it syncs and orders the next ones.

    The schedule does not depend on timing. The stream stays at the prompts that were trained on,
    so a checkpoint holds nothing of this, and a resumed run samples those batches again.
    """

    def __init__(self, collector: Collector, stream: PromptStream, config: RolloutConfig) -> None:
        assert isinstance(collector.rollout, VLLMRollout)
        self._collector, self._rollout = collector, collector.rollout
        self._stream, self._config = stream, config
        self._batches: deque[_Batch] = deque()

    def collect(
        self, prompts: Sequence[Prompt], state: TrainerState, attempt: int = 0
    ) -> Experience:
        """`prompts` are those that the stream has just given."""
        began, step, end = time.perf_counter(), state.global_step, self._stream.position
        if not self._has_next(end, step):
            self._order([(prompts, end)], step)
        batch = self._batches.popleft()
        samples, episodes, release = batch.result.result()
        samples = self._rollout.adopt(samples, self._collector.sampling)
        self._refill(state)
        experience = self._collector.scored(samples, episodes, len(prompts), state, began)
        release()
        experience.metrics.update(staleness=float(step - batch.version), logprob_gap=batch.gap)
        return experience

    def _has_next(self, end: int, step: int) -> bool:
        """Not at the start, nor after a fault or a checkpoint has taken the run back."""
        if not self._batches:
            return False
        batch = self._batches[0]
        fresh = 0 <= step - batch.version <= self._config.max_staleness
        return batch.end == end and fresh

    def _refill(self, state: TrainerState) -> None:
        if self._batches:
            return
        config, stream, step = self._config, self._stream, state.global_step
        reach = min(config.max_staleness, state.max_steps - step - 1) // config.updates_per_rollout
        position, batches = stream.position, []
        try:
            for _ in range(reach):
                batches.append((stream.take(config.prompts_per_step), stream.position))
        except UserError:  # a bad row, which is reported at the step that reaches it
            pass
        finally:
            stream.position = position
        if batches:
            self._order(batches, step)

    def _order(self, batches: Sequence[tuple[Sequence[Prompt], int]], step: int) -> None:
        rollout, sampling = self._rollout, self._collector.sampling
        self._batches.clear()
        rollout.sync(step)
        # Only now do the trainer and the servers have the same weights, so a few tokens from each
        # server stand in for the batches in the check of the gap.
        tokens = min(_PROBE_TOKENS, sampling.max_new_tokens)
        short = replace(sampling, completions=_PROBE_COMPLETIONS, max_new_tokens=tokens)
        prompt = Segment(batches[0][0][0].segment.ids or [0])  # an environment may write it all
        seed = derive_seed(self._config.seed, "probe", step)
        rollout.generate([prompt] * len(self._config.vllm_url), short, seed)
        for prompts, end in batches:
            result = rollout.in_background(partial(self._sample, prompts, end))
            self._batches.append(_Batch(end, step, rollout.last_gap, result))

    def _sample(self, prompts: Sequence[Prompt], end: int) -> _Sampled:
        collector, seed = self._collector, derive_seed(self._config.seed, "ahead", end)
        samples, episodes = collector.sample(self._rollout.draws, prompts, collector.sampling, seed)
        # Rewards may read the environments' instances, which the next rollout would reset.
        release = collector.episodes.reserve(episodes) if collector.episodes else lambda: None
        return samples, episodes, release
