"""The Triton scan kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops.scans.reference import Steps, Trace
from rl_engine.ops.triton import ceil_div, launch

# Tiles of LANES series by STEPS steps, by which of the two is adjacent in memory. STEPS alone sets
# the order of the additions, so a series' result depends on neither its batch nor its layout.
STEPS = 128
CONFIGS = {
    "rows": {"LANES": 4, "STAGES": 3, "num_warps": 4},
    "columns": {"LANES": 16, "STAGES": 1, "num_warps": 8},
}


class Series(NamedTuple):
    data: Tensor
    lane_stride: int
    step_stride: int


def scan(steps: Steps, trace: Trace, advantages: Tensor, returns: Tensor) -> None:
    if returns.numel() == 0:
        return
    time, batch = trace.dim, 1 - trace.dim
    lanes, length = returns.shape[batch], returns.shape[time]
    config = CONFIGS["columns" if returns.stride(batch) < returns.stride(time) else "rows"]
    series = [
        None if x is None else Series(x, x.stride(batch), x.stride(time))
        for x in (*steps, advantages, returns)
    ]
    grid = (ceil_div(lanes, config["LANES"]),)
    launch(_scan, grid, returns.device, *series, lanes, length, *trace[1:], STEPS=STEPS, **config)


@triton.jit
def _at(series, lanes, steps):
    return series.data + lanes * series.lane_stride + steps * series.step_stride


@triton.jit
def _times(factor, x):
    """A product in which a factor of 0 stops a NaN, so one episode cannot spoil another."""
    return tl.where(factor == 0, 0.0, factor * x)


@triton.jit
def _pairs(x):
    return tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))


@triton.jit
def _later(x, steps, beyond):
    """`x[t + steps]`, and `beyond` past the tile's end."""
    at = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :] + steps, x.shape)
    return tl.where(at < x.shape[1], tl.gather(x, at % x.shape[1], 1), beyond)


@triton.jit
def _recur(term, decay, beyond):
    """Solves `x[t] = term[t] + decay[t] * x[t + 1]` over a tile, given the `x` just `beyond` it.

    Returns `x[t + 1]` for every step, and `x[0]`. Each thread merges its neighbouring steps until
    32 are left, which a warp solves by doubling. `tl.associative_scan` would add in an order that
    depends on the alignment, and so on the batch.
    """
    if term.shape[1] == 32:
        for level in tl.static_range(5):
            term += _times(decay, _later(term, 1 << level, 0.0))
            decay = _times(decay, _later(decay, 1 << level, 1.0))
        x = term + _times(decay, beyond)
        later, first = _later(x, 1, beyond), tl.gather(x, tl.zeros(beyond.shape, tl.int32), 1)
    else:
        even_term, odd_term = _pairs(term)
        even_decay, odd_decay = _pairs(decay)
        after_odd, first = _recur(
            even_term + _times(even_decay, odd_term), _times(even_decay, odd_decay), beyond
        )
        after_even = odd_term + _times(odd_decay, after_odd)
        later = tl.reshape(tl.join(after_even, after_odd), term.shape)
    return later, first


@triton.jit
def _scan(
    rewards,
    values,
    next_values,
    discounts,
    log_ratios,
    terminated,
    truncated,
    mask,
    advantages,
    returns,
    lane_count,
    length,
    gamma,
    lam,
    rho_clip,
    c_clip,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Reads each input once and writes both outputs, last tile first. Bound by memory."""
    lanes = (tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES))[:, None]
    excess_beyond, value_beyond = tl.zeros([LANES, 1], tl.float32), tl.zeros([LANES, 1], tl.float32)
    tiles = (length + STEPS - 1) // STEPS
    for tile in tl.range(0, tiles, num_stages=STAGES):
        steps = ((tiles - 1 - tile) * STEPS + tl.arange(0, STEPS)).to(tl.int64)[None, :]
        inside = (lanes < lane_count) & (steps < length)
        shown = inside
        if mask is not None:
            shown &= tl.load(_at(mask, lanes, steps), inside)
        reward = tl.load(_at(rewards, lanes, steps), inside)
        value = tl.load(_at(values, lanes, steps), inside)
        discount = tl.full([LANES, STEPS], gamma, tl.float32)
        if discounts is not None:
            discount = tl.load(_at(discounts, lanes, steps), inside)

        if next_values is not None:
            next_value = tl.load(_at(next_values, lanes, steps), inside)
        elif mask is not None:  # A hidden step passes on the value that follows it.
            next_value, value_beyond = _recur(
                tl.where(shown, value, 0.0), tl.where(shown, 0.0, 1.0), value_beyond
            )
        else:
            next_value = tl.load(_at(values, lanes, steps + 1), inside & (steps + 1 < length), 0.0)

        onward = discount
        if terminated is not None:
            ended = tl.load(_at(terminated, lanes, steps), inside)
            next_value, onward = tl.where(ended, 0.0, next_value), tl.where(ended, 0.0, onward)
        if truncated is not None:
            onward = tl.where(tl.load(_at(truncated, lanes, steps), inside), 0.0, onward)
        delta = tl.fma(discount, next_value, reward) - value
        term, decay = delta, onward * lam
        if log_ratios is not None:
            ratio = tl.exp(tl.load(_at(log_ratios, lanes, steps), inside))
            rho = tl.where(ratio > rho_clip, rho_clip, ratio)
            term, decay = rho * delta, decay * tl.where(ratio > c_clip, c_clip, ratio)
        term, decay = tl.where(shown, term, 0.0), tl.where(shown, decay, 1.0)

        later, excess_beyond = _recur(term, decay, excess_beyond)
        excess = term + _times(decay, later)
        advantage = excess if log_ratios is None else rho * (delta + _times(onward, later))
        tl.store(_at(advantages, lanes, steps), tl.where(shown, advantage, 0.0), inside)
        tl.store(_at(returns, lanes, steps), tl.where(shown, excess + value, 0.0), inside)
