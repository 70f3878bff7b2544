"""The memory that a recurrence over a tree works in on a GPU. A CPU's kernel needs next to none."""

from typing import NamedTuple

from rl_engine.ops.delta_rule.reference import CHUNK, GPU_STAGE

# The bytes for each element of a chunk's state, and of its operands in linear attention and in the
# delta rule. They were measured on the PyTorch path.
_FORWARD, _BACKWARD = (9, 8, 14), (13, 16, 29)
# flash-linear-attention has a state for each chunk and several copies of the operands, in 16 bits.
# These are counts of its tensors, and have not been measured.
_FLA_FORWARD, _FLA_BACKWARD = (2, 4, 7), (4, 10, 14)


class Scan(NamedTuple):
    """A call of `ops.gated_delta_rule`, or else of `ops.gated_linear_attention`."""

    heads: int
    keys: int
    values: int
    is_delta_rule: bool

    def workspace(self, chunks: float, longest: int, *, backward: bool, fla: bool) -> float:
        """Return the bytes for so many chunks, in a tree whose longest segment has `longest`."""
        each = _BACKWARD if backward else _FORWARD
        if fla:  # It takes a whole level of the tree at once.
            each = _FLA_BACKWARD if backward else _FLA_FORWARD
        else:
            chunks = min(chunks, max(GPU_STAGE // (self._state + self._operands(CHUNK)), 2))
        operands = self._operands(min(longest, CHUNK))
        return chunks * (each[0] * self._state + each[1 + self.is_delta_rule] * operands)

    @property
    def _state(self) -> int:
        return self.heads * self.keys * self.values

    def _operands(self, tokens: int) -> int:
        return self.heads * tokens * (self.keys + self.values + tokens)
