"""A pool of recurrent states `[S, ...]`, of which each row of a decoding step updates one."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from rl_engine.ops import checks as check


def checked_slots(
    states: Tensor, slots: Tensor, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Checks a pool of states of `shape`, and the slots of `x`'s rows. Returns dense slots."""
    device = x.device
    check.tensor("states", states, None, device)
    if states.shape[1:] != shape:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"states must have shape [S, {wanted}]; got {list(states.shape)}")
    if states.dtype != dtype:
        raise TypeError(f"states must be {dtype} for these inputs; got {states.dtype}")
    if states.requires_grad:
        raise ValueError("states must not require a gradient, as it is written in place")
    if not states.is_contiguous():
        raise ValueError(
            "states must be contiguous, as it is written in place; "
            f"got strides {list(states.stride())}"
        )
    check.tensor("slots", slots, (x.shape[0],), device)
    if slots.dtype != torch.int64:
        raise TypeError(f"slots must be int64; got {slots.dtype}")
    if check.readable(slots):
        _check_distinct(slots.tolist(), states.shape[0])
    return slots.contiguous()


def _check_distinct(slots: list[int], capacity: int) -> None:
    if len(set(slots)) == len(slots):
        return
    used = [slot for slot in slots if 0 <= slot < capacity]
    if len(set(used)) != len(used):
        slot, count = Counter(used).most_common(1)[0]
        raise ValueError(f"slots must be distinct; got {slot} in {count} rows")


def advance(
    states: Tensor, slots: Tensor, step: Callable[[Tensor], tuple[Tensor, Tensor]], out: Tensor
) -> None:
    """Runs `step(old states) -> (results, new states)` on the rows, without reading the slots.

    Leaving the padding out would wait for the device. So a padding row repeats the write of the
    first real row, and if there is none, a state is written back unchanged.
    """
    capacity = states.shape[0]
    if capacity == 0:
        out.zero_()
        return
    real = (slots >= 0) & (slots < capacity)
    rows = torch.arange(slots.shape[0], device=slots.device).where(real, real.byte().argmax())
    places = slots.index_select(0, rows).clamp(0, capacity - 1)
    old = states.index_select(0, places)
    results, new = step(old)
    out.copy_(results.where(_by_row(real, results), 0.0))
    states.index_copy_(0, places, new.where(_by_row(real, new), old).index_select(0, rows))


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.ndim - 1))
