"""Remember how long each prompt's completions ran, so that the longest can start first."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rl_engine.llm.samples import Sample, Segment

_PROMPTS = 1 << 17  # about 20 MB, and 2 MB in a checkpoint


class LengthRecord:
    """The length of a group's longest completion, for the prompts that were sampled last.

    The order of the prompts decides which rows share a batch, and so how their logits are rounded.
    For a resumed run to equal an unbroken one, the record is therefore saved with it. A step's
    lengths count only once a later step is reached, since a step that fails is taken again.
    """

    def __init__(self) -> None:
        self._lengths: OrderedDict[int, int] = OrderedDict()  # by a prompt's hash, oldest first
        self._total = self._step = 0
        self._pending: list[tuple[int, int]] = []

    def reach(self, step: int) -> None:
        """Stand at the start of `step`. Forget what an earlier attempt at that step noted."""
        if step > self._step:
            for key, length in self._pending:
                self._add(key, length)
        self._step, self._pending = step, []

    def note(self, prompts: Sequence[Segment], samples: Sequence[Sample]) -> None:
        """Note a rollout of the current step, which has as many samples for each of its prompts."""
        size = len(samples) // len(prompts)
        for i, prompt in enumerate(prompts):
            longest = max(len(sample.logprobs) for sample in samples[i * size : (i + 1) * size])
            self._pending.append((_key(prompt), longest))

    def expected(self, prompts: Sequence[Segment]) -> list[float]:
        """Return each prompt's length. One that is new gets the mean of all that are known."""
        mean = self._total / max(len(self._lengths), 1)
        return [self._lengths.get(_key(prompt), mean) for prompt in prompts]

    def state_dict(self) -> dict[str, Any]:
        columns = {"prompts": list(self._lengths), "lengths": list(self._lengths.values())}
        return {name: torch.tensor(x, dtype=torch.int64) for name, x in columns.items()}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Load a saved record, or with None begin again."""
        pairs = (
            zip(state["prompts"].tolist(), state["lengths"].tolist(), strict=True) if state else ()
        )
        self._lengths, self._pending = OrderedDict(pairs), []
        self._total = sum(self._lengths.values())

    def _add(self, key: int, length: int) -> None:
        if (before := self._lengths.pop(key, None)) is not None:
            self._total -= before
            length = (before + length + 1) // 2  # The longest of one group is a noisy measure.
        self._lengths[key] = length
        self._total += length
        if len(self._lengths) > _PROMPTS:
            self._total -= self._lengths.popitem(last=False)[1]


def _key(prompt: Segment) -> int:
    images = prompt.media.key.encode() if prompt.media else b""
    digest = hashlib.blake2b(array("q", prompt.ids).tobytes() + images, digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
