"""Every Triton kernel compiles for each GPU, as its launcher configures it for realistic calls."""

import re
from functools import partial

import pytest
import torch

from rl_engine.verify import attention, decoding, losses, scans
from tests.gpu.triton_compiler import GPUS, call, compiling

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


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
AUTOCAST = {"residual_dtype": FP32, "weight_dtype": FP32, "result": BF16}
HEADS = {"heads": (28, 4), "dim": 128, "normed": "qk", "merged": True, "table_dtype": FP32}
LAYER_CALLS = {
    "norm": partial(call, "add_rms_norm", BF16, shape=(3, 896), **AUTOCAST),
    "widest_norm": partial(call, "add_rms_norm", FP32, shape=(3, 16_384)),
    "rotary": partial(call, "rotary_embedding", BF16, **HEADS),
    "partly_to_cache": partial(call, "rotary_embedding_to_cache", FP16, **HEADS, width=32),
    "gated": partial(call, "gated_activation", BF16, shape=(3, 4864), merged=True),
}
CONV = {"channels": 1024, "merged": True, "activation": "silu"}
RECURRENT_CALLS = {
    "conv": partial(call, "causal_conv", BF16, **CONV, started=True, finals=[1]),
    "conv_step": partial(call, "causal_conv_step", BF16, **CONV),
    "delta_step": partial(call, "gated_delta_step", BF16, dims=(128, 128), normalize=True),
    "mamba_step": partial(call, "gated_linear_attention_step", BF16, dims=(128, 64)),
}
ATTENTION_CALLS = {
    "bf16_64": partial(attend, BF16, 64),
    "bf16_128": partial(attend, BF16, 128, heads=(4, 4)),  # No heads to split between programs.
    "bf16_192_128_sinks": partial(attend, BF16, 192, v_dim=128, **attention.SINKS),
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
        if gpu == "sm_90" and name.startswith("bf16") and kernel != "decode":
            assert "wgmma.mma_async" in assembly, kernel


@pytest.mark.parametrize("gpu", GPUS)
def test_decoding_with_heads_of_512_fits_and_uses_tensor_cores(gpu):
    shape = {"spans": decoding.groups((300, 70, 90)), "heads": (8, 1), "dim": 512}
    kernels = compiled(partial(call, "decode_attention", BF16, **shape), gpu)
    assert GPUS[gpu].matrix_instruction in kernels["decode"]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["logprob", "logprob_fp32"])
def test_logits_are_read_16_bytes_at_a_time(name, gpu):
    wide = "_load_dwordx4" if gpu == "gfx942" else "ld.global.v4.b32"
    assert all(wide in assembly for assembly in compiled(ROW_CALLS[name], gpu).values())


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", LAYER_CALLS)
def test_layer_kernels_fit_and_move_16_bytes_at_a_time(name, gpu):
    wide = r"_{}_dwordx4" if gpu == "gfx942" else r"{}\.global\.v4\.b32"
    read, write = ("load", "store") if gpu == "gfx942" else ("ld", "st")
    for kernel, assembly in compiled(LAYER_CALLS[name], gpu).items():
        assert re.search(wide.format(read), assembly), kernel
        assert re.search(wide.format(write), assembly) or kernel == "_weight_gradients", kernel


GROUPED_CALLS = {
    "decoding_converted": {"dtype": FP16, "sizes": (16,) * 32, "weight_dtype": BF16},
    "update": {"dtype": BF16, "sizes": (128,) * 8, "biased": True, "transposed": True},
}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", GROUPED_CALLS)
def test_the_grouped_product_fits_and_uses_tensor_cores(name, gpu):
    options = {"inputs": 320, "outputs": 192, **GROUPED_CALLS[name]}
    frozen = ["x", "weight"] if name.startswith("decoding") else []
    kernels = compiled(partial(call, "grouped_linear", frozen=frozen, **options), gpu)
    for kernel, assembly in kernels.items():
        assert GPUS[gpu].matrix_instruction in assembly, kernel


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", RECURRENT_CALLS)
def test_recurrent_kernels_fit_and_move_several_elements_at_a_time(name, gpu):
    wide = r"_load_dwordx[24]" if gpu == "gfx942" else r"ld\.global\.v[24]\.b32"
    for kernel, assembly in compiled(RECURRENT_CALLS[name], gpu).items():
        assert re.search(wide, assembly), kernel


def test_other_counts_of_tokens_compile_no_new_layer_kernel():
    def kernels(tokens):
        with compiling(GPUS["sm_90"]) as binaries:
            LAYER_CALLS["norm"](shape=(tokens, 896), eps=1 / tokens)
            LAYER_CALLS["rotary"](tokens=tokens)
            LAYER_CALLS["partly_to_cache"](tokens=tokens, capacity=tokens)
            LAYER_CALLS["gated"](shape=(tokens, 4864))
            RECURRENT_CALLS["conv"](lengths=(tokens, 0), parents=(-1, 0))
            RECURRENT_CALLS["conv_step"](rows=tokens, capacity=tokens)
            RECURRENT_CALLS["delta_step"](rows=tokens, capacity=tokens)
        return {binary.kernel.hash for binary in binaries}

    assert kernels(1) == kernels(16) == kernels(19)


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
