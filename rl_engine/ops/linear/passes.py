"""The passes of the linear ops: the head's products around any back end's row kernels."""

from typing import Any

import torch
from torch import Tensor

from rl_engine.ops import _checks as check
from rl_engine.ops import logprob, losses
from rl_engine.ops._opaque import opaque
from rl_engine.ops._rows import pick
from rl_engine.ops.linear.head import Chunk, Gradients, Head, Wanted, empty_gradients, logit_chunks
from rl_engine.ops.logprob.rows import RowStats, Targets, Transform, empty_stats
from rl_engine.ops.losses.row_index import RowIndex
from rl_engine.ops.losses.terms import Batch, Objective


def _allocate_stats(head: Head, targets: Targets, *_: Any) -> RowStats:
    return RowStats(*[x.zero_() for x in empty_stats(targets.tokens, check.result_dtype(*head))])


def _targets_of(chunk: Chunk, targets: Targets) -> Targets:
    return Targets(targets.tokens[chunk.rows], pick(targets.mask, chunk.rows))


def _reduce(
    backend: str, chunk: Chunk, targets: Targets, transform: Transform, stats: RowStats
) -> RowStats:
    """The chunk's row stats, which are also written to their place in `stats`."""
    part = empty_stats(targets.tokens, chunk.logits.dtype)
    logprob.kernels(backend).forward(chunk.logits, targets, transform, part)
    for whole, values in zip(stats, part, strict=True):
        whole[chunk.rows] = values
    return part


@opaque("linear_logprob_entropy", _allocate_stats)
def forward(backend: str, head: Head, targets: Targets, transform: Transform) -> tuple[Tensor, ...]:
    """One product: the row stats of every token."""
    stats = _allocate_stats(head, targets)
    for chunk in logit_chunks(head, targets.mask):
        _reduce(backend, chunk, _targets_of(chunk, targets), transform, stats)
    return stats


@opaque("linear_logprob_entropy_backward", lambda head, wanted, *_: empty_gradients(head, wanted))
def backward(
    backend: str,
    head: Head,
    wanted: Wanted,
    targets: Targets,
    transform: Transform,
    stats: RowStats,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> tuple[Tensor, ...]:
    """Three products: the logits again, then the head's gradients."""
    gradients = Gradients(head, wanted)
    if torch.compiler.is_compiling():
        # Were this product the same as the forward one, the compiler would keep all those logits.
        hidden = head.hidden.masked_fill(d_logprobs.isnan()[:, None], torch.nan)
        head = Head(hidden, head.weight, head.bias)
    for chunk in logit_chunks(head, targets.mask):
        part = RowStats(*[x[chunk.rows] for x in stats])
        upstream = d_logprobs[chunk.rows].contiguous(), d_entropy[chunk.rows].contiguous()
        logprob.kernels(backend).backward(
            chunk.logits, _targets_of(chunk, targets), transform, part, *upstream, chunk.logits
        )
        gradients.add(chunk, chunk.logits)
    return gradients.result()


def _allocate_fused(head: Head, wanted: Wanted, tokens: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *_allocate_stats(head, Targets(tokens, None))[:2], *empty_gradients(head, wanted)


@opaque("linear_policy_loss", _allocate_fused)
def fused(
    backend: str,
    head: Head,
    wanted: Wanted,
    tokens: Tensor,
    transform: Transform,
    batch: Batch,
    objective: Objective,
) -> tuple[Tensor, ...]:
    """Three products: log-probs, entropies, and the head's gradients of the summed loss."""
    targets = Targets(tokens, batch.mask)
    stats, gradients = _allocate_stats(head, targets), Gradients(head, wanted)
    if tokens.numel() == 0:
        return stats.logprobs, stats.entropy, *gradients.result()

    # A chunk cuts through rows, so whatever belongs to a row is given to its tokens first.
    rows = RowIndex(batch.offsets, batch.row_length, tokens)
    advantages = rows.spread(batch.advantages) if batch.row_advantages else batch.advantages
    share = None
    if objective.sequence_mean:
        kept = (
            torch.ones_like(advantages) if batch.mask is None else batch.mask.to(advantages.dtype)
        )
        share = rows.spread(1 / rows.sum(kept).clamp(min=1))
    by_token = Objective(*objective[:-1], sequence_mean=False)
    constants = batch.old_logprobs, advantages.contiguous(), *batch[2:6]

    for chunk in logit_chunks(head, batch.mask):
        part_targets = _targets_of(chunk, targets)
        part = _reduce(backend, chunk, part_targets, transform, stats)
        inputs: list[Any] = [pick(x, chunk.rows) for x in constants] + [None, 0, False]
        _, *upstream = losses.policy_terms(
            backend, part.logprobs, part.entropy, Batch(*inputs), by_token
        )
        if share is not None:
            upstream = [x * share[chunk.rows] for x in upstream]
        logprob.kernels(backend).backward(
            chunk.logits, part_targets, transform, part, *upstream, chunk.logits
        )
        gradients.add(chunk, chunk.logits)
    return stats.logprobs, stats.entropy, *gradients.result()
