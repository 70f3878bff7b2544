"""The benchmarks of a GPU's speed, at tiny sizes, so that they still run when one is at hand."""

import re
import sys
from functools import partial

import pytest
import torch

from benchmarks import gpu_decoding, gpu_kernels, gpu_step, large_model, measure, results

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 100}
GROUP = {"prompt": 9, "completions": 2, "length": 3}
SIZES = {
    "norm": {"tokens": 3, "width": 16, "layers": 1},
    "rotary": {"tokens": 3, "dim": 4, "layers": 1},
    "cache_write": {"dim": 4, "layers": 1},
    "gated": {"tokens": 3, "width": 16, "layers": 1},
    "logprob": {"rows": 3, "vocab": 40},
    "gae": {"rows": 3, "steps": 5},
    "sample": {"rows": 3, "vocab": 40},
    "linear": {"length": 2, "width": 16, "vocab": 40},
    "decode": {"prompt": 3, "length": 2, "layers": 1},
    "small_attention": GROUP,
    "conv": GROUP | {"channels": 8},
    "recurrences": GROUP | {"heads": 1, "dim": 4},
    "latent_attention": GROUP,
    "experts": {"groups": 2, "width": 8, "outputs": 8},
    "steps": {"heads": 1, "dim": 4, "layers": 1},
    "attention": GROUP,
}


@pytest.fixture
def run(gpu, monkeypatch, capsys, tmp_path):
    def run_main(module, *flags):
        monkeypatch.setattr(sys, "argv", [module.__name__, *flags])
        with gpu():
            status = module.main()
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    def a_second(call, calls=1):
        call()
        return 1.0

    monkeypatch.setattr(measure, "seconds", a_second)
    monkeypatch.setattr(results, "FILE", tmp_path / "results")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return run_main


@pytest.mark.parametrize("name", gpu_kernels.ROWS)
def test_the_kernels(name, run, monkeypatch):
    monkeypatch.setitem(gpu_kernels.ROWS, name, partial(gpu_kernels.ROWS[name], **SIZES[name]))
    assert "limit: " in run(gpu_kernels, name, "--rounds=1")


def test_the_grpo_step(run, monkeypatch):
    sizes = {"SHAPE": gpu_step.SHAPE | TINY, "PROMPTS": 1, "GROUP": 2, "PROMPT_TOKENS": 4}
    for name, size in (sizes | {"NEW_TOKENS": 3}).items():
        monkeypatch.setattr(gpu_step, name, size)
    printed = run(gpu_step, "--steps=1")
    assert "<= 18 GB: met" in printed
    assert "as fast" in printed


def test_a_decoding_step_is_timed_and_profiled(run, monkeypatch):
    model = gpu_decoding.MODELS["7B"]._replace(shape=large_model.SHAPE | TINY)
    sizes = {"PROMPTS": 1, "GROUP": 2, "PROMPT_TOKENS": 4, "SHORT": 2, "PROFILED": 4, "LONG": 4}
    for name, size in (sizes | {"MODELS": {"7B": model}, "READ_BYTES": 64}).items():
        monkeypatch.setattr(gpu_decoding, name, size)
    if not torch.cuda.is_available():  # The stand-in's kernels are the CPU's operators.
        monkeypatch.setattr(gpu_decoding, "PROFILED_DEVICE", gpu_decoding.DeviceType.CPU)
    printed = run(gpu_decoding, "--rounds=1")
    assert "target <= 7.3 ms" in printed
    plain, with_lora = map(float, re.findall(r"(\S+) +\S+  all\n", printed))
    assert 0 < plain < with_lora


def test_a_decoding_steps_bytes_are_those_of_the_models_matrices(monkeypatch):
    monkeypatch.setattr(gpu_decoding, "PROMPTS", 0)
    # Qwen2.5-7B has 6.53B weights outside its embeddings, and a head of 152,064 x 3,584.
    weights = 6.53e9 + 152_064 * 3584
    assert gpu_decoding.bytes_of_a_step(large_model.SHAPE) == pytest.approx(2 * weights, rel=1e-3)
