"""`product` on a CUDA device, where it is the vendor's."""

import pytest
import torch

from rl_engine.ops.product import product

FP32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16, BF16), (BF16, BF16, FP32), (FP32, BF16, FP32)], ids=str
)
@pytest.mark.parametrize("add", [False, True])
def test_it_scales_and_adds_into_a_slice(gpu, dtypes, add):
    generator = torch.Generator().manual_seed(0)
    # Small integers make every dtype exact.
    a, b, wide = (
        torch.randint(-2, 3, shape, generator=generator).to(dtype)
        for shape, dtype in zip([(9, 16), (16, 8), (9, 24)], dtypes, strict=True)
    )
    expected = wide.double()
    expected[:, 8:16] = add * expected[:, 8:16] + 0.5 * a.double() @ b.double()
    with gpu():
        out = wide.cuda()
        product(a.cuda(), b.cuda(), out[:, 8:16], add=add, alpha=0.5)
        assert torch.equal(out.cpu().double(), expected)
