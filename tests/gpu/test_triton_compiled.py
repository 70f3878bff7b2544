"""Every Triton kernel compiles for each GPU, as its launcher configures it for realistic calls."""

from functools import partial
from unittest import mock

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.backends import support
from rl_engine.ops import checks
from rl_engine.verify import Maker, attention, decoding, losses, scans
from rl_engine.verify.compare import named_outputs
from tests.gpu.triton_compiler import GPUS, compiling

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def call(op, dtype, **options):
    """Forward and backward. No kernel runs, so nothing may look at a result."""
    inputs = verify.TABLES[op].build(Maker(dtype=dtype), **options)
    with (
        backends.use("triton"),
        mock.patch.object(support, "refusal", return_value=None),
        mock.patch.object(checks, "readable", return_value=False),
    ):
        for output in named_outputs(getattr(ops, op)(**inputs)).values():
            if output.requires_grad:
                return output.backward(torch.ones_like(output))


def attend(dtype, dim, heads=(8, 2), **options):
    shape = {"heads": heads, "dim": dim, **options}
    call("attention", dtype, **attention.group(300, 70, 90), **shape)
    call("decode_attention", dtype, spans=decoding.groups((300, 70, 90)), **shape)


ROW_CALLS = {
    "logprob": partial(call, "logprob_entropy", BF16, shape=(2, 151_936)),
    "logprob_fp32": partial(call, "logprob_entropy", FP32, shape=(2, 128_256), kept=0.9),
    "logprob_odd": partial(call, "logprob_entropy", FP16, shape=(2, 50_257), softcap=30.0),
    "logprob_small": partial(call, "logprob_entropy", FP32, shape=(2, 3, 1)),
    "sample": partial(call, "sample", BF16, shape=(2, 128_256), top_p=0.9),
    "sample_fp32": partial(call, "sample", FP32, shape=(2, 50_257), top_k=50),
    "sample_small": partial(call, "sample", FP32, shape=(2, 18)),
    "gae_rows": partial(call, "gae", FP32, shape=(32, 2048)),
    "gae_columns": partial(call, "gae", FP32, shape=(2048, 32), dim=0),
    "gae_short_rows": partial(call, "gae", FP32, shape=(9, 100), kept=0.9),
    "vtrace_columns": partial(call, "vtrace", FP32, shape=(128, 32), dim=0, **scans.EVERY_OPTION),
    "loss": partial(call, "policy_loss", FP32, on_policy=True),
    "loss_every_option": partial(
        call, "policy_loss", FP32, **losses.OPTIONS["gspo_packed"], kept=1
    ),
}
ATTENTION_CALLS = {
    "bf16_64": partial(attend, BF16, 64),
    "bf16_128": partial(attend, BF16, 128, heads=(4, 4)),  # No heads to split between programs.
    "fp16_256_capped": partial(attend, FP16, 256, softcap=50.0),
    "fp32_64": partial(attend, FP32, 64),
    "fp32_128": partial(attend, FP32, 128),
}


def compiled(run, gpu):
    with compiling(GPUS[gpu]) as binaries:
        run()
    assert binaries
    for binary in binaries:
        assert binary.spilled_bytes == 0, binary.name
        assert binary.shared_bytes <= GPUS[gpu].shared_bytes, binary.name
    return {binary.name: binary.assembly for binary in binaries}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ROW_CALLS)
def test_row_kernels_fit(name, gpu):
    compiled(ROW_CALLS[name], gpu)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ATTENTION_CALLS)
def test_attention_fits_and_uses_tensor_cores(name, gpu):
    kernels = compiled(ATTENTION_CALLS[name], gpu)
    assert kernels.pop("merge")
    assert bool(kernels.pop("sum_shares", None)) == (name != "bf16_128")
    assert set(kernels) == {"attend", "query_gradients", "key_gradients", "decode"}
    for kernel, assembly in kernels.items():
        assert GPUS[gpu].matrix_instruction in assembly, kernel
        if gpu == "sm_90" and name in ("bf16_64", "bf16_128") and kernel != "decode":
            assert "wgmma.mma_async" in assembly, kernel


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["logprob", "logprob_fp32"])
def test_logits_are_read_16_bytes_at_a_time(name, gpu):
    wide = "_load_dwordx4" if gpu == "gfx942" else "ld.global.v4.b32"
    assert all(wide in assembly for assembly in compiled(ROW_CALLS[name], gpu).values())


def test_other_lengths_and_options_compile_nothing_new():
    def kernels(length, x, k):
        with compiling(GPUS["sm_90"]) as binaries:
            call("logprob_entropy", BF16, shape=(length, 151_936), temperature=x)
            call("sample", BF16, shape=(length, 128_256), temperature=x, top_k=k, top_p=x)
            call("policy_loss", FP32, shape=(7, length), on_policy=True, clip_low=x, kl=f"k{k}")
            tree = attention.group(300, length)
            call("attention", BF16, **tree, heads=(8, 2), dim=64, scale=x, window=k, causal=k > 1)
        return {binary.kernel.hash for binary in binaries}

    assert kernels(1, 1.0, 1) == kernels(4, 0.7, 2) == kernels(19, 0.3, 3)
