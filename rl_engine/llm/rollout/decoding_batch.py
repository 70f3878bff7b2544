"""The tensors that a decoding step reads and writes, so that steps can follow without Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine.llm.rollout.kv_cache import MAX_RUNS
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.rollout.scheduler import Row
from rl_engine.ops.sampling import sample_into, uniform_dtype
from rl_engine.ops.upload import upload

MAX_SPANS = 2 * MAX_RUNS


class Place(NamedTuple):
    """Where the next token that a row runs lies, in its sequence and in the cache."""

    position: int
    slot: int
    room: int
    """The slots from `slot` to the end of its run."""
    bounds: list[int]
    """The start and the end of each run that it attends to. The run that grows comes last."""

    @classmethod
    def of(cls, row: Row) -> "Place":
        place, bounds = row.cached, list[int]()
        for run in row.prompt.runs:
            bounds += run.start, run.stop
        for run in row.own.runs:
            if place < len(run):
                break
            bounds += run.start, run.stop
            place -= len(run)
        slot = run[place]
        bounds += run.start, slot + 1
        return cls(row.prompt.size + row.prompt.shift + row.cached, slot, run.stop - slot, bounds)


class Drawn(NamedTuple):
    """A burst's tokens and log-probs, on their way to the host."""

    record: Tensor
    size: int
    rows: int
    copied: Any
    """On a GPU, the event that follows the copy."""

    def lists(self) -> tuple[list[list[int]], list[list[float]]]:
        """Wait for this burst, but for no later one, and return each row's tokens and log-probs."""
        if self.copied is not None:
            self.copied.synchronize()
        record = self.record.numpy()
        logprobs = record.view(np.float32)[:, 2 * self.size :]
        return record[:, : self.rows].T.tolist(), logprobs[:, : self.rows].T.tolist()


class DecodingBatch:
    """The state of up to `size` rows, at fixed addresses. Each input of a step is contiguous.

    The other rows are padding. They stay at position 0, write to slot 0, attend to nothing and have
    no recurrent state.

    Attributes:
        state: all that a step changes, but for the cache and its own line of the record.
        ids, positions: `[1, size]`, of the tokens that the next step runs.
        slots: `[size]`, where their keys and values go.
        spans: `[size, spans, 2]`, as `ops.decode_attention` takes them.
        state_slots: `[size]`, their places in the pool of recurrent states, or -1.

    Args:
        burst: the most steps between `begin` and `drawn`.
    """

    def __init__(self, size: int, spans: int, burst: int, device: torch.device) -> None:
        self.size, self._rows = size, 0
        # The tokens and the bits of their log-probs lie side by side, so that one copy records
        # both. The counters do too, so that one sum advances them all.
        drawn, counters = size + (size + 1) // 2, size * (2 + 2 * spans) + 1
        self._whole = torch.zeros(drawn + 2 * counters, dtype=torch.int64, device=device)
        self.state = self._whole[: drawn + counters]
        self._drawn, self._counters, self._increments = self._whole.split(
            [drawn, counters, counters]
        )
        self._tokens, self._drawn = self._drawn[:size], self._drawn[None]
        self._logprobs = self._drawn[0, size:].view(torch.float32)[:size]
        positions, self.slots, bounds, self._step = self._counters.split(
            [size, size, 2 * spans * size, 1]
        )
        self.ids, self.positions = self._tokens[None], positions[None]
        self.spans = bounds.view(size, spans, 2)
        self.state_slots = torch.full((size,), -1, device=device)
        self._record = self._whole.new_zeros(burst, drawn)
        self._uniforms = torch.zeros(burst, size, dtype=uniform_dtype(device), device=device)

    def load(self, places: Sequence[Place], tokens: Sequence[int] | Tensor) -> None:
        """Fill the first R rows. `tokens` `[R]` are those to run at these places."""
        size, rows, width = self.size, len(places), 2 * self.spans.shape[1]
        whole = np.zeros(len(self._whole), np.int64)
        counters, increments = whole[self._drawn.numel() :].reshape(2, -1)
        positions, slots, _, bounds = zip(*places, strict=True)
        counters[:rows], counters[size : size + rows] = positions, slots
        # The empty spans come before the last, so that every row grows in the same column.
        padded = (own[:-2] + [0] * (width - len(own)) + own[-2:] for own in bounds)
        spans = slice(2 * size, 2 * size + rows * width)
        counters[spans] = [*chain.from_iterable(padded)]
        increments[:rows] = increments[size : size + rows] = increments[-1] = 1
        increments[spans][width - 1 :: width] = 1
        if not isinstance(tokens, Tensor):
            whole[:rows] = tokens
        self._whole.copy_(upload(torch.from_numpy(whole), self._whole.device))
        if isinstance(tokens, Tensor):
            self._tokens[:rows] = tokens
        self._rows = rows

    def load_states(self, slots: Tensor) -> None:
        """Give the first R rows these places `[R]` in the pool of recurrent states."""
        self.state_slots.fill_(-1)[: len(slots)] = slots

    def newest(self, rows: Tensor) -> Tensor:
        """Return the tokens that these rows draw last in the steps that have been launched."""
        return self._tokens.index_select(0, rows)

    @contextmanager
    def without_states(self) -> Iterator[None]:
        """Leave the recurrent states alone during the block, so that a step can be repeated."""
        slots = self.state_slots.clone()
        self.state_slots.fill_(-1)
        try:
            yield
        finally:
            self.state_slots.copy_(slots)

    def stop_states(self, stop_ids: Tensor) -> None:
        """Keep the state of each row that has just drawn one of `stop_ids`, for its next turn.

        The row runs on until the host has seen that token, and a state could not be taken back.
        """
        self.state_slots.masked_fill_((self._tokens[:, None] == stop_ids).any(1), -1)

    def begin(self, uniforms: Tensor | None) -> None:
        """Begin a burst with its random numbers `[steps, R]`, or with none if it is greedy."""
        self._step.zero_()
        if uniforms is not None:
            self._uniforms[: len(uniforms), : self._rows] = uniforms

    def advance(self, logits: Tensor, sampling: SamplingParams) -> None:
        """End a step: draw from `logits` `[size, V]`, record the draws and move every row on."""
        uniforms = self._uniforms.index_select(0, self._step)[0]
        sample_into(self._tokens, self._logprobs, logits, uniforms, **sampling.filters)
        self._record.index_copy_(0, self._step, self._drawn)
        self._counters.add_(self._increments)

    def drawn(self, steps: int) -> Drawn:
        """Start to copy the burst's draws to the host. The next burst may begin at once."""
        device, on_gpu = self._record.device, self._record.is_cuda
        record = self._record[:steps].to("cpu", non_blocking=on_gpu, copy=True)
        copied = torch.cuda.current_stream(device).record_event() if on_gpu else None
        return Drawn(record, self.size, self._rows, copied)
