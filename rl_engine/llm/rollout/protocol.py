"""What the training loop asks of a rollout engine: ids in; ids, log-probs and reasons out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rl_engine.llm.rollout.stop_strings import StopStrings
from rl_engine.llm.samples import Sample, Segment


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """All that shapes a draw. A model's own generation defaults never do."""

    completions: int
    max_new_tokens: int
    stop_ids: frozenset[int]
    stop_strings: StopStrings | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0


class Rollout(Protocol):
    def sync(self, weight_version: int) -> None:
        """Sample from the policy's current weights from now on, and mark samples as theirs."""

    def generate(self, prompts: Sequence[Segment], sampling: Sampling, seed: int) -> list[Sample]:
        """The completions of the first prompt, then those of the second, and so on.

        A completion that stops keeps its last token: the stop id, or the one that completes a stop
        string. Its log-probs are those at the temperature, before any filter. No random state is
        used but `seed`.
        """
