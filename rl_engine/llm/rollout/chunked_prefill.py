"""Attention for many new tokens that follow cached ones: a reply, or part of a long prefill."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model.attention_patch import Attend
from rl_engine.ops.upload import upload

# New tokens can attend one by one, as in decoding, or in tiles, which also compute a result for
# every cached token. Tiles are used while there are at most this many cached tokens for each new
# one. A GPU's tiles run on its matrix units, and its decoding kernel does not.
_CPU_TILED, _GPU_TILED = 2, 32


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, with the runs of cache slots that they attend to."""

    ids: list[int]
    prompt: tuple[range, ...]
    """The slots that it shares with its group."""
    earlier: list[range]
    """The slots between those and `new`."""
    new: list[range]
    """The slots of `ids`."""

    @property
    def positions(self) -> range:
        start = _size([*self.prompt, *self.earlier])
        return range(start, start + len(self.ids))


def slots_of(runs: Sequence[range], device: torch.device) -> Tensor:
    """Return all the numbers in `runs`, on `device`."""
    return upload(torch.cat([torch.arange(run.start, run.stop) for run in runs]), device)


def chunk_attention(chunks: Sequence[Chunk], device: torch.device) -> Attend:
    """Make the attention of the chunks' queries over a layer's cache, which has their keys."""
    prompts = {chunk.prompt for chunk in chunks}
    cached = sum(map(_size, prompts)) + sum(_size(chunk.earlier) for chunk in chunks)
    new = sum(len(chunk.ids) for chunk in chunks)
    if cached <= new * (_CPU_TILED if device.type == "cpu" else _GPU_TILED):
        return _in_tiles(chunks, device)
    return _one_by_one(chunks, device)


def _in_tiles(chunks: Sequence[Chunk], device: torch.device) -> Attend:
    """Gather the keys into a tree, in which the cached tokens have zeros for queries."""
    prompts = [*dict.fromkeys(chunk.prompt for chunk in chunks if chunk.prompt)]
    segments = [*prompts, *(chunk.earlier + chunk.new for chunk in chunks)]
    above = [prompts.index(chunk.prompt) if chunk.prompt else -1 for chunk in chunks]
    ends = [*accumulate(map(_size, segments))]
    offsets, parents = torch.tensor([0, *ends]), torch.tensor([-1] * len(prompts) + above)
    seen = slots_of([*chain(*segments)], device)
    own = zip(chunks, ends[len(prompts) :], strict=True)
    places = slots_of([range(end - len(chunk.ids), end) for chunk, end in own], device)

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        q = q.new_zeros(len(seen), *q.shape[1:]).index_copy_(0, places, q)
        k, v = k.index_select(0, seen), v.index_select(0, seen)
        return ops.attention(q, k, v, offsets, parents=parents, **scoring).index_select(0, places)

    return attend


def _one_by_one(chunks: Sequence[Chunk], device: torch.device) -> Attend:
    """Give each token the spans that it would have in decoding."""
    paths = [[*chunk.prompt, *chunk.earlier, *chunk.new] for chunk in chunks]
    width, parts = max(map(len, paths)), []
    for chunk, path in zip(chunks, paths, strict=True):
        runs = [(run.start, len(run)) for run in path] + [(0, 0)] * (width - len(path))
        starts, lengths = torch.tensor(runs).T
        seen = torch.arange(chunk.positions.start, chunk.positions.stop)[:, None] + 1
        ends = starts + (seen - (lengths.cumsum(0) - lengths)).clamp(min=0).minimum(lengths)
        parts.append(torch.stack([starts.expand_as(ends), ends], 2))
    return partial(ops.decode_attention, spans=upload(torch.cat(parts), device))


def _size(runs: Sequence[range]) -> int:
    return sum(map(len, runs))
