"""The longest completion with which GRPO fits on a card, by the memory plan. Nothing is measured.

The models have the shapes of Qwen3, or with --families those of models with other kinds of layer.
A step is 8 prompts of 1,024 tokens x 8 completions, in bf16.

python -m benchmarks.what_fits [--families]
"""

import argparse
import tempfile
from bisect import bisect_left
from contextlib import suppress
from typing import Any

import torch
import transformers

import rl_engine
from rl_engine import llm
from rl_engine.errors import UserError
from rl_engine.llm.memory.skeleton import skeleton_of

# The widths of the model and its MLP, its layers and heads, and whether its head is tied.
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "14B": (5120, 17408, 40, 40, False),
    "32B": (5120, 25600, 64, 64, False),
}
_NEMOTRON_LAYERS = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
# What differs from transformers' defaults. Of a multimodal model, this is the language model.
FAMILIES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": dict(
        model_type="qwen3_5_text", hidden_size=1024, intermediate_size=3584, num_hidden_layers=24,
        num_attention_heads=8, num_key_value_heads=2, linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "Qwen3.5-9B": dict(model_type="qwen3_5_text"),
    "Qwen3.5-35B-A3B": dict(model_type="qwen3_5_moe_text"),
    "LFM2-1.2B": dict(
        model_type="lfm2", hidden_size=2048, num_hidden_layers=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
    ),
    "Granite-4.0-H-Tiny": dict(
        model_type="granitemoehybrid", vocab_size=100_352, hidden_size=1536, intermediate_size=512,
        num_hidden_layers=40, num_attention_heads=12, num_key_value_heads=4, num_local_experts=64,
        num_experts_per_tok=6, mamba_n_heads=48, mamba_d_state=128, tie_word_embeddings=True,
        layer_types=["attention" if i % 10 == 5 else "mamba" for i in range(40)],
    ),
    "Nemotron-Nano-9B-v2": dict(
        model_type="nemotron_h", hidden_size=4480, intermediate_size=15_680,
        num_attention_heads=40, mamba_head_dim=80, hybrid_override_pattern=_NEMOTRON_LAYERS,
    ),
    "DeepSeek-V2-Lite": dict(
        model_type="deepseek_v2", hidden_size=2048, intermediate_size=10_944, num_hidden_layers=27,
        num_attention_heads=16, q_lora_rank=None, first_k_dense_replace=1, num_experts_per_tok=6,
        moe_intermediate_size=1408,
    ),
    "gpt-oss-20b": dict(model_type="gpt_oss", num_hidden_layers=24, num_local_experts=32),
    "Gemma 4 E4B": dict(
        model_type="gemma4_text", hidden_size=2560, intermediate_size=10_240, num_hidden_layers=42,
        num_key_value_heads=2, num_kv_shared_layers=18,
    ),
}  # fmt: skip
METHODS: dict[str, dict[str, Any]] = {
    "Every weight": {},
    "Every weight, 8-bit Adam": {"optimizer": "adamw-8bit"},
    "LoRA": {"lora_rank": 16},
    "LoRA in 4 bits": {"lora_rank": 16, "quantize": "nf4"},
}
CARDS = ("16GB", "24GB", "80GB")
LENGTHS = [1 << power for power in range(17, 7, -1)]


def write_config(folder: str, width: int, mlp: int, layers: int, heads: int, tied: bool) -> None:
    transformers.Qwen3Config(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=tied,
        max_position_embeddings=2 * LENGTHS[0],
        dtype="bfloat16",
    ).save_pretrained(folder)


def longest(folder: str, card: str, settings: dict[str, Any]) -> str:
    """Return the longest of `LENGTHS` that fits, with a star if it needs offloading."""

    def plan(length: int) -> Any:
        sizes = {"memory": card, "max_prompt_tokens": 1024, "max_new_tokens": length}
        with suppress(UserError):
            return rl_engine.train(
                "grpo", model=folder, dry_run=True, quiet=True, **sizes | settings
            )

    if not plan(LENGTHS[-1]):
        return ""
    length = LENGTHS[bisect_left(LENGTHS, True, key=lambda length: bool(plan(length)))]
    return (f"{length // 1024}k" if length >= 1024 else str(length)) + "\\*" * plan(length).offload


def write_family(folder: str, name: str) -> None:
    common = {"max_position_embeddings": LENGTHS[0], "dtype": "bfloat16"}
    transformers.AutoConfig.for_model(**FAMILIES[name], **common).save_pretrained(folder)


def print_families() -> None:
    """Print what each family's cache takes, and what fits with LoRA."""
    print("| Shape of | Weights | Keys for a token | States for a row | 24 GB | 80 GB |")
    print("|---" * 6 + "|")
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            write_family(folder, name)
            config = llm.GRPOConfig(**METHODS["LoRA"])
            model = skeleton_of(folder).footprint(config, torch.bfloat16, on_gpu=True)
            cells = [f"{model.count / 1e9:.1f}B", f"{model.keys / 1e3:.0f} kB"]
            cells.append(f"{model.states / 1e6:.1f} MB" if model.states else "none")
            cells += [longest(folder, card, METHODS["LoRA"]) or "no" for card in CARDS[1:]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", action="store_true", help="in place of Qwen3's sizes")
    if parser.parse_args().families:
        return print_families()
    print(f"| Trains | Model | {' | '.join(card.replace('GB', ' GB') for card in CARDS)} |")
    print("|---" * (2 + len(CARDS)) + "|")
    for method, settings in METHODS.items():
        label = method
        for name, shape in SHAPES.items():
            with tempfile.TemporaryDirectory() as folder:
                write_config(folder, *shape)
                cells = [longest(folder, card, settings) for card in CARDS]
            if any(cells):
                print(f"| {label} | {name} | {' | '.join(x or 'no' for x in cells)} |", flush=True)
                label = ""


if __name__ == "__main__":
    main()
