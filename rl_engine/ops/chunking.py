"""Walks rows a chunk at a time, so that temporaries stay small and hidden rows are skipped."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rl_engine.ops.checks import readable

Rows = slice | Tensor


def chunks(count: int, size: int, mask: Tensor | None, device: torch.device) -> Iterator[Rows]:
    """Splits `count` rows into even chunks of at most `size`.

    Rows that the flat `mask` hides are left out where the mask can be read without a stall.
    """
    kept = None
    if mask is not None and readable(mask) and not mask.all():
        kept = mask.nonzero().squeeze(1)
        count = kept.shape[0]
    if count == 0:
        return
    pieces = (count + size - 1) // size
    size = (count + pieces - 1) // pieces
    for piece in range(pieces):
        start, stop = piece * size, count if piece == pieces - 1 else (piece + 1) * size
        if torch.compiler.is_compiling():  # A slice would tie the trace to this very count.
            yield torch.arange(start, stop, device=device)
        else:
            yield slice(start, stop) if kept is None else kept[start:stop]


def elementwise_chunks(x: Tensor, mask: Tensor | None = None) -> Iterator[Rows]:
    """Chunks of the rows of `x` `[..., V]`, sized for a chain of elementwise ops."""
    if torch.compiler.is_compiling():  # The compiler fuses the chain, so nothing large is made.
        return iter([slice(None)])
    elements = 1 << 19 if x.is_cpu else 1 << 25
    return chunks(x.shape[:-1].numel(), max(1, elements // x.shape[-1]), mask, x.device)


def take(x: Tensor, rows: Rows) -> Tensor:
    """`x.reshape(-1, V)[rows]`, copying no more than those rows."""
    if x.ndim <= 2 or x.is_contiguous() or torch.compiler.is_compiling():
        return x.reshape(-1, x.shape[-1])[rows]
    flat = torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
    index = []
    for size in reversed(x.shape[:-1]):
        index.append(flat % size)
        flat = flat // size
    return x[tuple(reversed(index))]


def pick(x: Tensor | None, rows: Rows) -> Tensor | None:
    return None if x is None else x[rows]
