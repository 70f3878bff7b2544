"""A tiny random model of each family of mixtures of experts."""

import torch

from rl_engine import llm
from rl_engine.llm.model import loading
from rl_engine.llm.model.policy import LanguagePolicy
from tests.llm import tiny

_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_PLAIN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPED |= {"n_group": 2, "topk_group": 1, "n_shared_experts": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {**_PLAIN, "shared_expert_intermediate_size": 16}
SETTINGS = {
    "qwen3_moe": {},
    "qwen2_moe": {},
    "mixtral": _LOCAL,
    "phimoe": {},
    "gpt_oss": _LOCAL,
    "qwen3_next": _DELTA,
    "qwen3_5_moe_text": {
        **_DELTA,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [2, 1, 1],
            "partial_rotary_factor": 1.0,
        },
    },
    "deepseek_v2": {
        **_GROUPED,
        **_LATENT,
        "first_k_dense_replace": 0,
        "topk_method": "group_limited_greedy",
    },
    "deepseek_v3": {**_GROUPED, **_LATENT, "first_k_dense_replace": 0},
    "glm4_moe": {**_GROUPED, "first_k_dense_replace": 0},
    "glm4_moe_lite": {**_GROUPED, **_LATENT},
    "granitemoehybrid": {
        **_LOCAL,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 16,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "nemotron_h": {
        **_GROUPED,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "lfm2_moe": {**_PLAIN, "num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 4,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
}


def policy(family, device="cpu", *, stored=torch.float32, sizes=None, **settings):
    """Its biases, routers and adapter are random, where they would start at zero."""
    config = llm.GRPOConfig(temperature=0.7, **settings)
    model = tiny.model(family, **SETTINGS.get(family, {}) | (sizes or {})).to(stored)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = loading.load_model(model, torch.device("cpu"), config)
        for name, weight in model.named_parameters():
            if not weight.any() and ("lora_" in name or "mlp." in name or weight.ndim > 1):
                weight.normal_(std=0.15)
    return LanguagePolicy(model.to(device), config)
