"""`product` and `decoding_linear`, in our kernel and in torch's BLAS."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from rl_engine import backends
from rl_engine.backends import extension
from rl_engine.ops import cpu_products, frozen_linear
from rl_engine.ops.decoding_linear import decoding_linear
from rl_engine.ops.product import product
from tests.csrc.products import BF16, FP16, FP32

CPU = torch.device("cpu")


def normal(*shape, dtype=FP32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_near(got, exact):
    tolerance = max(4 * torch.finfo(got.dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=tolerance)


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setattr(cpu_products, "beats_torch", lambda *kinds: torch.float64 not in kinds)
    monkeypatch.setattr(frozen_linear, "CPU_SLAB_ELEMENTS", 200)
    with backends.use(request.param):
        yield request.param


@pytest.mark.parametrize(
    "dtypes",
    [(FP32,) * 3, (FP32, BF16, FP32), (BF16,) * 3, (BF16, FP16, BF16), (BF16, BF16, FP32)],
    ids=str,
)
def test_the_products_of_a_linear_layer(backend, dtypes, spy):
    left, right, result = dtypes
    x, g = normal(70, 40, dtype=left)[:, 3:36], normal(70, 21, dtype=left)
    weight = normal(21, 33, dtype=right).requires_grad_()
    layouts = (x, weight.T), (g, weight), (g.T, x.to(right))
    for (a, b), add in itertools.product(layouts, (False, True)):
        wide = normal(len(a), b.shape[1] + 2, dtype=result)
        before = wide.clone()
        out = wide[:, 1:-1] if add else wide[:, 1:-1].fill_(torch.nan)
        with spy, torch.autocast("cpu", BF16):
            assert product(a, b, out, add=add, alpha=0.3) is out
        exact = 0.3 * a.double() @ b.detach().to(left).double()
        assert_near(out, exact + add * before[:, 1:-1])
        assert torch.equal(wide[:, [0, -1]], before[:, [0, -1]])
        assert not out.requires_grad
    assert len(spy.kernels) == (6 if backend == "native" else 0)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("size", [(3, 4, 5), (0, 4, 5), (3, 0, 5), (3, 4, 0)], ids=str)
@pytest.mark.parametrize("dtype", [FP32, torch.float64], ids=str)
def test_a_new_result_has_the_dtype_of_a(size, dtype):
    m, n, k = size
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=BF16)
    torch.testing.assert_close(product(a, b), a @ b.to(dtype))


@pytest.mark.usefixtures("backend")
def test_a_frozen_linear_and_its_gradient():
    x, weight = normal(2, 40, 33).requires_grad_(), normal(21, 33, dtype=FP16)
    out, upstream = frozen_linear.frozen_linear(x, weight), normal(2, 40, 21)
    assert_near(out.detach(), x.detach().double() @ weight.double().T)
    assert_near(*torch.autograd.grad(out, x, upstream), upstream.double() @ weight.double())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": torch.ones(4, 5)}, "cannot multiply"),
        ({"a": torch.ones(1, 2, 3)}, "cannot multiply"),
        ({"out": torch.ones(5, 2)}, "out must have shape"),
        ({"add": True}, "add needs"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        product(**{"a": torch.ones(2, 3), "b": torch.ones(3, 5)} | change)


@pytest.mark.parametrize(
    ("isa", "traits", "wins"),
    [
        ("avx2", [], [True, True, True]),
        ("avx512", ["intel"], [False, True, True]),
        ("avx512", ["intel", "amx"], [False, True, False]),
        ("neon", [], [False, False, True]),
        ("neon", ["bfmmla"], [False, False, False]),
        ("portable", [], [False, False, False]),
    ],
)
def test_the_processor_decides_who_multiplies(isa, traits, wins, monkeypatch):
    processor = SimpleNamespace(isa=lambda: isa, cpu_traits=lambda: traits)
    monkeypatch.setattr(extension, "module", processor)
    kinds = (FP32, FP32, FP32), (FP32, BF16, FP32), (BF16, BF16, BF16)
    assert [cpu_products.beats_torch.__wrapped__(*dtypes) for dtypes in kinds] == wins


@pytest.mark.parametrize("shape", [(1, 19), (2, 33, 19), (19,), (500, 19), (0, 19)], ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_decoding_layers_lie_side_by_side(shape, dtype, spy):
    x, biases = normal(*shape), [normal(45), None, normal(7, dtype=BF16)]
    weights = [normal(45, 19), normal(16, 19, dtype=BF16), normal(7, 19, dtype=FP16)]
    if (linear := decoding_linear(weights, biases, dtype)) is None:
        pytest.skip("torch multiplies this dtype faster here")
    with spy:
        got = linear(x.to(dtype))
    assert (got.dtype, got.shape) == (dtype, (*shape[:-1], 68))
    if x.numel():
        exact = x.to(dtype).double() @ torch.cat([w.to(dtype) for w in weights]).double().T
        assert_near(got, exact + torch.cat([biases[0], torch.zeros(16), biases[2]]))
    if 0 < x.numel() < 500 * 19:
        assert len(spy.kernels) == 1


def test_a_decoding_layer_of_the_wrong_shape_is_refused():
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=r"expected a \[5, 3\] matrix"):
        decoding_linear([torch.ones(5, 4)], [None], FP32)(x)
    with pytest.raises(RuntimeError, match="a bias of 5 elements"):
        decoding_linear([torch.ones(5, 3)], [torch.ones(4)], FP32)(x)
