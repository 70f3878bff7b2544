"""The families of models whose layers are not all plain attention, with the path that each takes.

`python -m tests.llm.families` prints the table of docs/models.md.
"""

import copy
from typing import NamedTuple

import torch

from tests.llm import tiny

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [3.0] * 4,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA = {
    **_HYBRID,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_MOE = {**_MOE, "num_experts": 4, "shared_expert_intermediate_size": 16}
_ROUTED = {**_MOE, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_LATENT = {
    **{"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8},
    **{"v_head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1, **_ROUTED},
}
_MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}


class Family(NamedTuple):
    title: str
    layers: str
    settings: dict
    packs: bool = True
    model_type: str | None = None


FAMILIES = {
    "qwen3_5": Family("Qwen3.5", "Gated DeltaNet", _DELTA),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", "Gated DeltaNet", _DELTA | _QWEN_MOE),
    "qwen3_next": Family("Qwen3-Next", "Gated DeltaNet", _DELTA | _QWEN_MOE),
    "olmo_hybrid": Family("OLMo Hybrid", "Gated DeltaNet", _DELTA),
    "lfm2": Family("LFM2", "Short convolutions", _CONV | {"conv_bias": True}),
    "lfm2_moe": Family(
        "LFM2-MoE", "Short convolutions", _CONV | _MOE | {"num_experts": 4, "num_dense_layers": 1}
    ),
    "granitemoehybrid": Family(
        "Granite 4",
        "Mamba-2",
        _HYBRID | _MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 16},
    ),
    "nemotron_h": Family(
        "Nemotron-H",
        "Mamba-2",
        {
            "layers_block_type": ["mamba", "attention", "moe", "mamba", "mlp"],
            "num_hidden_layers": 5,
            **{"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4},
            **{"chunk_size": 8, "time_step_limit": (0.05, 1.0)},
            **_ROUTED,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    "falcon_h1": Family("Falcon-H1", "Mamba-2", _MAMBA | {"mamba_d_ssm": 32}),
    "zamba2": Family(
        "Zamba2",
        "Mamba-2",
        {
            "layers_block_type": ["mamba", "hybrid"],
            **{"n_mamba_heads": 8, "mamba_d_state": 4, "chunk_size": 8, "use_mem_rope": True},
        },
    ),
    "mamba2": Family(
        "Mamba-2",
        "Mamba-2",
        {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8},
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "Attention sinks",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    ),
    "deepseek_v2": Family("DeepSeek-V2", "Latent attention", _LATENT | {"q_lora_rank": None}),
    "deepseek_v3": Family("DeepSeek-V3", "Latent attention", _LATENT),
    "glm4_moe_lite": Family("GLM-4.7-Flash", "Latent attention", _LATENT | {"v_head_dim": 24}),
    "gemma4": Family("Gemma 4", "Layers that share keys", {}),
    "phi3": Family(
        "Phi-4-mini",
        "`longrope` or `dynamic` rotation",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": LONGROPE
            | {"original_max_position_embeddings": 64, "partial_rotary_factor": 0.75}
            | {"short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 3.0, 4.0]},
        },
    ),
    "dynamic": Family(
        "Llama with `dynamic` scaling",
        "`longrope` or `dynamic` rotation",
        {"rope_parameters": DYNAMIC},
        model_type="llama",
    ),
    "mamba": Family("Mamba", "Other recurrences", {}, packs=False),
    "rwkv": Family("RWKV", "Other recurrences", {}, packs=False),
    "bloom": Family("BLOOM", "ALiBi", {}, packs=False),
    "llama4_text": Family(
        "Llama 4",
        "Chunked attention",
        {"attention_chunk_size": 64, "moe_layers": [], "intermediate_size_mlp": 48},
        packs=False,
    ),
}
PACKED = [name for name, family in FAMILIES.items() if family.packs]
PADDED = [name for name, family in FAMILIES.items() if not family.packs]

# The titles of `tiny.PACKABLE`.
_PLAIN = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2-MoE",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3-MoE",
    "mistral": "Mistral",
    "gemma2": "Gemma 2",
    "granite": "Granite 3",
    "cohere": "Cohere",
    "phi": "Phi-2",
    "gpt2": "GPT-2",
    "opt": "OPT",
    "phimoe": "Phi-MoE",
}


def model(name, **overrides):
    """A small random model, whose states last for many tokens and whose every weight matters."""
    family = FAMILIES[name]
    made = tiny.model(family.model_type or name, **copy.deepcopy(family.settings) | overrides)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for key, weight in made.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if key.endswith("A_log"):
                weight.copy_(noise - 2)
            elif key.endswith(("sinks", "dt_bias", ".D")):
                weight.copy_(noise)
            elif "conv" in key.rpartition(".")[0].rpartition(".")[2]:
                weight.copy_(noise / 2)
    return made.eval()


def table():
    """The table of families and their paths, in Markdown."""
    rows = {("Full or sliding-window attention", True): [_PLAIN[x] for x in tiny.PACKABLE]}
    for family in FAMILIES.values():
        rows.setdefault((family.layers, family.packs), []).append(family.title)
    lines = [
        f"| {layers} | {', '.join(titles)} | {'Packed' if packs else 'Padded'} |"
        for (layers, packs), titles in rows.items()
    ]
    return "\n".join(["| Layers | Families | Update and rollout |", "|---|---|---|", *lines])


if __name__ == "__main__":
    print(table())
