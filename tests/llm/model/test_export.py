import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rl_engine import cli
from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files, export, storage
from tests.llm import methods, tiny


def adapted(family="llama", **settings):
    torch.manual_seed(0)
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "r": 2, **settings}
    return peft.get_peft_model(tiny.model(family).bfloat16(), peft.LoraConfig(**settings))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_the_merged_weights_are_rounded_once(settings, tmp_path, monkeypatch):
    tiny.model("qwen2").bfloat16().save_pretrained(base := tmp_path / "base")
    trainer = methods.trainer("sft", tmp_path / "run", str(base), **settings)
    trainer.train()
    expected = trainer.model.float().merge_and_unload() if settings else trainer.model
    monkeypatch.setattr(checkpoint_files, "SHARD_BYTES", 20_000)
    for name in (None, "bf16", "fp16"):
        out, dtype = tmp_path / str(name), storage.DTYPES[name or "fp32"]
        flags = ["--dtype", name] if name else []
        assert cli.main(["export", str(tmp_path / "run"), str(out), *flags]) == 0
        files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        assert "lm_head.weight" not in files
        assert {x.dtype for f in files.values() for x in load_file(out / f).values()} == {dtype}
        rounded = {key: x.to(dtype) for key, x in expected.state_dict().items()}
        loaded = AutoModelForCausalLM.from_pretrained(out)
        torch.testing.assert_close(loaded.state_dict(), rounded, rtol=0, atol=0)


def test_a_weight_that_overflows_is_refused(tmp_path):
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = -7e4
    with pytest.raises(UserError, match=r"1.mlp.up_proj.weight holds 7e\+04, which overflows fp16"):
        export.write(model, tiny.tokenizer(), tmp_path, "fp16")


def test_an_adapter_that_merging_would_change_is_refused(tmp_path):
    model = adapted(target_modules=["up_proj"])
    mlp = model.get_base_model().model.layers[1].mlp
    kind = type(mlp)

    class ReadsTheWeight(kind):
        def forward(self, x):
            return self.down_proj(torch.nn.functional.linear(x, self.up_proj.weight))

    mlp.__class__ = ReadsTheWeight
    with pytest.raises(UserError, match="changes the model's logits"):
        export.write(model, tiny.tokenizer(), tmp_path)
    mlp.__class__ = kind
    export.write(model, tiny.tokenizer(), tmp_path)
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.bfloat16}
