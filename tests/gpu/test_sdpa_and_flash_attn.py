"""The attention libraries' real kernels, on a GPU."""

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.backends import selection, support
from rl_engine.verify import Maker, attention, survey

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PACKED = attention.tree((300, 1, 129, 40)) | {"dim": 64}
CASES = [case for case in verify.cases("attention") if case.dtype != torch.float64] + [
    attention.ATTENTION.case(
        f"packed_{causal}_{w}", torch.bfloat16, causal=causal, window=w, **PACKED
    )
    for causal in (True, False)
    for w in (1, 50, 299)
]


@pytest.fixture(params=["sdpa", "flash_attn"])
def library(request):
    if reason := support.refusal(request.param, torch.device("cuda"), torch.bfloat16, True):
        pytest.skip(reason)
    with backends.use(request.param), selection.unchecked():
        yield request.param


def assert_passes(case, library):
    result = verify.check(case, library, "cuda")
    assert result.error <= survey.allowance(library, case.dtype), str(result)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(library, case):
    try:
        assert_passes(case, library)
    except backends.BackendError as refusal:
        pytest.skip(str(refusal))


def test_compiled(library, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(ops, "attention", compiled)
    assert_passes(attention.ATTENTION.case("compiled", torch.bfloat16, dim=64), library)


def test_memory_is_linear_in_the_tokens(library):
    """A copy of the prompt's keys and values for each completion would be 85 times `q`."""
    shape = attention.group(4096, *[32] * 64) | {"heads": (8, 8), "dim": 64}
    inputs = attention.build(Maker("cuda", torch.bfloat16), **shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.attention(**inputs).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 24 * inputs["q"].nbytes
