"""`matmul_kernel` against fp64. Free of pytest, so that the sanitized builds run it too."""

import itertools
import math

import torch

from rl_engine import _C  # noqa: F401
from rl_engine.verify import Maker
from rl_engine.verify.inputs import LAYOUTS, lay_out

ROW_OR_COLUMN_MAJOR = list(itertools.product(("contiguous", "transposed"), repeat=3))
OTHER_STRIDES = [
    *((layout,) * 3 for layout in LAYOUTS if layout != "transposed"),
    ("expanded", "expanded", "contiguous"),
    ("sliced", "transposed", "column_strided"),
    ("column_strided", "transposed", "sliced"),
]
# (m, n, k): empty, around a tile, around a batch of rows, wide, tall and deep.
SIZES = [
    *[(0, 5, 3), (5, 0, 3), (5, 3, 0), (0, 0, 0), (1, 1, 1), (1, 67, 9), (67, 1, 9), (9, 67, 1)],
    *[(5, 7, 3), (6, 8, 8), (7, 15, 9), (12, 16, 16), (13, 17, 17), (63, 47, 5), (64, 64, 7)],
    *[(65, 49, 33), (96, 192, 6), (129, 193, 6), (32, 401, 19), (200, 33, 4), (110, 190, 310)],
    (3, 20, 4100),
]


def check(size, layouts, add):
    """Returns the product, once it is known to be right and to be all that was written."""
    (m, n, k), make = size, Maker(seed=sum(size))
    start = make.normal((m, n)) if add else torch.full((m, n), math.nan)
    values = make.normal((m, k)), make.normal((k, n)), start.clone()
    a, b, out = map(lay_out, values, layouts)
    left, right = a.double(), b.double()
    torch.ops.rl_engine.matmul_kernel(a, b, add, out)

    assert torch.equal(a.double(), left), "a was overwritten"
    assert torch.equal(b.double(), right), "b was overwritten"
    memory = torch.empty(0).set_(out.untyped_storage())
    assert memory.isnan().sum() == memory.numel() - m * n, "a gap was written, or a NaN was read"
    offset = start.double() if add else torch.zeros(m, n)
    bound = 4 * torch.finfo(torch.float32).eps * (left.abs() @ right.abs() + offset.abs())
    assert ((out - (left @ right + offset)).abs() <= bound).all(), (size, layouts, add)
    return out


def check_every_layout(size):
    for layouts, add in itertools.product(ROW_OR_COLUMN_MAJOR + OTHER_STRIDES, (False, True)):
        check(size, layouts, add)
