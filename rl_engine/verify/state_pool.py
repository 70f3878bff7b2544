"""What the decoding steps of recurrent layers share: a pool of states, and how a step is judged."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import PRECISION, error, in_fp64, result_dtype
from rl_engine.verify.inputs import Inputs, Maker
from rl_engine.verify.table import Case


def pool(
    make: Maker, rows: int, shape: Sequence[int], capacity: int | None, padding: Sequence[int]
) -> tuple[Inputs, Tensor]:
    """The arguments `states` and `slots`, and which rows are real. Those in `padding` are not."""
    capacity = rows + 2 if capacity is None else capacity
    slots = torch.randperm(max(capacity, rows), generator=make.generator)[:rows]
    outside = [-1, capacity, -1, 2**32, -capacity - 1, 2**63 - 1, -(2**63)]
    for turn, row in enumerate(padding):
        slots[row] = outside[turn % len(outside)]
    states = make.floats(make.normal((capacity, *shape)), dtype=torch.float32)
    return {"states": states, "slots": slots.to(make.device)}, (slots >= 0) & (slots < capacity)


@dataclass(frozen=True)
class RowByRow:
    """Judges a step. Padding must give exactly 0, and a state that no row names keeps its bits."""

    oracle: Callable[..., tuple[Tensor, Tensor]]
    """Takes a row's number, its state and the other arguments. Gives its result and new state."""
    like: str
    """The argument whose shape and dtype the result has."""

    def __call__(self, case: Case, op: Callable[..., Any], inputs: Inputs) -> dict[str, float]:
        exact = in_fp64(inputs)
        states, slots = exact.pop("states"), exact.pop("slots")
        want = torch.zeros_like(exact[self.like])
        real = (slots >= 0) & (slots < len(states))
        named = torch.zeros(len(states), dtype=torch.bool)
        with torch.no_grad():
            for row in real.nonzero().flatten().tolist():
                slot = int(slots[row])
                want[row], states[slot] = self.oracle(row, states[slot], **exact)
                named[slot] = True
        got = op(**inputs)
        if (got.shape, got.dtype, got.requires_grad) != (
            want.shape,
            inputs[self.like].dtype,
            False,
        ):
            return {f"out is {got.shape}, {got.dtype}, requires_grad={got.requires_grad}": math.inf}
        got, stored, precision = got.cpu(), inputs["states"].cpu(), PRECISION[result_dtype(case)]
        errors = {
            "out": error(got[real], want[real], precision, exact_zeros=False),
            "states": error(stored[named], states[named], precision, exact_zeros=False),
        }
        if got[~real].ne(0).any():
            errors["out is not 0 in padding"] = math.inf
        if not torch.equal(stored[~named].double(), states[~named]):
            errors["states has changed outside the slots"] = math.inf
        return errors
