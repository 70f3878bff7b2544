"""The CPU's matrix product kernels."""

import math

import pytest
import torch

from tests.csrc import products

matmul = torch.ops.rl_engine.matmul_kernel


@pytest.mark.parametrize("size", products.SIZES, ids=str)
def test_against_fp64(size):
    products.check_every_layout(size)


@pytest.mark.parametrize("size", [(230, 400, 310), (32, 1000, 300), (700, 20, 200)], ids=str)
@pytest.mark.parametrize("layouts", products.ROW_OR_COLUMN_MAJOR, ids="-".join)
def test_the_threads_change_no_bit(size, layouts, set_threads):
    results = []
    for threads in (1, 2, 3, 8):
        set_threads(threads)
        results.append(products.check(size, layouts, add=True, alpha=0.3))
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inputs", [200, 203])
def test_a_decoded_row_is_the_same_in_any_batch_and_on_any_threads(dtype, inputs, set_threads):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(130, inputs, generator=generator).to(dtype)
    weights = [torch.randn(n, inputs, generator=generator) for n in (700, 45)]
    weights.append(weights[0].bfloat16())
    biases = [torch.randn(len(weight), generator=generator) for weight in weights]

    def linear(rows):
        out = rows.new_empty(len(rows), 1445)
        torch.ops.rl_engine.linear_kernel(rows, weights, biases, out)
        return out

    whole = linear(x)
    for count in (*range(1, 18), 33, 97):
        set_threads(1 + count % 3)
        assert torch.equal(linear(x[count : 2 * count]), whole[count : 2 * count]), count


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_reaches_only_its_row_or_column(bad):
    a, b, out = torch.ones(13, 9), torch.ones(9, 21), torch.empty(13, 21)
    a[12, 8] = b[0, 20] = bad
    matmul(a, b, False, out)
    torch.testing.assert_close(out, a @ b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "change",
    [
        {"b": torch.ones(4, 5)},
        {"out": torch.ones(2, 4)},
        {"a": torch.ones(3)},
        {"out": torch.ones(5).expand(2, 5)},
        {"out": torch.ones(2, 5, dtype=torch.float64)},
    ],
    ids=["depth", "out_shape", "vector", "expanded", "float64"],
)
def test_mismatched_operands_are_refused(change):
    good = {"a": torch.ones(2, 3), "b": torch.ones(3, 5), "add": False, "out": torch.ones(2, 5)}
    matmul(**good)
    with pytest.raises(RuntimeError):
        matmul(**good | change)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "size", [(1, 1, 1), (5, 37, 13), (5, 72, 27), (12, 80, 33), (70, 129, 50)], ids=str
)
def test_a_16_bit_weight_gives_the_bits_of_its_fp32_copy(size, dtype):
    (m, k, n), generator = size, torch.Generator().manual_seed(0)
    a, b = torch.randn(m, k, generator=generator), torch.randn(n, k, generator=generator).to(dtype)
    for weight in (b.T, b.T.contiguous()):
        ours, expected = torch.empty(2, m, n)
        matmul(a, weight, False, ours)
        matmul(a, weight.float(), False, expected)
        assert torch.equal(ours, expected)
