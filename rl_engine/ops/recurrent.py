"""What the ops of recurrent layers over a tree share: their result, and their tree's arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check


class OutputStates(NamedTuple):
    """A recurrent layer's output for each token, and the final states that were asked for."""

    out: Tensor
    states: Tensor


class Segments(NamedTuple):
    """The tree as host tensors, which a trace can carry."""

    offsets: Tensor
    parents: Tensor | None
    finals: Tensor


def checked_segments(offsets: Tensor, parents: Tensor | None, finals: Sequence[int]) -> Segments:
    """Checks what a trace can see. The values in the tensors are checked when the op runs."""
    offsets = check.host_integers("offsets", offsets)
    count = offsets.shape[0] - 1
    if parents is not None:
        parents = check.host_integers("parents", parents)
        if parents.shape[0] != count:
            raise ValueError(
                f"parents must have one entry for each of the {count} segments of offsets; "
                f"got {parents.shape[0]}"
            )
    if not isinstance(finals, (list, tuple, range, Sequence)):
        raise TypeError(f"finals must be a sequence of integers; got {type(finals).__name__}")
    numbers = [check.integer("each of finals", i, 0, count - 1) for i in finals]
    return Segments(offsets, parents, torch.tensor(numbers, dtype=torch.int64, device="cpu"))
