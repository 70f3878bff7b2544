"""The Triton row kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.logprob.rows import LogitTransform, RowStats, TokenTargets
from rl_engine.ops.triton import INF, LN2, LOG2E, LOWEST, ceil_div, launch, tanh

# Chosen by the vocabulary alone, so that a row's result does not depend on its batch. LANES should
# give each thread 16 bytes, and DEPTH is how many such loads it makes at a time.
SMALL_VOCAB = 2048
FORWARD = {
    "small": {"LANES": 256, "DEPTH": 1, "num_warps": 1},
    "large": {"LANES": 1024, "DEPTH": 4, "num_warps": 4},
}
BACKWARD = {
    "small": {"LANES": 256, "num_warps": 1},
    "large": {"LANES": 4096, "num_warps": 8},
}

# exp2() of this is 0, so a forbidden token adds 0 * finite rather than 0 * inf.
_FLOOR = tl.constexpr(-1e4)


class Logits(NamedTuple):
    """The memory layout of logits, for a kernel. Leading dimensions are listed innermost first."""

    data: Tensor
    sizes: tuple[int, ...]  # of all but the outermost
    strides: tuple[int, ...]
    vocab: int
    column_stride: int


def describe(logits: Tensor) -> Logits:
    """Describes the layout of logits, merging leading dimensions that one stride can walk."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(logits.shape[-2::-1], logits.stride()[-2::-1], strict=True):
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(stride)
    vocab = logits.shape[-1]
    return Logits(logits, tuple(sizes[:-1]), tuple(strides) or (vocab,), vocab, logits.stride(-1))


def size_class(logits: Tensor) -> str:
    return "small" if logits.shape[-1] <= SMALL_VOCAB else "large"


def forward(
    logits: Tensor, targets: TokenTargets, transform: LogitTransform, out: RowStats
) -> None:
    args = describe(logits), *targets, transform.gain, transform.squash or None, *out
    launch(_forward, (out.peak.numel(),), logits.device, *args, **FORWARD[size_class(logits)])


def normalizers(logits: Tensor, gain: float, peak: Tensor, log_sum: Tensor) -> None:
    """Computes only the softmax's two constants, bit for bit as `forward` does."""
    args = describe(logits), None, None, gain, None, None, None, peak, log_sum
    launch(_forward, (peak.numel(),), logits.device, *args, **FORWARD[size_class(logits)])


def backward(
    logits: Tensor,
    targets: TokenTargets,
    transform: LogitTransform,
    stats: RowStats,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    out: Tensor,
) -> None:
    config = BACKWARD[size_class(logits)]
    grid = (stats.peak.numel() * ceil_div(logits.shape[-1], config["LANES"]),)
    args = describe(logits), *targets, transform.gain, transform.squash or None, *stats[1:]
    launch(_backward, grid, logits.device, *args, d_logprobs, d_entropy, out, **config)


@triton.jit
def row_start(logits, row):
    start = logits.data
    for axis in tl.static_range(len(logits.sizes)):
        start += (row % logits.sizes[axis]).to(tl.int64) * logits.strides[axis]
        row //= logits.sizes[axis]
    return start + row.to(tl.int64) * logits.strides[len(logits.sizes)]


@triton.jit
def read(logits, start, columns):
    """Loads columns of the row at `start` in their stored dtype, with -inf past its end."""
    return tl.load(
        start + columns.to(tl.int64) * logits.column_stride, columns < logits.vocab, -INF
    )


@triton.jit
def log_probability(y, peak, log_sum, gain):
    return tl.fma(y - peak, gain, -log_sum)


@triton.jit
def _capped(x, squash):
    y = x.to(tl.float32)
    if squash is not None:
        y = tl.where(y == -INF, y, tanh(y * squash))
    return y


@triton.jit
def _rescaled(total, moment, shift):
    """Sums of w and of w * log2(w), after each w is multiplied by 2 ** shift."""
    shift = tl.maximum(shift, _FLOOR)
    factor = tl.exp2(shift)
    return factor * total, factor * tl.fma(shift, total, moment)


