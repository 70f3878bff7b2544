"""The benchmarks of memory, on tiny models, so that they still run when a GPU is at hand."""

import random
import sys

import pytest
import torch
import transformers

from benchmarks import large_model, memory_plan, random_models

TINY = {"hidden_size": 64, "intermediate_size": 1024, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "vocab_size": 200}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "qwen3_moe"])
def test_transformers_loads_every_weight_of_a_checkpoint(family, sparse, tmp_path, monkeypatch):
    monkeypatch.setattr(random_models, "_SHARD_BYTES", 300_000)
    experts = {"num_experts": 4, "moe_intermediate_size": 32} if "moe" in family else {}
    config = transformers.AutoConfig.for_model(family, **TINY, **experts)
    random_models.write_checkpoint(tmp_path / "model", config, sparse=sparse)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, faults = load(tmp_path / "model", output_loading_info=True)
    assert not any(faults.values())
    assert model.dtype == torch.bfloat16
    assert model.lm_head.weight.float().std().item() == pytest.approx(0.02, rel=0.1)
    assert all(x.any() and x.isfinite().all() for x in model.parameters())
    assert [x.name for x in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("stops", [False, True])
def test_a_text_has_the_tokens_that_were_asked_for(stops):
    text = random_models.random_text(random.Random(0), 500, 120)
    ids = random_models.number_tokenizer(120, stops=stops).encode(text)
    assert ids == [int(word) for word in text.split()]
    assert len(ids) == 500


@pytest.fixture
def in_this_process(monkeypatch):
    for module in (large_model, memory_plan):
        monkeypatch.setattr(module, "in_fresh_process", lambda function, *args: function(*args))


@pytest.fixture
def run_large(in_this_process, monkeypatch, capsys, tmp_path):
    def run(*flags):
        sizes = ["--prompts=1", "--prompt-tokens=9", "--group-size=3", "--new-tokens=4"]
        monkeypatch.setattr(sys, "argv", ["large_model", str(tmp_path), *sizes, *flags])
        large_model.main()
        return {line[2:18].strip(): line[18:] for line in capsys.readouterr().out.splitlines()}

    monkeypatch.setattr(large_model, "SHAPE", large_model.SHAPE | TINY)
    return run


@pytest.mark.parametrize(("device", "quantize"), [("cpu", "none"), ("cuda", "nf4")])
def test_the_large_models_step_is_real(device, quantize, run_large):
    figures = run_large("--device", device, "--quantize", quantize, "--memory=8GB")
    assert figures["tokens updated"].startswith(f"{9 + 3 * 3} in 1 pass")
    for name in ("completions", "grad_norm", "adapter", "logprob_gap"):
        assert figures[name].endswith("met)")
    peaks = figures["peak allocated" if device == "cuda" else "peak resident"]
    assert all(phase in peaks for phase in ("loading", "rollout", "backward", "optimizer"))


def test_a_folder_is_reused_and_never_overwritten(run_large, tmp_path, capsys):
    (tmp_path / "notes").touch()
    with pytest.raises(SystemExit):
        run_large("--write-only")
    assert "holds no model" in capsys.readouterr().err
    (tmp_path / "notes").unlink()
    assert run_large("--write-only")
    assert not run_large("--write-only")
    with pytest.raises(SystemExit):
        run_large("--write-only", "--layers=3")
    assert "num_hidden_layers 2, not 3" in capsys.readouterr().err


def test_a_case_measures_the_weights_and_their_optimiser(in_this_process):
    case = memory_plan.Case("sft", memory_plan.model("llama", 256, 4096, 1, 200), 1, 4, 1, 4, {})
    weights = 3 * 256 * 4096
    peaks = memory_plan.measure(case, on_gpu=True).peaks
    # An fp32 weight with its gradient and two moments takes 16 bytes, and its bf16 copy 2.
    assert 4 * weights < peaks["loading"] < 16 * weights < peaks["optimizer"] < 21 * weights
