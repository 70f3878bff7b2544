"""The matrix products of a language model's head, one chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.support import constant_when_traced
from rl_engine.ops import checks as check
from rl_engine.ops.chunking import Rows, chunks
from rl_engine.ops.cpu_products import is_native
from rl_engine.ops.product import has_widening_products, product

# A chunk's logits fill about this much, but a chunk keeps enough rows for the products to run at
# full speed: each one reads the whole weight.
_CPU_CHUNK_BYTES, _CPU_MIN_ROWS = 80 << 20, 256
_GPU_CHUNK_BYTES, _GPU_MIN_ROWS = 2 << 30, 1024
_GPU_SHARE = 32  # On a smaller GPU, they fill this fraction of its memory.

# For a BLAS, a 16-bit weight is widened this many elements at a time rather than copied whole.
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


class Chunk(NamedTuple):
    rows: Rows
    hidden: Tensor
    logits: Tensor  # wider than the vocabulary, with -inf in the columns beyond


def empty_gradients(head: Head, wanted: Wanted) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the head's gradients in fp32 or wider. An unwanted one has no elements."""
    dtype = check.result_dtype(*head)
    shapes = head.hidden.shape, head.weight.shape, head.weight.shape[:1]
    d_hidden, d_weight, d_bias = [
        head.hidden.new_empty(shape if want else (0,), dtype=dtype)
        for shape, want in zip(shapes, wanted, strict=True)
    ]
    return d_hidden, d_weight, d_bias


