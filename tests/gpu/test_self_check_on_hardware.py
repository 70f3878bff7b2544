"""The first-use check with real kernels."""

import pytest
import torch

from rl_engine import ops, verify
from rl_engine.backends import self_check, support, verdicts
from rl_engine.verify import Maker, attention, survey

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda", 0)
KERNELS = [
    (op, name) for op in verify.TABLES for name in survey.backends_of(op, "cuda") if name != "torch"
]


@pytest.fixture(autouse=True)
def _first_use(monkeypatch, tmp_path):
    monkeypatch.setenv(verdicts.VARIABLE, str(tmp_path))
    monkeypatch.setattr(self_check, "faults", {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("op", "backend"), KERNELS)
def test_every_kernel_passes(op, backend, dtype):
    if reason := support.refusal(backend, GPU, dtype, True):
        pytest.skip(reason)
    state = torch.cuda.get_rng_state(GPU)
    assert self_check.fault((op, backend, GPU, dtype), tracing=False) == ""
    assert list(verdicts.read(GPU).values()) == [""]
    assert torch.equal(torch.cuda.get_rng_state(GPU), state)


def test_a_first_use_inside_backward_does_not_deadlock():
    inputs = attention.build(Maker(GPU, torch.bfloat16), dim=64)
    x = torch.ones(1, device=GPU, requires_grad=True)
    x.register_hook(lambda grad: grad + ops.attention(**inputs).isfinite().all())
    (2 * x).backward()
    assert x.grad.item() == 3
    assert list(verdicts.read(GPU).values()) == [""]
