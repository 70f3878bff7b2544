"""`evaluate` gives a loaded model back as it was."""

import contextlib

import peft
import pytest
import torch

from rl_engine import llm
from rl_engine.errors import UserError
from rl_engine.llm.model import loading
from tests.llm import tiny

SMALL = {"max_new_tokens": 3, "device": "cpu"}


def described(model):
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return {
        "tensors": {
            name: (id(x), x.data_ptr(), x.dtype, x.requires_grad, id(x.grad), x.tolist())
            for name, x in tensors.items()
        },
        "modules": {
            name: (id(m), m.training, sorted(vars(m)), [*m._forward_hooks, *m._forward_pre_hooks])
            for name, m in model.named_modules()
        },
        "config": (model.config.to_dict(), model.config._attn_implementation),
        "text": model.config.get_text_config()._attn_implementation,
        "adapters": {k: v.to_dict() for k, v in getattr(model, "peft_config", {}).items()},
    }


def frozen_adapter():
    return peft.get_peft_model(tiny.model(), peft.LoraConfig(inference_mode=True))


def with_flash_attention():
    model = tiny.model("gemma3").bfloat16()
    for config in (model.config, model.config.text_config):
        config._attn_implementation_internal = "flash_attention_2"
    return model


def failing(completions):
    raise ValueError("no judge")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("make", [with_flash_attention, frozen_adapter, lambda: tiny.model("rwkv")])
def test_the_model_is_left_as_it_was(make, fails):
    model, calls = make().train(), []
    embedding = model.get_input_embeddings()
    embedding.eval().weight.grad = torch.ones_like(embedding.weight)
    hook = embedding.register_forward_hook(lambda *_: calls.append(1))
    before = described(model)
    with pytest.raises(UserError, match="no judge") if fails else contextlib.nullcontext():
        reward = failing if fails else tiny.spread
        llm.evaluate(model, tiny.PROMPTS[:2], [reward], llm.GRPOConfig(**SMALL), tiny.tokenizer())
    assert calls
    assert described(model) == before
    hook.remove()
    assert not embedding._forward_hooks


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}])
def test_a_checkpoint_is_scored_but_does_not_stay(settings):
    config, rows = llm.SFTConfig(device="cpu", **settings), [{"text": "one two"}]
    trained = loading.load_model(tiny.model("qwen2"), torch.device("cpu"), config)
    for parameter in trained.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)

    def loss(model, state=None):
        return llm.evaluate(model, rows, None, config, tiny.tokenizer(), state).metrics["loss"]

    model = tiny.model("qwen2")
    before = described(model)
    assert loss(model, loading.trained_state(trained)) == loss(trained) != loss(model)
    assert described(model) == before
