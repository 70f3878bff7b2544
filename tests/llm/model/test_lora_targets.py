"""Subclasses of `nn.Linear` that LoRA can be added to, and those that it cannot."""

import pytest
import torch

from rl_engine import llm
from rl_engine.errors import UserError
from rl_engine.llm.model import loading, lora_targets
from tests.llm import tiny

V4 = {
    "num_key_value_heads": 1,
    "head_dim": 16,
    "q_lora_rank": 8,
    "o_groups": 2,
    "o_lora_rank": 8,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}


def test_a_layer_of_blocks_is_left_out_by_default_and_refused_by_name():
    with pytest.raises(UserError, match=r"'o_a_proj'.* DeepseekV4GroupedLinear"):
        lora_targets.choose(tiny.model("deepseek_v4", **V4), ["o_a_proj"])
    config = llm.SFTConfig(lora_rank=2)
    model = loading.load_model(tiny.model("deepseek_v4", **V4), torch.device("cpu"), config)
    model(torch.arange(3, 11)[None]).logits.sum().backward()
    assert any("o_b_proj" in name and p.grad is not None for name, p in model.named_parameters())


def test_a_subclass_that_is_a_linear_layer_is_adapted():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 9}
    falcon = tiny.AutoModelForCausalLM.from_config(tiny.AutoConfig.for_model("falcon", **sizes))
    assert "query_key_value" in lora_targets.choose(falcon, ()).patterns
