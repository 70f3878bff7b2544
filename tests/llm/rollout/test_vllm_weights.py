"""What is sent to vLLM, judged by transformers and peft. tests/vllm has the real thing."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files, multimodal
from rl_engine.llm.vllm import weights
from tests.llm import tiny

IDS = torch.tensor([[5, 9, 11, 40, 7]])


def adapted(family="llama", **options):
    settings = peft.LoraConfig(
        **{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    )
    model = peft.get_peft_model(tiny.model(family), settings).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def read(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "phimoe", "gpt2"])
def test_the_files_are_a_checkpoint_with_a_tied_head_written_out(family, tmp_path, monkeypatch):
    model = tiny.model(family)
    model.save_pretrained(tmp_path / "theirs")
    expected = {"lm_head.weight": model.lm_head.weight} | read(tmp_path / "theirs")
    monkeypatch.setattr(checkpoint_files, "SHARD_BYTES", 20_000)
    exports = weights.WeightExporter(str(tmp_path))
    folder = exports.model(weights.named_weights(model, torch.float32))
    assert len(list(folder.iterdir())) > 1
    torch.testing.assert_close(read(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_a_multimodal_model_goes_whole_under_its_checkpoints_names(family, tmp_path):
    model = tiny.model(family)
    multimodal.freeze_encoders(model)
    model.save_pretrained(tmp_path)
    expected, sent = read(tmp_path), dict(weights.named_weights(model, torch.float32))
    assert all(name.endswith("lm_head.weight") for name in sent.keys() - expected.keys())
    torch.testing.assert_close({name: sent[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_an_adapter_on_fused_experts_is_merged(family):
    model = adapted(family, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    assert weights.adapter_rank(model) is None
    sent = dict(weights.named_weights(model, torch.float32))
    expected = dict(weights.named_weights(copy.deepcopy(model).merge_and_unload(), torch.float32))
    torch.testing.assert_close(sent, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"family": "gpt2"},
        {"target_modules": ["lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["norm"]},
        {"family": "phi", "bias": "all"},
        {"rank_pattern": {"q_proj": 2}},
    ],
    ids=str,
)
def test_adapters_that_vllm_cannot_apply_are_merged(options):
    model = adapted(**options)
    assert weights.adapter_rank(model) is None
    plain = AutoModelForCausalLM.from_config(model.get_base_model().config).eval()
    plain.load_state_dict(dict(weights.named_weights(model, torch.float32)))
    torch.testing.assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_a_plain_adapter_is_a_folder_that_peft_reads(tmp_path):
    model, exports = adapted(use_rslora=True), weights.WeightExporter(str(tmp_path))
    assert weights.adapter_rank(model) == 3
    base = tiny.model(seed=1)
    base.load_state_dict(dict(weights.named_weights(model, torch.float32, merged=False)))
    again = peft.PeftModel.from_pretrained(base, exports.adapter(model))
    torch.testing.assert_close(again(IDS).logits, model(IDS).logits)


def test_an_adapter_on_a_bf16_base_is_merged_in_fp32():
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.model().bfloat16(), settings)
    wide = copy.deepcopy(model).float().merge_and_unload().state_dict()
    for dtype in (torch.float32, torch.bfloat16):
        for name, sent in weights.named_weights(model, dtype):
            assert torch.equal(sent, wide[name].to(sent.dtype)), name


@pytest.mark.slow
def test_a_thousand_syncs_in_bf16_leave_the_base_as_it_was():
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.model(num_hidden_layers=1), settings).bfloat16()
    before, name = copy.deepcopy(model.state_dict()), "model.layers.0.self_attn.v_proj.weight"
    for _ in range(1000):
        sent = dict(weights.named_weights(model, torch.bfloat16))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(sent[name], model.get_base_model().get_parameter(name))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_unties_the_head_is_refused():
    weights.check_servable(adapted("qwen2"))
    with pytest.raises(UserError, match="tied"):
        weights.check_servable(adapted("qwen2", target_modules=["lm_head"]))


@pytest.mark.parametrize(("parent", "expected"), [(0o1777, 0o600), (0o2770, 0o640)])
def test_the_weights_are_not_readable_by_everyone_in_a_public_folder(tmp_path, parent, expected):
    tmp_path.chmod(parent)
    exports = weights.WeightExporter(str(tmp_path))
    (file,) = exports.model([("a", torch.zeros(1))]).iterdir()
    assert file.stat().st_mode & file.parents[1].stat().st_mode & 0o777 == expected


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--vllm-sync-dir"):
        weights.WeightExporter(str(tmp_path / "file"))
