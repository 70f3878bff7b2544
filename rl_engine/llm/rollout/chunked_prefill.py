"""Attention for many new tokens that follow cached ones: a reply, or part of a long prefill."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model.attention_patch import Attend
from rl_engine.llm.rollout.kv_cache import slots_of
from rl_engine.ops.tree_attention.prefix import attention_after
from rl_engine.ops.upload import upload

# New tokens can attend one by one, as in decoding, or in tiles, which also compute a result for
# every cached token. Tiles are used while there are at most this many cached tokens for each new
# one. A GPU's tiles run on its matrix units, and its decoding kernel does not.
_CPU_TILED, _GPU_TILED = 2, 32
# A chunk of this many tokens is worth calls of its own, which waste neither.
_LONG = 128


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, with the runs of cache slots that they attend to."""

    ids: list[int]
    prompt: tuple[range, ...]
    """The slots that it shares with its group."""
    earlier: list[range]
    """The slots between those and `new`."""
    new: list[range]
    """The slots of `ids`."""
    shift: int
    """What the sequence's images add to `positions`, for the model."""
    states: tuple[int, int]
    """The recurrent state in the pool that it starts from, and the one that it leaves."""

    @property
    def positions(self) -> range:
        start = _size([*self.prompt, *self.earlier])
        return range(start, start + len(self.ids))


def chunk_attention(chunks: Sequence[Chunk], budget: int, device: torch.device) -> Attend:
    """Make the attention of the chunks' queries over a layer's cache, which has their keys.

    It takes the memory of a few passes of `budget` tokens, however many are cached.
    """
    prompts = {chunk.prompt for chunk in chunks}
    cached = sum(map(_size, prompts)) + sum(_size(chunk.earlier) for chunk in chunks)
    new = sum(len(chunk.ids) for chunk in chunks)
    if len(chunks) == 1 and cached > new >= _LONG:
        return _after_prefix(chunks[0], budget, device)
    if cached <= min(new * (_CPU_TILED if device.type == "cpu" else _GPU_TILED), 2 * budget):
        return _in_tiles(chunks, device)
    if len(chunks) == 1 or all(len(chunk.ids) < _LONG for chunk in chunks):
        return _one_by_one(chunks, device)

    parts: list[list[Chunk]] = []
    for is_long, alike in groupby(chunks, lambda chunk: len(chunk.ids) >= _LONG):
        neighbours = list(alike)
        parts += [[chunk] for chunk in neighbours] if is_long else [neighbours]
    sizes = [sum(len(chunk.ids) for chunk in part) for part in parts]
    each = [chunk_attention(part, budget, device) for part in parts]

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        pairs = zip(each, q.split(sizes), strict=True)
        return torch.cat([attention(own, k, v, **scoring) for attention, own in pairs])

    return attend


def _after_prefix(chunk: Chunk, budget: int, device: torch.device) -> Attend:
    """Attend with no queries for the cached tokens. With many, take a few key heads at a time."""
    cached, new = slots_of([*chunk.prompt, *chunk.earlier], device), slots_of(chunk.new, device)
    offsets, parents = torch.tensor([0, len(new)]), torch.tensor([-1])

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        seen = cached[-(scoring["window"] or len(cached)) :]
        heads, results = max(k.shape[1] * 2 * budget // len(seen), 1), list[Tensor]()
        queries = q.split(heads * q.shape[1] // k.shape[1], 1)
        sinks = scoring["sinks"].split([x.shape[1] for x in queries]) if "sinks" in scoring else ()
        for own, *layer in zip(queries, k.split(heads, 1), v.split(heads, 1), strict=True):
            if sinks:
                scoring["sinks"] = sinks[len(results)]
            prefix = layer[0].index_select(0, seen), layer[1].index_select(0, seen)
            keys, values = (x.index_select(0, new) for x in layer)
            results.append(attention_after(prefix, own, keys, values, offsets, parents, **scoring))
        return torch.cat(results, 1)

    return attend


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
