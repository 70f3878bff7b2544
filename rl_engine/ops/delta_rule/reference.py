"""Both recurrences in PyTorch, a chunk of tokens at a time (Yang, Kautz and Hatamizadeh, 2024).

In a chunk that starts from the state S, let D[i, j] be the decay after token j up to token i, a[i]
the decay from the start up to i, and e[j] the decay after j up to the end. What the tokens write is
U = V in linear attention. In the delta rule it is U = beta W, where

    (I + tril(D * K K^T, -1) beta) W = V - a K S.

Then out = a Q S + (D * Q K^T) U, and the next state is a[-1] S + (e K)^T U. All that does not
depend on S is computed for a whole stage at once, which leaves four launches for each wave.
"""

import math

import torch
from torch import Tensor

from rl_engine.ops.checks import result_dtype
from rl_engine.ops.delta_rule.call import NORM_EPS, Gradients, Operands, Settings
from rl_engine.ops.delta_rule.stages import Cut, Stage
from rl_engine.ops.delta_rule.sweep import Sweep, add_rows

CHUNK = 64
# Roughly the elements of a stage's states and operands. Its temporaries are a few times that.
CPU_STAGE, GPU_STAGE = 1 << 21, 1 << 25


def _cut(x: Operands) -> Cut:
    (heads, values), keys = x.v.shape[1:], x.k.shape[2]
    each = heads * (keys * values + CHUNK * (keys + values + CHUNK))
    return Cut(CHUNK, max(2, (CPU_STAGE if x.v.is_cpu else GPU_STAGE) // each), one_wave=False)


class _Chunks:
    """A stage's chunks, padded with zeros. Tensors are `[chunks, heads, tokens, ...]`."""

    def __init__(self, x: Operands, settings: Settings, stage: Stage) -> None:
        self.x, self.settings, self.stage = x, settings, stage
        self.dtype, self.width = result_dtype(*x), max(stage.lengths)
        self.padded = min(stage.lengths) < self.width
        self.group = x.v.shape[1] // x.k.shape[1]

        self.k, self.k_factor = self._unit(self._take(x.k))
        g = self._take(x.g[..., None])
        # Each exponent is summed by itself. A difference of running sums would lose the weak decays
        # that follow a strong one, and be NaN after -inf.
        self.decay = _exp(g.expand(-1, -1, -1, self.width).tril(-1).cumsum(2)).tril_()
        self.from_start = _exp(g.cumsum(2))
        self.to_end = self.decay[:, :, -1, :, None]
        self.across = self.from_start[:, :, -1:]
        self.k_to_end = self._shared(self.k, self.to_end)
        self.written = self._take(x.v)  # U, once the states have been scanned
        self.beta = None if x.beta is None else self._take(x.beta[..., None])
        if self.beta is not None:
            self.overlap = self._shared(self.k @ self.k.mT, self.decay).tril_(-1)
            self.inverse = _unit_lower_inverse(self.overlap * self.beta.mT)
            self.k_from_start = self._shared(self.k, self.from_start)

    def forward(self, imported: Tensor, out: Tensor | None) -> Tensor:
        starts, ends = self._scan(imported)
        if out is not None:
            q = self._unit(self._take(self.x.q))[0] * self.settings.scale
            result = self._shared(q, self.from_start) @ starts
            _add_product(result, self._shared(q @ self.k.mT, self.decay), self.written)
            self._put(result, out)
        return ends

    def backward(self, imported: Tensor, d_out: Tensor, d_states: Tensor, into: Gradients) -> None:
        stage, beta, k = self.stage, self.beta, self.k
        values = None if beta is None or into.beta is None else self.written
        starts = self._scan(imported)[0]
        unit_q, q_factor = self._unit(self._take(self.x.q))
        q, d_out = unit_q * self.settings.scale, self._take(d_out)
        scores = self._shared(q @ k.mT, self.decay)
        q_from_start = self._shared(q, self.from_start)

        d_ends = d_states[len(imported) :]
        d_written, d_starts = scores.mT @ d_out, q_from_start.mT @ d_out
        for pieces, forks in reversed(stage.waves):
            _add_product(d_written[pieces], self.k_to_end[pieces], d_ends[pieces])
            d_starts[pieces].addcmul_(self.across[pieces], d_ends[pieces])
            if beta is not None:
                _add_product(d_starts[pieces], self.erased[pieces].mT, d_written[pieces], -1)
            add_rows(d_states, stage.sources[pieces], d_starts[pieces], forks)
        del d_starts

        d_v = d_written
        if beta is not None:
            d_v = self.inverse.mT @ (beta * d_written)
            if values is not None:
                surprise = self.inverse @ _add_product(values, self.k_from_start, starts, -1)
                _add_product(d_written, self.overlap.mT, d_v, -1)
                self._put((d_written * surprise).sum(3), into.beta)
        self._put(d_v, into.v)
        if into.q is None and into.k is None and into.g is None:
            return

        d_scores = d_out @ self.written.mT
        d_q_from_start, d_k_to_end = d_out @ starts.mT, self.written @ d_ends.mT
        if beta is not None:
            d_overlap, d_k_from_start = (d_v @ self.written.mT).neg_(), (d_v @ starts.mT).neg_()
        if into.g is not None:
            # A token's decay is a factor of each term whose span holds it.
            pairs, prefixes = d_scores * scores, (d_q_from_start * q_from_start).sum(3)
            if beta is not None:
                pairs.addcmul_(d_overlap, self.overlap)
                prefixes += (d_k_from_start * self.k_from_start).sum(3)
            pairs[:, :, -1] += (d_k_to_end * self.k_to_end).sum(3)
            prefixes[:, :, -1] += (starts * d_ends).sum((2, 3)) * self.across[:, :, 0, 0]
            spans = torch.cat([prefixes[..., None], pairs], 3).flip(2).cumsum(2).flip(2)
            self._put(spans.tril_().sum(3), into.g)
        d_dots = self._summed(d_scores.mul_(self.decay))
        if into.q is not None:
            d_q = _add_product(self._summed(d_q_from_start.mul_(self.from_start)), d_dots, k)
            self._put(_before_unit(d_q.mul_(self.settings.scale), unit_q, q_factor), into.q)
        if into.k is not None:
            d_k = d_k_to_end.mul_(self.to_end)
            if beta is not None:
                d_k.addcmul_(d_k_from_start, self.from_start)
            d_k = _add_product(self._summed(d_k), d_dots.mT, q)
            if beta is not None:
                d_dots = self._summed(d_overlap.mul_(self.decay)).tril_(-1)
                _add_product(d_k, d_dots + d_dots.mT, k)
            self._put(_before_unit(d_k, k, self.k_factor), into.k)

    def _scan(self, imported: Tensor) -> tuple[Tensor, Tensor]:
        """The states before and after each chunk."""
        if self.beta is not None:
            solve = self.beta * self.inverse
            self.written, self.erased = solve @ self.written, solve @ self.k_from_start
        starts = imported.new_empty(len(self.k), *imported.shape[1:])
        states = imported.new_empty(len(imported) + len(starts), *imported.shape[1:])
        states[: len(imported)].copy_(imported)
        ends = states[len(imported) :]
        for pieces, _ in self.stage.waves:
            start, written = starts[pieces], self.written[pieces]
            torch.index_select(states, 0, self.stage.sources[pieces], out=start)
            if self.beta is not None:
                _add_product(written, self.erased[pieces], start, -1)
            end = torch.mul(start, self.across[pieces], out=ends[pieces])
            _add_product(end, self.k_to_end[pieces].mT, written)
        return starts, ends

    def _take(self, x: Tensor) -> Tensor:
        """A new tensor of the stage's rows of `x` `[N, heads, D]`."""
        rows, chunks = x.index_select(0, self.stage.rows), len(self.stage.lengths)
        if self.padded:
            padded = rows.new_zeros(chunks * self.width, *x.shape[1:])
            rows = padded.index_copy_(0, self.stage.places, rows)
        rows = rows.unflatten(0, (chunks, self.width)).transpose(1, 2)
        return rows.new_empty(rows.shape, dtype=self.dtype).copy_(rows)

    def _put(self, x: Tensor, target: Tensor | None) -> None:
        if target is None:
            return
        x = x.transpose(1, 2)
        rows = target.new_empty(x.shape).copy_(x).flatten(0, 1)
        if self.padded:
            rows = rows.index_select(0, self.stage.places)
        target.index_copy_(0, self.stage.rows, rows)

    def _unit(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`x`, normalised in place if the call asks for that, and the factor that did it."""
        if not self.settings.normalize:
            return x, None
        factor = x.square().sum(3, keepdim=True).add_(NORM_EPS).rsqrt_()
        return x.mul_(factor), factor

    def _shared(self, of_keys: Tensor, of_values: Tensor) -> Tensor:
        """The product of a tensor of the key heads and one of the value heads."""
        product = of_keys[:, :, None] * of_values.unflatten(1, (-1, self.group))
        return product.flatten(1, 2).contiguous()

    def _summed(self, x: Tensor) -> Tensor:
        """The sum over the value heads of each key head."""
        return x if self.group == 1 else x.unflatten(1, (-1, self.group)).sum(2)


def _exp(x: Tensor) -> Tensor:
    """`exp` in place. A result whose square would be subnormal is 0, as those slow a CPU down."""
    floor = math.log(torch.finfo(x.dtype).tiny) / 2
    return x.masked_fill_(x < floor, -math.inf).exp_()


def _unit_lower_inverse(below: Tensor) -> Tensor:
    identity = torch.eye(below.shape[-1], dtype=below.dtype, device=below.device)
    return torch.linalg.solve_triangular(below, identity, upper=False, unitriangular=True)


def _add_product(total: Tensor, a: Tensor, b: Tensor, sign: int = 1) -> Tensor:
    total.view(-1, *total.shape[2:]).baddbmm_(a.flatten(0, 1), b.flatten(0, 1), alpha=sign)
    return total


def _before_unit(d_unit: Tensor, unit: Tensor, factor: Tensor | None) -> Tensor:
    """The gradient of what `_unit` was given."""
    if factor is None:
        return d_unit
    return d_unit.addcmul_(unit, (d_unit * unit).sum(3, keepdim=True), value=-1).mul_(factor)


_SWEEP = Sweep(_cut, _Chunks)
forward, backward = _SWEEP.forward, _SWEEP.backward
