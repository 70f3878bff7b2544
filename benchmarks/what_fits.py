"""The longest completion with which GRPO fits on a card, by the memory plan. Nothing is measured.

The models have the shapes of Qwen3. A step is 8 prompts of 1,024 tokens x 8 completions, in bf16.

python -m benchmarks.what_fits
"""

import tempfile
from bisect import bisect_left
from contextlib import suppress
from typing import Any

import transformers

import rl_engine
from rl_engine.errors import UserError

# The widths of the model and its MLP, its layers and heads, and whether its head is tied.
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "14B": (5120, 17408, 40, 40, False),
    "32B": (5120, 25600, 64, 64, False),
}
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


def main() -> None:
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
