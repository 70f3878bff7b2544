"""Runs in the sanitized process that tests/gpu/test_emulated.py starts, on the emulated build.

It is that run's plugin too, so the tests of tests/ops that it is given get the same stream.
"""

import ctypes
import functools
import importlib.util
import os
import re
import subprocess
import sys
import zlib

import pytest
import torch

from rl_engine import _C, backends, ops, verify
from rl_engine.ops.logprob import native, rows
from rl_engine.ops.native import kernels, stream
from rl_engine.verify.compare import named_outputs
from tests.gpu import compiled
from tests.gpu.standin.kernels import KERNELS
from tests.ops.test_layer_ops import (  # noqa: F401
    test_a_slot_out_of_range_writes_nothing_around_the_cache,
    test_the_added_norm_has_the_bits_of_a_sum_and_its_norm,
    test_the_cache_gets_the_bits_of_the_plain_op,
)

LIBRARY = importlib.util.find_spec("rl_engine._kernels").origin
STREAM = 0x7F12_3456_789A  # wider than 32 bits, as real handles are
emulator = ctypes.CDLL(LIBRARY)
emulator.emulator_has_run.restype = ctypes.c_bool

# These take most of the time. Each of their cases runs in one dtype, and in another at the other
# width, unless RL_ENGINE_EMULATE=all. Head sizes choose the kernel, so those run in every dtype.
SLOW_OPS = ("attention", "sample")


def selected(op):
    cases = [x for x in verify.cases(op) if x.dtype != torch.float64 and "heavy" not in x.tags]
    if op not in SLOW_OPS or os.environ.get("RL_ENGINE_EMULATE") == "all":
        return cases
    turn = int(os.environ["LANES"]) // 32

    def has_its_turn(case):
        variants = [x for x in cases if x.name == case.name]
        return case is variants[(zlib.crc32(case.name.encode()) + turn) % len(variants)]

    return [x for x in cases if x.name.startswith("dim_") or has_its_turn(x)]


def pytest_collection_finish():
    """Gives the wrappers a stream for CPU tensors. The emulator refuses a launch on any other."""
    assert _C.gpu() == "emulated", _C.__file__
    original = stream
    for name, module in list(sys.modules.items()):
        if name.startswith("rl_engine") and vars(module).get("stream") is original:
            module.stream = lambda _: STREAM
    emulator.emulator_accept_only(ctypes.c_void_p(STREAM))


@pytest.mark.parametrize(
    "op", [op for op, x in verify.TABLES.items() if "cuda" in x.kernels_on and x.native_on_gpu]
)
def test_table(op):
    before, cases = emulator.emulator_launches(), selected(op)
    failures = []
    for case in cases:
        print(case, file=sys.stderr, flush=True)  # for a sanitizer's report, which ends the run
        result = verify.check(case, "native")
        if not result.passed or result.ran != {"native"}:
            failures.append(str(result))
    assert not failures, "\n".join(failures)
    assert emulator.emulator_launches() - before > len(cases) / 2 > 20


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_logits_give_a_16_bit_gradient(dtype, softcap):
    """The linear ops ask for this only on a GPU, where the products take 16-bit operands."""
    make = verify.Maker()
    logits, tokens = make.normal((3, 4099), 2.0).float().requires_grad_(), make.integers((3,), 4099)
    upstream = tuple(make.normal((2, 3), 1.0).float())
    with backends.use("torch"):
        outputs = ops.logprob_entropy(logits, tokens, temperature=0.7, softcap=softcap)
    (want,) = torch.autograd.grad(outputs, logits, upstream)

    inputs = (
        logits.detach(),
        rows.TokenTargets(tokens, None),
        rows.make_transform(0.7, 1.0, softcap),
    )
    stats, got = rows.RowStats(*torch.empty(4, 3)), torch.empty_like(want, dtype=dtype)
    native.forward(*inputs, stats)
    native.backward(*inputs, stats, *upstream, got)
    torch.testing.assert_close(got.float(), want, rtol=torch.finfo(dtype).eps, atol=2e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_scaling_rounds_as_torch_does(dtype):
    x, factor = verify.Maker().normal((4099,), 2.0).float(), torch.tensor(0.35)
    got = torch.empty_like(x, dtype=dtype)
    kernels.scale_kernel.default(x, factor, got, STREAM)
    assert torch.equal(got, (x * factor).to(dtype))


def test_attention_with_heads_of_four_slices():
    result = verify.check(next(x for x in verify.cases("attention") if "512" in x.name), "native")
    assert result.passed, str(result)


@pytest.mark.parametrize(
    "name", ["add_rms_norm-many_rows-bfloat16", "rotary_embedding-many_tokens-bfloat16"]
)
def test_a_block_that_sums_a_weights_gradient_over_several_rows(name):
    result = verify.check(next(x for x in verify.cases() if str(x) == name), "native")
    assert result.passed, str(result)


def test_the_stand_in_counts_no_fewer_launches_than_these(monkeypatch):
    """Attention, experts and the convolution over a tree are left out: Triton is their default."""
    spare, counted = {}, [x for x in KERNELS if x.folder not in ("tree_attention", "grouped")]
    counted = [x for x in counted if x.folder != "causal_conv" or x.function == "step"]

    def comparing(kernel, function, *args):
        before = emulator.emulator_launches()
        function(*args)
        spare[str(kernel)] = len(kernel.names(*args)) - (emulator.emulator_launches() - before)

    for kernel in counted:
        module = kernel.module("native")
        wrapper = functools.partial(comparing, kernel, getattr(module, kernel.function))
        monkeypatch.setattr(module, kernel.function, wrapper)
    rotary = "rotary_embedding", "rotary_embedding_to_cache"
    for op in (
        "logprob_entropy",
        "policy_loss",
        "sample",
        "gae",
        "add_rms_norm",
        "gated_activation",
        "causal_conv_step",
        "gated_delta_step",
        *rotary,
    ):
        options = {"normed": "qk"} if op in rotary else {}
        with backends.use("native"):
            result = getattr(ops, op)(**verify.TABLES[op].build(verify.Maker(), **options))
        if outputs := [x.sum() for x in named_outputs(result).values() if x.requires_grad]:
            sum(outputs).backward()
    assert set(spare) == set(map(str, counted))
    assert min(spare.values()) >= 0, spare


def test_a_refused_launch_is_raised():
    emulator.emulator_accept_only(None)
    try:
        with backends.use("native"), pytest.raises(RuntimeError, match="failed: invalid stream"):
            ops.sample(torch.zeros(2, 5))
    finally:
        emulator.emulator_accept_only(ctypes.c_void_p(STREAM))


def test_every_instance_of_every_kernel_has_run():
    listing = subprocess.check_output(["nm", "--demangle", "--defined-only", LIBRARY], text=True)
    symbols = {name: int(at, 16) for at, name in re.findall(r"^(\w+) [tT] (.*)$", listing, re.M)}
    base = ctypes.cast(emulator.emulator_launches, ctypes.c_void_p).value
    base -= symbols["emulator_launches"]
    idle = []
    for kernel in compiled.kernel_names():
        pattern = rf"(void )?rl::gpu::(\(anonymous namespace\)::)?{kernel}(<.*>)?\((?!.*lambda).*\)"
        instances = [name for name in symbols if re.fullmatch(pattern, name)]
        assert instances, kernel
        for name in instances:
            if not emulator.emulator_has_run(ctypes.c_void_p(base + symbols[name])):
                idle.append(name)
    assert not idle, "\n".join(idle)