class Products:
    """One pass over a head: each chunk's logits, and then the gradients from that chunk."""

    def __init__(self, head: Head, wanted: Wanted) -> None:
        self.head, self.wanted, self.vocab = head, wanted, head.weight.shape[0]
        self.wide = self.operand = check.result_dtype(*head)
        self.weight = head.weight
        if self.wide == torch.float32 and has_widening_products(
            head.hidden.device, head.hidden.dtype
        ):
            self.operand, self.weight = head.hidden.dtype, head.weight.to(head.hidden.dtype)
        self.d_hidden, self.d_weight, self.d_bias = empty_gradients(head, wanted)
        # Our CPU kernel reads the weight in any dtype.
        self.reads_any_weight = is_native(self.d_hidden, self.weight, self.d_hidden)
        self.d_hidden.zero_()
        self.d_bias.zero_()
        self.started = False
        self.unit: Tensor | None = None  # what 1 stands for in fp16 gradients, and in `d_weight`

    def chunks(self, mask: Tensor | None, spare: int = 0) -> Iterator[Chunk]:
        """Yields each chunk's logits in one reused buffer, with at least `spare` columns of
        -inf."""
        hidden, vocab = self.head.hidden, self.vocab
        size = chunk_rows(vocab, None if hidden.is_cpu else _memory_of(hidden.device))
        buffer = None
        for rows in chunks(hidden.shape[0], size, mask, hidden.device):
            x = hidden[rows].to(self.operand)
            if mask is not None and not check.readable(mask):
                x = x.where(mask[rows, None], 0.0)  # 0 * NaN would spoil the weight's gradient.
            if buffer is None or torch.compiler.is_compiling():
                buffer = x.new_empty(x.shape[0], _pitch(vocab + spare, x), dtype=self.wide)
            logits = buffer[: x.shape[0]]
            # Products of bf16 values are exact in fp32, so the faster instructions lose nothing.
            narrow = self.reads_any_weight and hidden.dtype == self.weight.dtype == torch.bfloat16
            left = hidden[rows] if narrow and is_native(hidden, self.weight, logits) else x
            for part, weight in self._slabs():
                _product(logits[:, part], left, weight.T, add=False)
            if self.head.bias is not None:
                logits[:, :vocab].add_(self.head.bias)
            if logits.shape[1] > vocab:
                logits[:, vocab:] = -torch.inf
            yield Chunk(rows, x, logits)

    def add_gradients(
        self,
        chunk: Chunk,
        row_backward: Callable[[Tensor, Tensor, Tensor], None],
        d_logprobs: Tensor,
        d_entropy: Tensor,
        gain: float,
    ) -> None:
        """Adds the chunk's share to the head's gradients.

        `row_backward(d_logprobs, d_entropy, out)` writes the gradient of the chunk's logits.
        """
        if self.operand == torch.float16:
            unit = self._rescale(d_logprobs, d_entropy, gain)
            d_logprobs, d_entropy = d_logprobs / unit, d_entropy / unit
        d_logits = chunk.logits
        if self.operand != self.wide:
            d_logits = torch.empty_like(d_logits, dtype=self.operand)
        row_backward(d_logprobs.contiguous(), d_entropy.contiguous(), d_logits)
        d_logits = d_logits[:, : self.vocab]

        if self.wanted.hidden:
            d_hidden = torch.empty_like(
                chunk.hidden, dtype=self.wide, memory_format=torch.contiguous_format
            )
            for part, weight in self._slabs():
                _product(d_hidden, d_logits[:, part], weight, add=part.start > 0)
            self.d_hidden[chunk.rows] = d_hidden if self.unit is None else d_hidden * self.unit
        if self.wanted.weight:
            _product(self.d_weight, d_logits.T, chunk.hidden, add=self.started)
        if self.wanted.bias:
            d_bias = d_logits.sum(0, dtype=self.wide)
            self.d_bias.add_(d_bias if self.unit is None else d_bias * self.unit)
        self.started = True

    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        if not self.started:
            self.d_weight.zero_()
        elif self.unit is not None:
            self.d_weight.mul_(self.unit)
        return self.d_hidden, self.d_weight, self.d_bias

    def _rescale(self, d_logprobs: Tensor, d_entropy: Tensor, gain: float) -> Tensor:
        """Puts the largest gradient so far near the top of fp16, so that small ones survive."""
        largest = (d_logprobs.abs() + 16 * d_entropy.abs()).nan_to_num(0.0).amax() * gain
        unit = (largest * 2.0**-15).clamp(min=1e-30)
        if self.unit is not None:
            unit = unit.maximum(self.unit)
            self.d_weight.mul_(self.unit / unit)
        self.unit = unit
        return unit

    def _slabs(self) -> Iterator[tuple[slice, Tensor]]:
        weight, vocab = self.weight, self.vocab
        if self.reads_any_weight or weight.dtype == self.operand:
            yield slice(0, vocab), weight
            return
        size = max(1, _SLAB_ELEMENTS // weight.shape[1])
        for start in range(0, vocab, size):
            part = slice(start, min(start + size, vocab))
            yield part, weight[part].to(self.operand)


def chunk_rows(vocab: int, gpu_memory: float | None) -> int:
    """Return the most tokens in a chunk, on a GPU of this size or else on the CPU."""
    if gpu_memory is None:
        return max(_CPU_MIN_ROWS, _CPU_CHUNK_BYTES // (4 * vocab))
    return max(_GPU_MIN_ROWS, min(_GPU_CHUNK_BYTES, int(gpu_memory) // _GPU_SHARE) // (4 * vocab))


def _pitch(vocab: int, like: Tensor) -> int:
    """The stride between rows of logits, rounded up for alignment.

    On the CPU it is never a power of two, at which the rows would share cache sets and cost the
    products a fifth of their speed.
    """
    if torch.compiler.is_compiling():
        return vocab
    pitch = (vocab + 31) // 32 * 32
    return pitch + 32 if like.is_cpu and pitch % 256 == 0 else pitch


def _product(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """`out = a @ b` or `out += a @ b`, out of autocast's reach."""
    if not torch.compiler.is_compiling():
        product(a, b, out, add=add)
        return
    widen: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    with torch.autocast(out.device.type, enabled=False):
        result = torch.mm(a, b, **widen)
    out.copy_(out + result if add else result)


@constant_when_traced
def _memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
