"""The product kernels against fp64. Free of pytest, so that the sanitized builds run it too."""

import itertools
import math

import torch

from rl_engine import _C  # noqa: F401
from rl_engine.verify import Maker
from rl_engine.verify.inputs import LAYOUTS, lay_out

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
ROW_OR_COLUMN_MAJOR = list(itertools.product(("contiguous", "transposed"), repeat=3))
OTHER_STRIDES = [
    *((layout,) * 3 for layout in LAYOUTS if layout != "transposed"),
    ("expanded", "expanded", "contiguous"),
    ("sliced", "transposed", "column_strided"),
    ("column_strided", "transposed", "sliced"),
]
# Those of a, b and out.
NARROW_DTYPES = [
    *[(FP32, BF16, FP32), (FP32, FP16, BF16), (BF16, BF16, BF16), (BF16, BF16, FP32)],
    *[(BF16, FP32, BF16), (BF16, FP16, FP32), (FP16, FP16, FP16), (FP16, BF16, FP32)],
]
# (m, n, k): empty, around a tile, around a batch of rows, wide, tall and deep.
SIZES = [
    *[(0, 5, 3), (5, 0, 3), (5, 3, 0), (0, 0, 0), (1, 1, 1), (1, 67, 9), (67, 1, 9), (9, 67, 1)],
    *[(5, 7, 3), (6, 8, 8), (7, 15, 9), (12, 16, 16), (13, 17, 17), (63, 47, 5), (64, 64, 7)],
    *[(65, 49, 33), (96, 192, 6), (129, 193, 6), (32, 401, 19), (200, 33, 4), (110, 190, 310)],
    *[(3, 20, 4100), (197, 50, 801), (1030, 5, 2), (9, 310, 770), (13, 21, 68)],
]


def assert_within_rounding(out, left, right, offset, context):
    """`out` is `left @ right + offset`, summed in fp32 and rounded once."""
    exact, info = left @ right + offset, torch.finfo(out.dtype)
    bound = 4 * torch.finfo(FP32).eps * (left.abs() @ right.abs() + offset.abs())
    if out.dtype != FP32:
        bound += info.eps / 2 * (exact.abs() + bound + info.tiny)
    assert ((out - exact).abs() <= bound).all(), context
    memory = out.new_empty(0).set_(out.untyped_storage())
    written = memory.numel() - memory.isnan().sum()
    assert written == out.numel(), "a gap was written, or a NaN was read"


def check(size, layouts, add, dtypes=(FP32,) * 3, alpha=1.0):
    """Returns the product, once it is known to be right and to be all that was written."""
    (m, n, k), make = size, Maker(seed=sum(size))
    start = make.normal((m, n)) if add else torch.full((m, n), math.nan)
    values = make.normal((m, k)), make.normal((k, n)), start
    a, b, out = map(lay_out, map(torch.Tensor.to, values, dtypes), layouts)
    left, right = a.double(), b.double()
    offset = out.double() if add else torch.zeros(m, n)
    torch.ops.rl_engine.matmul_kernel(a, b, add, out, alpha)

    assert torch.equal(a.double(), left), "a was overwritten"
    assert torch.equal(b.double(), right), "b was overwritten"
    context = size, layouts, add, dtypes
    assert_within_rounding(out, alpha * left, b.to(a.dtype).double(), offset, context)
    return out


def check_layers(size, dtype, layout="contiguous"):
    """Runs `linear_kernel` on three weights of different dtypes, two of which have a bias."""
    (m, n, k), make = size, Maker(seed=sum(size))
    x = lay_out(make.normal((m, k)).to(dtype), layout)
    widths, dtypes = (n, n // 3, 2 * n + 1), (FP32, BF16, FP16)
    weights = [
        lay_out(make.normal((o, k)).to(d), layout) for o, d in zip(widths, dtypes, strict=True)
    ]
    biases = [make.normal((n,)).to(BF16), torch.empty(0), make.normal((4 * n + 2,))[::2]]
    out = lay_out(torch.full((m, sum(widths)), math.nan, dtype=dtype), layout)
    torch.ops.rl_engine.linear_kernel(x, weights, biases, out)

    right = torch.cat([weight.to(dtype).double() for weight in weights]).T
    offset = torch.cat([biases[0], torch.zeros(n // 3), biases[2]]).double()
    assert_within_rounding(out, x.double(), right, offset, (size, dtype, layout))
    return out


def check_every_layout(size):
    every = ROW_OR_COLUMN_MAJOR + OTHER_STRIDES
    for layouts, add in itertools.product(every, (False, True)):
        check(size, layouts, add)
    # Each set of dtypes meets each layout of the operands, and a quarter of the other strides.
    for i, dtypes in enumerate(NARROW_DTYPES):
        for j, layouts in enumerate(ROW_OR_COLUMN_MAJOR[i % 2 :: 2] + OTHER_STRIDES[i % 4 :: 4]):
            check(size, layouts, (i // 2 + j) % 2 == 1, dtypes, alpha=-0.75)
    for dtype, layout in itertools.product((FP32, BF16), ("contiguous", *LAYOUTS)):
        check_layers(size, dtype, layout)
    check_layers(size, FP16)
