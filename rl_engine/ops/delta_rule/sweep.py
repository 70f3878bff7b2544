"""Carries states down a tree from stage to stage, and their gradients back up.

The backward pass is given only the call's inputs. It first runs the stages again for the states
that enter each, and then differentiates one stage at a time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rl_engine.ops.checks import result_dtype
from rl_engine.ops.delta_rule.call import Gradients, Operands, Runs, Settings
from rl_engine.ops.delta_rule.stages import Cut, Schedule, Stage, schedule


class Batch(Protocol):
    """The arithmetic of one stage. `imported` are the states that it takes from earlier ones."""

    def forward(self, imported: Tensor, out: Tensor | None) -> Tensor:
        """Returns the final state of each piece, and fills the stage's rows of `out`."""

    def backward(self, imported: Tensor, d_out: Tensor, d_states: Tensor, into: Gradients) -> None:
        """Fills the stage's rows of `into`, and adds to the gradients of the stage's states."""


class Sweep(NamedTuple):
    """A back end, made of its way to cut a tree and its arithmetic for a stage."""

    cut: Callable[[Operands], Cut]
    batch: Callable[[Operands, Settings, Stage], Batch]

    def forward(
        self, x: Operands, runs: Runs, settings: Settings, out: Tensor, states: Tensor
    ) -> None:
        plan = schedule(runs, self.cut(x), x.initial is not None, out.device)
        slots = _first_states(x, plan)
        _move(slots, plan.root_slots, states, plan.root_finals)
        with _no_autocast(out):
            for stage in plan.stages:
                imported = slots.index_select(0, stage.imports)
                ends = self.batch(x, settings, stage).forward(imported, out)
                _move(ends, stage.exported, slots, stage.exports)
                _move(ends, stage.finished, states, stage.finals)
                del imported, ends

    def backward(
        self,
        x: Operands,
        runs: Runs,
        settings: Settings,
        d_out: Tensor,
        d_states: Tensor | None,
        into: Gradients,
    ) -> None:
        plan = schedule(runs, self.cut(x), x.initial is not None, d_out.device)
        slots = _first_states(x, plan)
        imported = []
        with _no_autocast(d_out):
            for stage in plan.stages:
                imported.append(slots.index_select(0, stage.imports))
                if len(stage.exports):
                    ends = self.batch(x, settings, stage).forward(imported[-1], None)
                    _move(ends, stage.exported, slots, stage.exports)
                    del ends

            # A state's gradient lives between the same stages as the state, so it fits the slot.
            d_slots = slots.zero_()
            for stage in reversed(plan.stages):
                count = len(stage.imports)
                d_own = slots.new_zeros(count + len(stage.lengths), *slots.shape[1:])
                if len(stage.exports):
                    _move(d_slots, stage.exports, d_own[count:], stage.exported)
                    d_slots.index_fill_(0, stage.exports, 0)
                if d_states is not None and len(stage.finals):
                    add_rows(d_own[count:], stage.finished, d_states.index_select(0, stage.finals))
                self.batch(x, settings, stage).backward(imported.pop(), d_out, d_own, into)
                add_rows(d_slots, stage.imports, d_own[:count], repeats=False)
                del d_own
        if into.initial is not None:
            if d_states is not None and len(plan.root_finals):
                add_rows(d_slots, plan.root_slots, d_states.index_select(0, plan.root_finals))
            into.initial.copy_(d_slots[: runs.roots])


def add_rows(total: Tensor, index: Tensor, rows: Tensor, repeats: bool = True) -> None:
    """`total[index] += rows`, in the same order every time even if `index` has `repeats`."""
    if repeats and total.is_cuda:  # This sorts, where `index_add_` would race.
        total.index_put_((index,), rows, accumulate=True)
    else:
        total.index_add_(0, index, rows)


def _first_states(x: Operands, plan: Schedule) -> Tensor:
    shape = plan.slots, x.v.shape[1], x.k.shape[2], x.v.shape[2]
    slots = x.v.new_zeros(shape, dtype=result_dtype(*x))
    if x.initial is not None:
        slots[: len(x.initial)].copy_(x.initial)
    return slots


def _move(source: Tensor, taken: Tensor, target: Tensor, places: Tensor) -> None:
    if len(places):
        target.index_copy_(0, places, source.index_select(0, taken))


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    kind = x.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()
