"""Adapters over a quantised base, against transformers' and peft's own QLoRA."""

import copy
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rl_engine import cli, llm
from rl_engine.backends.bnb import preload
from rl_engine.errors import UserError
from rl_engine.llm.model import loading, quantized, storage
from rl_engine.llm.vllm import weights
from rl_engine.runs import read_checkpoint
from tests.gpu import standin
from tests.llm import methods, tiny

preload()
bnb = pytest.importorskip("bitsandbytes")

from rl_engine.llm.model import quantized_layers  # noqa: E402

CPU = torch.device("cpu")
IDS = torch.tensor([[4, 9, 30, 7, 12]])
QLORA = {"lora_rank": 2, "quantize": "nf4"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
KINDS = {
    "nf4": NF4,
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}
slow = pytest.mark.slow


def save(folder, family="qwen2", **options):
    model = tiny.model(family, **options)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1, generator=generator)
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base")


def theirs(base, kind="nf4", dtype=torch.float32):
    """As transformers quantises it."""
    settings = BitsAndBytesConfig(**KINDS[kind], bnb_4bit_compute_dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(
        base, quantization_config=settings, dtype=dtype, device_map="cpu"
    )


def dequantized(base, kind="nf4"):
    """A plain model with the weights that bitsandbytes gives back."""
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for name, layer in theirs(base, kind).named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            weight = layer.weight.data * layer.weight.SCB[:, None] / 127
        else:
            continue
        own = plain.get_submodule(name)
        own.weight.data = weight if isinstance(own, torch.nn.Linear) else weight.T.contiguous()
    return plain


def checkpoint(base, kind):
    theirs(base, kind).save_pretrained(folder := f"{base}-{kind}")
    tiny.tokenizer().save_pretrained(folder)
    return folder


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def with_adapter(model, run):
    return peft.PeftModel.from_pretrained(model, run / "model", is_trainable=True)


def sft_gradients(model):
    model.zero_grad()
    encode, total, count = tiny.tokenizer().encode, 0, 0
    for row in methods.COMPLETIONS:
        prompt, completion = encode(row["prompt"]), [*encode(row["completion"]), tiny.EOS]
        scores = model(input_ids=torch.tensor([prompt + completion])).logits[0].log_softmax(-1)
        total -= scores[len(prompt) - 1 : -1].gather(1, torch.tensor(completion)[:, None]).sum()
        count += len(completion)
    (total / count).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("qwen2", None, {}),
        pytest.param("qwen2", None, {"gradient_checkpointing": True}, marks=slow),
        pytest.param("qwen2", None, {"packing": False, "lora_targets": ("v_proj",)}, marks=slow),
        pytest.param("gpt2", None, {}, marks=slow),
        pytest.param("qwen3_moe", None, {}, marks=slow),
        *(pytest.param("qwen2", kind, {}, marks=slow) for kind in KINDS),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_gradients_are_those_of_plain_peft(family, kind, settings, tmp_path):
    base = save(tmp_path / "base", family)
    settings = settings | {"lora_rank": 2, "quantize": "none" if kind else "nf4", "lr": 0.05}
    source = checkpoint(base, kind) if kind else base
    _, seen, _ = methods.run("sft", tmp_path / "run", source, prompts_per_step=5, **settings)

    oracles = [with_adapter(dequantized(base, kind or "nf4"), tmp_path / "run").eval()]
    if family == "qwen2" and kind != "int8":  # Its own 8-bit layers round their inputs too.
        oracles.append(with_adapter(theirs(base, kind or "nf4"), tmp_path / "run").train())
    for oracle in oracles:
        oracle.load_state_dict(seen[1].weights, strict=False)
        expected = sft_gradients(oracle)
        assert all(x.abs().max() > 1e-4 for x in expected.values())
        torch.testing.assert_close(seen[1].gradients, expected, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("shape", [(130, 64), (200, 24), (67, 33), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_slabs_give_what_bitsandbytes_gives_whole(shape, dtype, monkeypatch):
    monkeypatch.setattr(quantized_layers, "_CPU_SLAB_ELEMENTS", 100)
    torch.manual_seed(0)
    layer = torch.nn.Linear(*shape[::-1]).requires_grad_(False)
    codes, state = bnb.functional.quantize_4bit(
        layer.weight, quant_type="nf4", compress_statistics=True
    )
    quantized_layers.quantize(layer, CPU)
    assert torch.equal(layer.weight.data, codes)
    assert layer.weight.quant_state == state

    scales = bnb.functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
    values = state.code[torch.cat([codes >> 4, codes & 15], 1).flatten().long()]
    count = shape[0] * shape[1]
    weight = (values[:count] * scales.repeat_interleave(64)[:count]).view(shape).to(dtype)
    x = torch.randn(2, 3, shape[1], requires_grad=True)
    kept = []
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            out = layer.eval()(x)
        expected = torch.nn.functional.linear(x, weight, layer.bias)
    assert not kept
    close = {"rtol": 0, "atol": 1e-5 if dtype == torch.float32 else 0.02}
    torch.testing.assert_close(out, expected, **close)
    gradient = torch.randn_like(out)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, gradient) for y in (out, expected)), **close
    )


@pytest.mark.parametrize("kind", [None, *(pytest.param(kind, marks=slow) for kind in KINDS)])
def test_the_planned_bytes_are_those_that_are_held(kind, tmp_path):
    base = save(tmp_path / "base", "llama", hidden_size=256, intermediate_size=512, head_dim=64)
    source = checkpoint(base, kind) if kind else base
    config = llm.SFTConfig(lora_rank=2, quantize="none" if kind else "nf4")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(loading.load_config(source))
    planned = quantized.stored_bytes(skeleton, config)

    model = loading.load_model(source, CPU, trains=False, quantize=config.quantize)
    layers = {f"{n}.weight": x for n, x in model.named_modules() if storage.is_quantized(x)}
    assert planned.keys() == layers.keys()
    assert len(layers) == 14
    for name, layer in layers.items():
        scales = [layer.weight.SCB] if kind == "int8" else layer.buffers()
        held = layer.weight.nbytes + sum(x.nbytes for x in scales)
        assert held == pytest.approx(planned[name], rel=0.03)
    if kind is None:
        assert sum(planned.values()) < 0.55 * sum(skeleton.get_parameter(x).numel() for x in layers)
        assert model.lm_head.weight.dtype == model.model.embed_tokens.weight.dtype == torch.bfloat16


@slow
@pytest.mark.parametrize("how", ["named", "loaded", "changed", "int8", "by transformers"])
def test_a_run_resumes_exactly_and_exports_what_it_trained(how, base, tmp_path):
    kind = "int8" if how == "int8" else "nf4"
    source = checkpoint(base, kind) if how == "int8" else base
    settings = {"lora_rank": 2, "quantize": "none" if how == "int8" else "nf4", "kl_coef": 0.1}
    settings["tokenizer"] = tiny.tokenizer()

    def start():
        if how == "by transformers":
            return theirs(base)
        if how not in ("loaded", "changed"):
            return source
        model = AutoModelForCausalLM.from_pretrained(base)
        if how == "changed":
            model.model.layers[0].mlp.up_proj.weight.data *= 2
            model.save_pretrained(tmp_path / "changed")
        return model

    whole = tiny.trainer(tmp_path / "whole", start(), steps=3, **settings)
    assert max(metrics["logprob_gap"] for metrics in whole.steps()) < 1e-5
    run = tmp_path / "run"
    tiny.trainer(run, start(), steps=1, schedule_steps=3, **settings).train()
    assert (run / "base").exists() == (how in ("changed", "by transformers"))
    tiny.trainer(run, start(), steps=2, schedule_steps=3, resume=True, **settings).train()
    tiny.trainer(run, source, steps=3, schedule_steps=3, resume=True, **settings).train()
    states = (read_checkpoint(x)[1]["model"] for x in (run, tmp_path / "whole"))
    torch.testing.assert_close(*states, rtol=0, atol=0)

    assert cli.main(["export", str(run), str(tmp_path / "out")]) == 0
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    original = tmp_path / "changed" if how == "changed" else base
    expected = with_adapter(dequantized(original, kind), run).merge_and_unload()
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    sent = dict(weights.named_weights(whole.model, torch.float32))
    torch.testing.assert_close(sent, expected.state_dict(), rtol=0, atol=1e-6, check_dtype=False)


@slow
def test_an_adapter_folder_is_loaded_as_it_was_trained_and_only_on_its_base(base, tmp_path):
    first = tiny.trainer(tmp_path / "a", base, **QLORA)
    first.train()
    second = tiny.trainer(tmp_path / "b", str(tmp_path / "a/model"))
    assert torch.equal(logits(second.model), logits(first.model))
    second.train()
    assert torch.equal(logits(loading.load_model(tmp_path / "b/model", CPU)), logits(second.model))

    other = AutoModelForCausalLM.from_pretrained(base)
    other.model.layers[1].mlp.down_proj.weight.data[0, 0] *= 1.01  # too little to show in 4 bits
    other.save_pretrained(tmp_path / "other")
    os.replace(tmp_path / "other/model.safetensors", Path(base, "model.safetensors"))
    with pytest.raises(UserError, match="another base"):
        tiny.trainer(tmp_path / "a", base, steps=3, resume=True, **QLORA)
    with pytest.raises(UserError, match="another base"):
        loading.load_model(tmp_path / "a/model", CPU)


@slow
def test_plain_use_of_the_model_leaves_it_trainable(base, tmp_path):
    trainers = [tiny.trainer(tmp_path / name, base, **QLORA) for name in "ab"]
    model = trainers[0].model
    before = copy.deepcopy(model.state_dict())
    model.generate(input_ids=IDS, max_new_tokens=2, do_sample=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert trainers[0].train()["grad_norm"] == trainers[1].train()["grad_norm"] > 0

    with pytest.warns(UserWarning, match="rounding errors"):
        merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    again = loading.load_model(tmp_path / "merged", CPU, trains=False)
    torch.testing.assert_close(logits(again), logits(merged))


@slow
@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["o_proj"]}], ids=str)
def test_a_loaded_adapter_of_another_kind_is_exported_as_it_ran(options, base, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["up_proj"], **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    methods.trainer("sft", tmp_path / "run", model, quantize="nf4", lr=0.05).train()
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    expected = with_adapter(dequantized(base), tmp_path / "run")
    for actual in (
        torch.nn.Module.float(model),
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    ):
        torch.testing.assert_close(logits(actual), logits(expected), rtol=0, atol=1e-4)


@slow
def test_fp8_trains_and_exports_where_transformers_dequantises_it(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("a GPU may keep it in FP8")
    base = Path(
        save(tmp_path / "base", "llama", hidden_size=128, intermediate_size=128, head_dim=64)
    )
    stored = {name: x.clone() for name, x in load_file(base / "model.safetensors").items()}
    for name in [name for name in stored if "proj" in name]:
        stored[name] = (stored[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([x // 128 for x in stored[name].shape], 1 / 64)
    with_config_alone(base, {"quantization_config": {"quant_method": "fp8"}})
    save_file(stored, base / "model.safetensors")
    methods.trainer(
        "sft", tmp_path / "run", str(base), lora_rank=2, lora_targets=("v_proj",)
    ).train()
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    name = "model.layers.0.mlp.up_proj.weight"
    assert load_file(tmp_path / "out/model.safetensors")[name].equal(stored[name].float() / 64)


@slow
@pytest.mark.parametrize("kind", [None, "nf4", "int8"])
def test_evaluating_leaves_a_loaded_model_as_it_was(kind, base):
    model = theirs(base, kind) if kind else AutoModelForCausalLM.from_pretrained(base)
    before = copy.deepcopy(model.state_dict()), [type(x) for x in model.modules()]
    config = llm.SFTConfig(device="cpu", **({} if kind else QLORA))
    given = {"data": methods.COMPLETIONS, "config": config, "tokenizer": tiny.tokenizer()}
    expected = llm.evaluate(
        dequantized(base, kind or "nf4"), **given | {"config": llm.SFTConfig(device="cpu")}
    )
    assert llm.evaluate(model, **given).metrics == pytest.approx(expected.metrics, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert [type(x) for x in model.modules()] == before[1]


@slow
@pytest.mark.parametrize("critic", ["copy", "named"])
def test_a_critic_is_quantised_too_and_a_copy_shares_the_base(critic, base, tmp_path):
    settings = QLORA | {"critic": base if critic == "named" else critic, "schedule_steps": 2}
    whole = methods.trainer("ppo", tmp_path / "whole", base, **settings)
    whole.train()
    methods.trainer("ppo", tmp_path / "run", base, steps=1, **settings).train()
    methods.trainer("ppo", tmp_path / "run", base, resume=True, **settings).train()
    states = (read_checkpoint(tmp_path / x)[1]["objective"]["critic"] for x in ("run", "whole"))
    torch.testing.assert_close(*states, rtol=0, atol=0)

    def memory(model):
        layers = filter(storage.is_quantized, model.modules())
        return {x.data_ptr() for layer in layers for x in (layer.weight, *layer.buffers())}

    own, policy = memory(whole._objective._critic.body.model), memory(whole.model)
    assert len(own) == len(policy) > 0
    assert (own == policy) == (critic == "copy")


@slow
@pytest.mark.parametrize("kind", [None, "nf4", "int8"])
def test_on_the_stand_in_gpu_and_back(kind, base, tmp_path):
    source = checkpoint(base, kind) if kind else base
    settings = {"lora_rank": 2, "quantize": "none" if kind else "nf4", "max_new_tokens": 12}
    tiny.trainer(tmp_path / "run", source, steps=1, **settings).train()
    with standin.cuda():
        trainer = tiny.trainer(tmp_path / "run", source, device="cuda", resume=True, **settings)
        layers = [x for x in trainer.model.modules() if storage.is_quantized(x)]
        assert all(x.is_cuda for layer in layers for x in (layer.weight, *layer.buffers()))
        metrics = trainer.train()
    assert metrics["logprob_gap"] < 0.05
    assert metrics["grad_norm"] > 0
    assert tiny.trainer(tmp_path / "run", source, steps=3, resume=True, **settings).train()


@slow
def test_the_stand_in_gpu_never_holds_the_16_bit_model(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 8}
    base = save(tmp_path, "llama", **sizes)
    with standin.cuda():
        loading.load_model(base, torch.device("cuda", 0), llm.SFTConfig(**QLORA))
        peak = torch.cuda.max_memory_allocated()
    assert 0.25 < peak / Path(base, "model.safetensors").stat().st_size < 0.5


def with_config_alone(base, quantization):
    """A folder with no weights, so a refusal can only have come from its config."""
    Path(base, "model.safetensors").unlink()
    settings = json.loads(Path(base, "config.json").read_text())
    Path(base, "config.json").write_text(json.dumps(settings | quantization))
    return base


@pytest.mark.parametrize(
    ("quantization", "settings", "cause"),
    [
        (None, {"quantize": "nf4"}, "needs an adapter.*--lora-rank"),
        (None, QLORA | {"parallel": "fsdp"}, "cannot be combined with --parallel fsdp"),
        (NF4, {}, "quantised with bitsandbytes needs an adapter"),
        (KINDS["int8"], QLORA, "quantised already, with bitsandbytes in 8 bits"),
        ({"quant_method": "fbgemm_fp8"}, {"lora_rank": 2}, "fp8.*cannot train"),
        ({"quant_method": "gptq", "bits": 4}, {"lora_rank": 2}, "gptq.*cannot load.*(optim|gptq)"),
        ({"quant_method": "other"}, {"lora_rank": 2}, "other.*Unknown quantization"),
    ],
)
def test_what_cannot_be_trained_is_refused_from_its_config(
    quantization, settings, cause, base, tmp_path
):
    with_config_alone(base, {"quantization_config": quantization} if quantization else {})
    with pytest.raises(UserError, match=cause):
        tiny.trainer(tmp_path / "run", base, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("broken", "cause"),
    [(lambda y: y.detach(), "no gradient"), (lambda y: y.detach() + (y - y.detach()) / 2, "wrong")],
)
def test_a_layer_that_loses_its_gradient_is_refused(broken, cause, base, monkeypatch):
    forward = quantized_layers.Linear4bit.forward
    monkeypatch.setattr(quantized_layers.Linear4bit, "forward", lambda *x: broken(forward(*x)))
    with pytest.raises(UserError, match=cause):
        loading.load_model(base, CPU, llm.SFTConfig(**QLORA))


def test_stacked_experts_are_reported_and_not_counted(tmp_path, caplog):
    base, config = save(tmp_path, "qwen3_moe"), llm.SFTConfig(**QLORA)
    with caplog.at_level(logging.WARNING):
        loading.load_model(base, CPU, config)
    assert "stacked experts stay as they are stored: 12,288 weights" in caplog.text
    assert all("self_attn" in x for x in quantized.stored_bytes(tiny.model("qwen3_moe"), config))


@slow
def test_importing_bitsandbytes_asks_the_hub_for_nothing(tmp_path):
    (tmp_path / "kernels.py").write_text("print('imported')")
    program = "from rl_engine.backends import bnb; bnb.preload(); print('loaded'); import kernels"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.stdout.split(), done.stderr) == (["loaded", "imported"], "")
