"""Which attention a call gets on simulated CUDA and ROCm machines."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rl_engine import backends, ops
from rl_engine.backends import selection, support
from rl_engine.ops.tree_attention import limits
from rl_engine.ops.tree_attention.tree import Scoring

ROCM = {"name": "MI300X", "capability": (9, 4), "hip": "6.4"}
TURING = {"name": "T4", "capability": (7, 5)}
BARE = {"flash_attn": None}
TOO_WIDE = {"flash_attn": "256", "triton": "256"}


@pytest.fixture(autouse=True)
def _no_self_check():
    with selection.unchecked():
        yield


def fake(*shape, dtype):
    with FakeTensorMode():
        return torch.empty(shape, dtype=dtype, device="cuda")


def explain(dtype=torch.bfloat16, dim=64, v_dim=None, **options):
    """By default a prompt of 10 tokens, with completions of 4 and 6."""
    x, v = fake(20, 2, dim, dtype=dtype), fake(20, 2, v_dim or dim, dtype=dtype)
    tree = {"offsets": torch.tensor([0, 10, 14, 20]), "parents": torch.tensor([-1, 0, 0])}
    return backends.explain(ops.attention, x, x, v, **tree | options)


@pytest.mark.parametrize(
    ("gpu", "call", "backend", "reasons"),
    [
        ({}, {}, "flash_attn", {}),
        ({}, {"softcap": 30.0}, "flash_attn", {"sdpa": "soft cap"}),
        ({}, {"window": 16}, "flash_attn", {}),
        ({}, {"window": 3, "parents": None}, "flash_attn", {}),
        ({}, {"window": 15}, "triton", {"flash_attn": "ancestor", "sdpa": "ancestor"}),
        ({}, {"scale": 0.0}, "triton", {"flash_attn": "scale", "sdpa": "scale"}),
        ({}, {"dtype": torch.float32}, "triton", {"flash_attn": "float16"}),
        ({}, {"dtype": torch.float32, "dim": 256}, "sdpa", {"flash_attn": "16", "triton": "128"}),
        (
            {},
            {"dtype": torch.float32, "window": 16},
            "triton",
            {"flash_attn": "16", "sdpa": "window"},
        ),
        ({}, {"dim": 192, "v_dim": 128}, "flash_attn", {}),
        (BARE, {"dim": 256}, "triton", {"flash_attn": "package"}),
        ({}, {"dim": 512}, "sdpa", TOO_WIDE),
        ({}, {"v_dim": 264}, "sdpa", TOO_WIDE),
        ({}, {"dim": 512, "window": 16}, "native", TOO_WIDE | {"sdpa": "window"}),
        (ROCM, {"dim": 512}, "native", TOO_WIDE | {"sdpa": "256"}),
        (BARE | {"capability": (8, 0)}, {}, "sdpa", {"flash_attn": "package"}),
        (BARE, {}, "triton", {"flash_attn": "package"}),
        ({"flash_attn": "2.6.3"}, {}, "triton", {"flash_attn": "2.6.3"}),
        (
            BARE | {"triton": False},
            {"softcap": 30.0},
            "native",
            {"flash_attn": "package", "sdpa": "soft cap", "triton": "package"},
        ),
        (TURING, {"dtype": torch.float16}, "sdpa", {"flash_attn": "Ampere", "triton": "Ampere"}),
        (TURING, {}, "native", dict.fromkeys(["flash_attn", "sdpa", "triton"], "Ampere")),
        (ROCM, {}, "flash_attn", {}),
        (ROCM, {"window": 16}, "flash_attn", {"sdpa": "window"}),
        (ROCM, {"softcap": 30.0}, "triton", {"flash_attn": "ROCm", "sdpa": "soft cap"}),
        (ROCM | BARE, {}, "sdpa", {"flash_attn": "package"}),
    ],
    ids=str,
)
def test_the_choice_and_its_reasons(machine, gpu, call, backend, reasons):
    machine(**gpu)
    choice = explain(**call)
    assert (choice.backend, choice.rejected.keys()) == (backend, reasons.keys())
    for name, reason in reasons.items():
        assert reason in choice.rejected[name]
        with backends.use(name), pytest.raises(backends.BackendError, match=reason):
            explain(**call)


def test_more_segments_than_a_launch_grid_has_rows(machine):
    machine()
    assert explain(offsets=torch.arange(65_537).clamp(max=20), parents=None).backend == "triton"


@pytest.mark.parametrize(
    ("dim", "dtype", "backend"),
    [
        (192, torch.bfloat16, "triton"),
        (512, torch.bfloat16, "triton"),
        (192, torch.float32, "native"),
        (512, torch.float32, "native"),
        (513, torch.bfloat16, "torch"),
    ],
    ids=str,
)
def test_decoding(machine, dim, dtype, backend):
    machine()
    x, small = (fake(3, 2, size, dtype=dtype) for size in (dim, 64))
    spans = fake(3, 1, 2, dtype=torch.int64)
    for heads in ((x, x, x), (x, x, small), (small, small, x)):
        assert backends.explain(ops.decode_attention, *heads, spans).backend == backend


def test_the_rocm_variable(machine, monkeypatch):
    machine(**ROCM)
    monkeypatch.setenv(support.ROCM_VARIABLE, "sdpa")
    assert explain().backend == "sdpa"
    assert support.ROCM_VARIABLE in explain().rejected["flash_attn"]
    with backends.use("flash_attn"):
        assert explain().backend == "flash_attn"

    monkeypatch.setenv(support.ROCM_VARIABLE, "spda")
    with pytest.raises(
        ValueError, match=r"RL_KERNEL_ROCM_ATTN_BACKEND.*flash_attn or sdpa.*'spda'"
    ):
        explain()
    assert "'spda'" in selection.forced_obstacle()
    machine()
    assert explain().backend == "flash_attn"


def test_a_trace_takes_no_window_with_parents_whatever_their_values(machine):
    machine()
    q, offsets = fake(20, 2, 64, dtype=torch.bfloat16), torch.tensor([0, 10, 20])

    def refused(parents):
        return dict(limits.of_libraries(q, offsets, parents, None, Scoring(0.37, 99, 0.0))).keys()

    assert refused(torch.tensor([-1, -1])) == {"flash_attn", "sdpa"}
    assert not refused(None)
