"""Attention through the fused kernels behind torch's `scaled_dot_product_attention`.

Its FlashAttention takes all of a call's sequences at once. Where that cannot run (fp32, heads
over 256, older GPUs, ROCm), the memory-efficient kernel takes each run of equal sequences as one
batch: its variable-length form pads its buffers to the longest sequence, which is not linear in
the tokens.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_engine.ops.tree_attention.decomposition import LibraryCall
from rl_engine.ops.tree_attention.limits import sdpa_uses_flash
from rl_engine.ops.tree_attention.merging import Library
from rl_engine.ops.tree_attention.tree import Heads

aten = torch.ops.aten


def forward(heads: Heads, *rest: Any) -> None:
    _library(heads).forward(heads, *rest)


def backward(heads: Heads, *rest: Any) -> None:
    _library(heads).backward(heads, *rest)


def _library(heads: Heads) -> Library:
    if sdpa_uses_flash(heads.q) and sdpa_uses_flash(heads.v):
        return FLASH
    return EFFICIENT if torch.version.hip else EFFICIENT._replace(one_head_size=False)


def _flash_options(call: LibraryCall) -> dict[str, Any]:
    return {"scale": call.scale, "window_size_left": call.lookback, "window_size_right": -1}


def _flash(heads: Heads, call: LibraryCall) -> tuple[Tensor, Tensor]:
    out, log_sum, *_ = aten._flash_attention_forward.default(
        *heads[:3], *call.bounds, *call.longest, 0.0, call.causal, False, **_flash_options(call)
    )
    return out, log_sum


def _flash_backward(
    heads: Heads, call: LibraryCall, out: Tensor, log_sum: Tensor, d_out: Tensor
) -> Heads:
    seed = out.new_empty(2, dtype=torch.uint64)  # Only dropout would read it.
    operands = d_out, *heads[:3], out, log_sum, *call.bounds, *call.longest
    gradients = aten._flash_attention_backward.default(
        *operands, 0.0, call.causal, seed, seed, **_flash_options(call)
    )
    return Heads(*gradients)


def _batches(heads: Heads, call: LibraryCall, *per_query: Tensor) -> Iterator[list[Tensor]]:
    """q, k, v and `per_query` as `[B, length, Hq, ...]`, for each run of equal sequences."""
    group = heads.q.shape[1] // heads.k.shape[1]
    k, v = (x.repeat_interleave(group, 1) if group > 1 else x for x in (heads.k, heads.v))
    row = column = 0
    for (queries, keys), run in groupby(call.lengths):
        count = len(list(run))
        q, *others = (x.narrow(0, row, count * queries) for x in (heads.q, *per_query))
        parts = q, *(x.narrow(0, column, count * keys) for x in (k, v)), *others
        yield [x.unflatten(0, (count, -1)) for x in parts]
        row, column = row + count * queries, column + count * keys


def _joined(batches: tuple[Tensor, ...]) -> Tensor:
    rows = [x.flatten(0, 1) for x in batches]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def _efficient(heads: Heads, call: LibraryCall) -> tuple[Tensor, Tensor]:
    results = []
    for q, k, v in _batches(heads, call):
        # Its causal mask aligns top-left, which is the same: only square calls are causal.
        out, log_sum, *_ = aten._efficient_attention_forward.default(
            q, k, v, None, None, None, None, None, 0.0, int(call.causal), True, scale=call.scale
        )
        results.append((out, log_sum.narrow(2, 0, q.shape[1]).mT))
    out, log_sum = map(_joined, zip(*results, strict=True))
    return out, log_sum.T


def _efficient_backward(
    heads: Heads, call: LibraryCall, out: Tensor, log_sum: Tensor, d_out: Tensor
) -> Heads:
    seed, results = out.new_empty((), dtype=torch.int64), []
    for q, k, v, result, logs, upstream in _batches(heads, call, out, log_sum.T, d_out):
        # The CUDA kernel reads it in whole tiles of 32 queries.
        padding = 0 if torch.version.hip else -q.shape[1] % 32
        logs = pad(logs.mT, (0, padding), value=torch.inf)
        logs = logs.clone(memory_format=torch.contiguous_format)
        operands = upstream, q, k, v, None, result, None, None, q.shape[1], k.shape[1], logs
        gradients = aten._efficient_attention_backward.default(
            *operands, 0.0, seed, seed, int(call.causal), False, scale=call.scale
        )
        results.append(gradients[:3])
    d_q, *per_query_head = map(_joined, zip(*results, strict=True))
    d_k, d_v = (x.unflatten(1, (heads.k.shape[1], -1)) for x in per_query_head)
    return Heads(d_q, d_k.sum(2, dtype=out.dtype), d_v.sum(2, dtype=out.dtype))


FLASH = Library(_flash, _flash_backward)
EFFICIENT = Library(_efficient, _efficient_backward)
