"""The matrix products of a language model's head, one chunk of tokens at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import _checks as check
from rl_engine.ops._rows import Rows, chunks

# A chunk's logits fill about this much, but a chunk keeps enough rows for the products to run at
# full speed: each one reads the whole weight.
_CPU_CHUNK_BYTES, _CPU_MIN_ROWS = 64 << 20, 256
_GPU_CHUNK_BYTES, _GPU_MIN_ROWS = 1 << 30, 2048

# A 16-bit weight is widened this many elements at a time rather than copied whole.
_SLAB_ELEMENTS = 1 << 21


class Head(NamedTuple):
    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None  # [V]


class Wanted(NamedTuple):
    """Which gradients to form."""

    hidden: bool
    weight: bool
    bias: bool


def empty_gradients(head: Head, wanted: Wanted) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients in fp32 or wider, whatever the inputs are; an unwanted one has no elements."""
    dtype = check.result_dtype(*head)
    shapes = head.hidden.shape, head.weight.shape, head.weight.shape[:1]
    d_hidden, d_weight, d_bias = [
        head.hidden.new_empty(shape if want else (0,), dtype=dtype)
        for shape, want in zip(shapes, wanted, strict=True)
    ]
    return d_hidden, d_weight, d_bias


class Chunk(NamedTuple):
    rows: Rows
    hidden: Tensor
    logits: Tensor


def logit_chunks(head: Head, mask: Tensor | None) -> Iterator[Chunk]:
    """The logits of each chunk in turn, all in one buffer."""
    dtype, vocab = check.result_dtype(*head), head.weight.shape[0]
    budget, least = (
        (_CPU_CHUNK_BYTES, _CPU_MIN_ROWS)
        if head.hidden.is_cpu
        else (_GPU_CHUNK_BYTES, _GPU_MIN_ROWS)
    )
    buffer = None
    for rows in chunks(
        head.hidden.shape[0], max(least, budget // (4 * vocab)), mask, head.hidden.device
    ):
        hidden = head.hidden[rows].to(dtype)
        if mask is not None and not check.readable(mask):
            hidden = hidden.where(mask[rows, None], 0.0)  # 0 * NaN would spoil the weight gradient.
        if buffer is None or torch.compiler.is_compiling():
            buffer = hidden.new_empty(hidden.shape[0], vocab)
        logits = buffer[: hidden.shape[0]]
        for part, weight in _slabs(head.weight, dtype):
            _product(logits[:, part], hidden, weight.T, add=False)
        if head.bias is not None:
            logits.add_(head.bias)
        yield Chunk(rows, hidden, logits)


class Gradients:
    """Sums the head's gradients over chunks."""

    def __init__(self, head: Head, wanted: Wanted) -> None:
        self.head, self.wanted, self.started = head, wanted, False
        self.hidden, self.weight, self.bias = empty_gradients(head, wanted)
        self.hidden.zero_()
        self.bias.zero_()

    def add(self, chunk: Chunk, d_logits: Tensor) -> None:
        if self.wanted.hidden:
            d_hidden = chunk.hidden.new_empty(chunk.hidden.shape)
            for part, weight in _slabs(self.head.weight, d_logits.dtype):
                _product(d_hidden, d_logits[:, part], weight, add=part.start > 0)
            self.hidden[chunk.rows] = d_hidden
        if self.wanted.weight:
            _product(self.weight, d_logits.T, chunk.hidden, add=self.started)
        if self.wanted.bias:
            self.bias.add_(d_logits.sum(0))
        self.started = True

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        if not self.started:
            self.weight.zero_()
        return self.hidden, self.weight, self.bias


def _slabs(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    vocab = weight.shape[0]
    size = vocab if weight.dtype == dtype else max(1, _SLAB_ELEMENTS // weight.shape[1])
    for start in range(0, vocab, size):
        yield slice(start, start + size), weight[start : start + size].to(dtype)


def _product(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """`out = a @ b` or `out += a @ b`. Being in place, it is also out of autocast's reach."""
    if torch.compiler.is_compiling():
        with torch.autocast(out.device.type, enabled=False):
            out.copy_(out + a @ b if add else a @ b)
    elif add:
        out.addmm_(a, b)
    else:
        torch.mm(a, b, out=out)
