"""The passes of the linear ops: the head's products around any back end's row kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops import logprob, losses
from rl_engine.ops.chunking import pick
from rl_engine.ops.dispatch import opaque
from rl_engine.ops.linear.head import Chunk, Head, Products, Wanted, empty_gradients
from rl_engine.ops.logprob.rows import LogitTransform, RowStats, TokenTargets, empty_stats
from rl_engine.ops.losses.terms import LossBatch, LossOptions, RowIndex


def _allocate_stats(head: Head, targets: TokenTargets, *_: Any) -> RowStats:
    return RowStats(*[x.zero_() for x in empty_stats(targets.tokens, check.result_dtype(*head))])


def _targets_of(chunk: Chunk, targets: TokenTargets, vocab: int) -> TokenTargets:
    tokens = targets.tokens[chunk.rows]
    if not check.readable(tokens):  # A bad id must not pass for one of the padding columns.
        tokens = tokens.where(tokens < vocab, -1)
    return TokenTargets(tokens, pick(targets.mask, chunk.rows))


def _reduce(
    backend: str, chunk: Chunk, targets: TokenTargets, transform: LogitTransform, stats: RowStats
) -> RowStats:
    """The chunk's row stats, which are also written to their place in `stats`."""
    part = empty_stats(targets.tokens, chunk.logits.dtype)
    logprob.kernels(backend).forward(chunk.logits, targets, transform, part)
    for whole, values in zip(stats, part, strict=True):
        whole[chunk.rows] = values
    return part


@opaque("linear_logprob_entropy", _allocate_stats)
def forward(
    backend: str, head: Head, targets: TokenTargets, transform: LogitTransform, spare: int
) -> tuple[Tensor, ...]:
    """Computes each token's row stats in one matrix product.

    The `spare` ids after the vocabulary count as forbidden tokens.
    """
    stats, products = _allocate_stats(head, targets), Products(head, Wanted(False, False, False))
    ids = products.vocab + spare
    for chunk in products.chunks(targets.mask, spare):
        _reduce(backend, chunk, _targets_of(chunk, targets, ids), transform, stats)
    return stats


@opaque("linear_logprob_entropy_backward", lambda head, wanted, *_: empty_gradients(head, wanted))
def backward(
    backend: str,
    head: Head,
    wanted: Wanted,
    targets: TokenTargets,
    transform: LogitTransform,
    stats: RowStats,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    spare: int,
) -> tuple[Tensor, ...]:
    """Computes the logits again and then the head's gradients, in three matrix products."""
    if torch.compiler.is_compiling():
        # Were this product the same as the forward one, the compiler would keep all those logits.
        hidden = head.hidden.masked_fill(d_logprobs.isnan()[:, None], torch.nan)
        head = Head(hidden, head.weight, head.bias)
    products = Products(head, wanted)
    for chunk in products.chunks(targets.mask, spare):
        part = RowStats(*[x[chunk.rows] for x in stats])
        saved = chunk.logits, _targets_of(chunk, targets, products.vocab + spare), transform, part
        upstream = d_logprobs[chunk.rows], d_entropy[chunk.rows]
        row_backward = partial(logprob.kernels(backend).backward, *saved)
        products.add_gradients(chunk, row_backward, *upstream, transform.slope)
    return products.gradients()


def _allocate_fused(head: Head, wanted: Wanted, tokens: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *_allocate_stats(head, TokenTargets(tokens, None))[:2], *empty_gradients(head, wanted)


@opaque("linear_policy_loss", _allocate_fused)
def fused(
    backend: str,
    head: Head,
    wanted: Wanted,
    tokens: Tensor,
    transform: LogitTransform,
    batch: LossBatch,
    objective: LossOptions,
) -> tuple[Tensor, ...]:
    """Computes log-probs, entropies and the head's gradients of the summed loss, in three matrix
    products."""
    targets = TokenTargets(tokens, batch.mask)
    stats, products = _allocate_stats(head, targets), Products(head, wanted)
    if tokens.numel() == 0:
        return stats.logprobs, stats.entropy, *products.gradients()

    # A chunk cuts through rows, so whatever belongs to a row is given to its tokens first.
    rows = RowIndex(batch.offsets, batch.row_length, tokens)
    advantages = rows.spread(batch.advantages) if batch.row_advantages else batch.advantages
    share = None
    if objective.sequence_mean:
        kept = (
            torch.ones_like(advantages) if batch.mask is None else batch.mask.to(advantages.dtype)
        )
        share = rows.spread(1 / rows.sum(kept).clamp(min=1))
    by_token = LossOptions(*objective[:-1], sequence_mean=False)
    constants = batch.old_logprobs, advantages.contiguous(), *batch[2:6]

    for chunk in products.chunks(batch.mask):
        part_targets = _targets_of(chunk, targets, products.vocab)
        part = _reduce(backend, chunk, part_targets, transform, stats)
        inputs: list[Any] = [pick(x, chunk.rows) for x in constants] + [None, 0, False]
        _, *upstream = losses.policy_terms(
            backend, part.logprobs, part.entropy, LossBatch(*inputs), by_token
        )
        if share is not None:
            upstream = [x * share[chunk.rows] for x in upstream]
        saved = chunk.logits, part_targets, transform, part
        row_backward = partial(logprob.kernels(backend).backward, *saved)
        products.add_gradients(chunk, row_backward, upstream[0], upstream[1], transform.slope)
    return stats.logprobs, stats.entropy, *products.gradients()
