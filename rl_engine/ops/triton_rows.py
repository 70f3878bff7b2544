"""How the Triton kernels of a decoder layer take rows `[..., WIDTH]`, in slices of `BLOCK`.

Widths are constants and counts of rows are not, so a model compiles each kernel once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_engine.ops import triton as our_triton
from rl_engine.ops.strides import row_stride


class Rows(NamedTuple):
    data: Tensor
    stride: int


def rows_of(x: Tensor | None) -> Rows | None:
    return None if x is None else Rows(x, row_stride(x))


def warp_lanes(device: torch.device) -> int:
    return 64 if our_triton.chip(device).family == "hip" else 32


@triton.jit
def place(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's first row, and its columns."""
    slices: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    piece = (program % slices).to(tl.int64)
    return (program // slices).to(tl.int64), piece * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def read(rows, row, columns, WIDTH: tl.constexpr):
    return tl.load(rows.data + row * rows.stride + columns, columns < WIDTH, 0.0).to(tl.float32)
