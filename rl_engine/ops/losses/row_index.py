"""Moves values between the tokens of a flat batch and its rows."""

import torch
from torch import Tensor

from rl_engine.ops._upload import upload


class RowIndex:
    """The rows of `like` `[N]`: those that `offsets` mark, or else equal ones of `length`."""

    def __init__(self, offsets: Tensor | None, length: int, like: Tensor) -> None:
        self.length, self.tokens = length, like.numel()
        self.lengths = None if offsets is None else upload(offsets.diff(), like.device)

    def sum(self, x: Tensor) -> Tensor:
        if self.lengths is None:
            return x.view(-1, self.length).sum(1)
        # Unlike a scatter, this adds in the same order on every run.
        return torch.segment_reduce(x, "sum", lengths=self.lengths, unsafe=True, initial=0.0)

    def spread(self, x: Tensor) -> Tensor:
        if self.lengths is None:
            return x[:, None].expand(-1, self.length).reshape(-1)
        return x.repeat_interleave(self.lengths, output_size=self.tokens)
