"""A gpt-oss checkpoint whose experts are in MXFP4, against one that is decoded here."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rl_engine import cli, llm
from rl_engine.errors import UserError
from rl_engine.llm.model import loading, quantized
from tests.llm import methods, tiny

CPU, IDS = torch.device("cpu"), torch.arange(3, 11)[None]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder, and a plain model with the numbers that its blocks and scales stand for."""
    folder, generator = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0)
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
    model = tiny.model("gpt_oss", **sizes).bfloat16()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    stored = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            experts, inputs, outputs = stored.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
            scales = torch.randint(121, 124, codes.shape[:-1], generator=generator)
            stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            stored[f"{name}_scales"] = scales.byte()
            values = E2M1[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** (scales[..., None] - 127)
            stack.data = values.flatten(2).mT.bfloat16().contiguous()
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, model


def test_it_loads_exactly_in_bf16_and_says_so(checkpoint, caplog):
    folder, plain = checkpoint
    model = loading.load_model(str(folder), CPU, trains=False)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert "MXFP4" in caplog.text
    assert "dequantised to bf16" in caplog.text


@pytest.mark.parametrize("rank", [2, pytest.param(None, marks=pytest.mark.slow)])
def test_a_run_exports_a_plain_model(checkpoint, rank, tmp_path):
    config = llm.SFTConfig(steps=1, lr=1e-2, prompts_per_step=2, lora_rank=rank, device="cpu")
    run, exported = tmp_path / "run", tmp_path / "exported"
    trainer = llm.SFTTrainer(str(checkpoint[0]), methods.COMPLETIONS, config=config, out=run)
    list(trainer.steps())
    assert not cli.main(["export", str(run), str(exported)])
    with torch.no_grad():
        expected = trainer.model.float()(IDS).logits
    for folder in [exported] if rank else [exported, run / "model"]:
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        assert load_file(folder / "model.safetensors").keys() == checkpoint[1].state_dict().keys()
        found = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_vllm_and_a_model_that_is_loaded_quantised_are_refused(checkpoint):
    config = loading.load_config(str(checkpoint[0]))
    with pytest.raises(UserError, match=r"--rollout vllm .* MXFP4"):
        quantized.check(config, llm.GRPOConfig(rollout="vllm", lora_rank=2))
    config.quantization_config = transformers.Mxfp4Config()
    with pytest.raises(UserError, match=r"mxfp4.*cannot train"):
        quantized.check(config, llm.GRPOConfig(lora_rank=2))
