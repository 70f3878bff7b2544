"""Asynchronous mode: servers sample the next rollouts while the trainer updates on this one."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Prompt, PromptStream
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rollout.protocol import Rollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample, Segment
from rl_engine.llm.turns.episodes import Episode, EpisodeRunner
from rl_engine.runs.seeds import derive_seed

if TYPE_CHECKING:
    from rl_engine.llm.vllm.rollout import VLLMRollout

_PROBE_TOKENS, _PROBE_COMPLETIONS = 16, 4

_Sampled = tuple[list[Sample], list[Episode], Callable[[], None]]


class Prefetched(NamedTuple):
    """A rollout that is ready to be scored."""

    samples: list[Sample]
    episodes: list[Episode]
    release: Callable[[], None]
    """Frees the episodes' environments. Call it once the rewards have read them."""
    metrics: dict[str, float]


class _Batch(NamedTuple):
    end: int
    """The stream's position after its prompts."""
    version: int
    gap: float
    result: Future[_Sampled]


class Prefetcher:
    """Keeps a queue of rollouts. When the last is taken, it syncs the weights and orders more.

    The schedule does not depend on timing. The stream stays at the prompts that were trained on,
    so a checkpoint holds nothing of this, and a resumed run samples those batches again.
    """

    def __init__(
        self,
        rollout: Rollout,
        sampling: SamplingParams,
        sample: Callable[..., tuple[list[Sample], list[Episode]]],
        episodes: EpisodeRunner | None,
        config: RolloutConfig,
    ) -> None:
        self._rollout, self._sampling = cast("VLLMRollout", rollout), sampling
        self._sample_with, self._episodes, self._config = sample, episodes, config
        self._batches: deque[_Batch] = deque()

    def take(
        self, prompts: Sequence[Prompt], state: TrainerState, stream: PromptStream
    ) -> Prefetched:
        """Return the rollout of `prompts`, which `stream` has just given."""
        step, end = state.global_step, stream.position
        if not self._has_next(end, step):
            self._order([(prompts, end)], step)
        batch = self._batches.popleft()
        samples, episodes, release = batch.result.result()
        samples = self._rollout.adopt(samples, self._sampling)
        self._refill(state, stream)
        metrics = {"staleness": float(step - batch.version), "logprob_gap": batch.gap}
        return Prefetched(samples, episodes, release, metrics)

    def _has_next(self, end: int, step: int) -> bool:
        """Whether the queue's next batch is this step's. After a fault it may not be."""
        if not self._batches:
            return False
        batch = self._batches[0]
        fresh = 0 <= step - batch.version <= self._config.max_staleness
        return batch.end == end and fresh

    def _refill(self, state: TrainerState, stream: PromptStream) -> None:
        if self._batches:
            return
        config, step = self._config, state.global_step
        reach = min(config.max_staleness, state.max_steps - step - 1) // config.updates_per_rollout
        position, batches = stream.position, []
        try:
            for _ in range(reach):
                batches.append((stream.take(config.prompts_per_step), stream.position))
        except UserError:  # A bad row is reported at the step that reaches it.
            pass
        finally:
            stream.position = position
        if batches:
            self._order(batches, step)

    def _order(self, batches: Sequence[tuple[Sequence[Prompt], int]], step: int) -> None:
        rollout, sampling = self._rollout, self._sampling
        self._batches.clear()
        rollout.sync(step)
        # Only now do the trainer and the servers have the same weights, so a few tokens from each
        # server stand in for the batches in the check of the gap.
        tokens = min(_PROBE_TOKENS, sampling.max_new_tokens)
        short = replace(sampling, completions=_PROBE_COMPLETIONS, max_new_tokens=tokens)
        prompt = Segment(batches[0][0][0].segment.ids or [0])  # An environment may write it all.
        seed = derive_seed(self._config.seed, "probe", step)
        rollout.generate([prompt] * len(self._config.vllm_url), short, seed)
        for prompts, end in batches:
            result = rollout.in_background(partial(self._sample, prompts, end))
            self._batches.append(_Batch(end, step, rollout.last_gap, result))

    def _sample(self, prompts: Sequence[Prompt], end: int) -> _Sampled:
        seed = derive_seed(self._config.seed, "ahead", end)
        samples, episodes = self._sample_with(self._rollout.draws, prompts, self._sampling, seed)
        # Rewards may read the environments' instances, which the next rollout would reset.
        release = self._episodes.reserve(episodes) if self._episodes else lambda: None
        return samples, episodes, release