@triton.jit
def _softmax(logits, start, gain, squash, LANES: tl.constexpr, DEPTH: tl.constexpr):
    """A row's peak, log-sum and entropy. Lanes keep their own peaks, and meet only at the end."""
    gain2 = gain * LOG2E
    columns = tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    peaks = tl.full([LANES], LOWEST, tl.float32)
    totals, moments = tl.zeros_like(peaks), tl.zeros_like(peaks)
    ahead = read(logits, start, columns)
    for first in range(0, logits.vocab, DEPTH * LANES):
        x, ahead = ahead, read(logits, start, first + DEPTH * LANES + columns)
        y = _capped(x, squash)
        raised = tl.maximum(peaks, tl.max(y, 0))
        totals, moments = _rescaled(totals, moments, (peaks - raised) * gain2)
        log2_weights = (y - raised[None, :]) * gain2
        weights = tl.exp2(log2_weights)
        totals += tl.sum(weights, 0)
        moments += tl.sum(weights * tl.maximum(log2_weights, _FLOOR), 0)
        peaks = raised

    # Which thread holds a lane depends on the row's alignment; in fp64 that order does not show.
    peak = tl.max(peaks, 0)
    totals, moments = _rescaled(totals, moments, (peaks - peak) * gain2)
    total = tl.sum(totals.to(tl.float64), 0).to(tl.float32)
    moment = tl.sum(moments.to(tl.float64), 0).to(tl.float32)
    log_sum = tl.log(total)
    return peak, log_sum, log_sum - moment / total * LN2


@triton.jit
def _forward(
    logits,
    tokens,
    mask,
    gain,
    squash,
    logprobs,
    entropies,
    peaks,
    log_sums,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Reads each logit once, a row to a program, one step ahead of its use. Bound by memory."""
    row = tl.program_id(0)
    logprob, entropy, peak, log_sum = 0.0, 0.0, 0.0, 0.0
    if mask is None or tl.load(mask + row):
        start = row_start(logits, row)
        peak, log_sum, entropy = _softmax(logits, start, gain, squash, LANES, DEPTH)
        if tokens is not None:
            token = tl.load(tokens + row)
            valid = (token >= 0) & (token < logits.vocab)
            chosen = _capped(read(logits, start, tl.where(valid, token, 0)), squash)
            logprob = tl.where(valid, log_probability(chosen, peak, log_sum, gain), float("nan"))
    tl.store(peaks + row, peak)
    tl.store(log_sums + row, log_sum)
    if tokens is not None:
        tl.store(logprobs + row, logprob)
        tl.store(entropies + row, entropy)


@triton.jit
def _backward(
    logits,
    tokens,
    mask,
    gain,
    squash,
    entropies,
    peaks,
    log_sums,
    d_logprobs,
    d_entropies,
    out,
    LANES: tl.constexpr,
):
    """Reads each logit once and writes its gradient, which may replace it. Bound by memory.

    dz = d_logprob * (onehot - p) - d_entropy * p * (log p + entropy)
    """
    pieces = (logits.vocab + LANES - 1) // LANES
    row = tl.program_id(0) // pieces
    columns = tl.program_id(0) % pieces * LANES + tl.arange(0, LANES)
    d = tl.zeros([LANES], tl.float32)
    if mask is None or tl.load(mask + row):
        x = read(logits, row_start(logits, row), columns)
        token, d_logprob = tl.load(tokens + row), tl.load(d_logprobs + row)
        d_logprob = tl.where((token >= 0) & (token < logits.vocab), d_logprob, float("nan"))
        peak, log_sum = tl.load(peaks + row), tl.load(log_sums + row)
        entropy, d_entropy = tl.load(entropies + row), tl.load(d_entropies + row)

        y = _capped(x, squash)
        log_p = log_probability(y, peak, log_sum, gain)
        d = tl.exp2(log_p * LOG2E) * (
            -d_entropy * (tl.maximum(log_p, _FLOOR) + entropy) - d_logprob
        )
        d = tl.where(columns == token.to(tl.int32), d + d_logprob, d) * gain
        if squash is not None:
            y = tl.maximum(y, -1.0)
            d *= (1.0 - y * y) * squash
    tl.store(out + row.to(tl.int64) * logits.vocab + columns, d, columns < logits.vocab)
