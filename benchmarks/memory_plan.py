"""The memory plan's peak beside the measured one, for runs of many kinds.

Each case takes two steps of a random model in a fresh process. A cpu case measures the peak
resident memory of that process. A gpu case measures `torch.cuda.max_memory_allocated`, on this
machine's GPU or else on the stand-in device of the tests.

python -m benchmarks.memory_plan [CASE ...] [--phases]
"""

import argparse
import io
import json
import random
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext, redirect_stderr
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image

from benchmarks.measure import machine
from benchmarks.peak_memory import Phases, a_gpu, gpu_name, in_fresh_process
from benchmarks.random_models import (
    IMAGE_TOKENS,
    image_processor,
    number_tokenizer,
    place_in_batch,
    random_text,
    write_checkpoint,
)
from rl_engine import llm
from rl_engine.recipes import registry

STEPS, TOLERANCE = 2, 0.1


def model(
    family: str, width: int, mlp: int, layers: int, vocab: int, **others: Any
) -> dict[str, Any]:
    """The keywords of a config, with heads of 64 and a key head for every four."""
    return {
        "model_type": family,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "head_dim": 64,
        "num_attention_heads": width // 64,
        "num_key_value_heads": max(width // 256, 1),
        "tie_word_embeddings": False,
        "max_position_embeddings": 32768,
        "bos_token_id": None,
        "pad_token_id": None,
        **others,
    }


WIDE_QWEN2 = model("qwen2", 1536, 8192, 6, 16_000)
QWEN2 = model("qwen2", 512, 2816, 4, 8_000)
QWEN3 = model("qwen3", 512, 1536, 6, 8_000)
DEEP_QWEN3 = model("qwen3", 256, 768, 12, 2_000)
LLAMA = model("llama", 768, 2048, 6, 16_000)
MANY_KEYS = model("llama", 128, 256, 4, 1_000, num_attention_heads=8, num_key_value_heads=8)
GEMMA2 = model("gemma2", 384, 1536, 4, 32_000, tie_word_embeddings=True, sliding_window=128)
GEMMA3 = model("gemma3_text", 256, 1024, 2, 128_000, tie_word_embeddings=True, sliding_window=128)
EXPERTS = model(
    "qwen3_moe",
    512,
    1536,
    4,
    8_000,
    num_experts=16,
    num_experts_per_tok=2,
    moe_intermediate_size=384,
)
DELTA_NET = model(
    "qwen3_5_text",
    256,
    768,
    8,
    2_000,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
CONVOLUTIONS = model("lfm2", 256, 1024, 8, 2_000, full_attn_idxs=[2, 5])
MAMBA = model(
    "granitemoehybrid",
    256,
    128,
    6,
    2_000,
    layer_types=2 * ["mamba", "mamba", "attention"],
    mamba_n_heads=8,
    mamba_d_state=128,
    num_local_experts=8,
    shared_intermediate_size=256,
)
LATENT = model(
    "deepseek_v3",
    256,
    768,
    6,
    2_000,
    num_key_value_heads=4,
    q_lora_rank=128,
    kv_lora_rank=64,
    first_k_dense_replace=6,
)
SINKS = model("gpt_oss", 256, 256, 6, 2_000, num_local_experts=4, num_experts_per_tok=2)
SHARED_KEYS = model(
    "gemma4_text",
    256,
    1024,
    8,
    2_000,
    layer_types=4 * ["sliding_attention", "full_attention"],
    num_kv_shared_layers=4,
    global_head_dim=128,
    hidden_size_per_layer_input=64,
    vocab_size_per_layer_input=2_000,
)
_FACTORS = {"short_factor": 32 * [1.0], "long_factor": 32 * [4.0]}
LONGROPE = model(
    "phi3",
    256,
    768,
    6,
    2_000,
    original_max_position_embeddings=512,
    rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **_FACTORS},
)
TOWER = {"hidden_size": 256, "intermediate_size": 1024, "depth": 6, "num_heads": 4}
TOWER |= {"out_hidden_size": 256, "deepstack_visual_indexes": [1, 3]}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
SEEING = model("qwen3_vl_text", 256, 768, 4, 2_000, rope_parameters=_SECTIONS)

LORA = {"lora_rank": 16}
NF4 = {**LORA, "quantize": "nf4"}
RECOMPUTED = {"gradient_checkpointing": True}
EIGHT_BIT = {"optimizer": "adamw-8bit"}


class Case(NamedTuple):
    method: str
    model: dict[str, Any]
    prompts: int
    prompt_tokens: int
    group: int
    """Completions of each prompt. sft always has one, and dpo two."""
    new_tokens: int
    settings: dict[str, Any]
    card: int = 8 * 10**9
    """The bytes of the stand-in device."""
    bf16: bool = True
    """Whether the stand-in device has bf16."""
    image: int = 0
    """The side of each prompt's image, if it has one. `model` then comes after Qwen3-VL's tower."""


# A name gives the device, and then what takes the most memory or sets the case apart.
CASES = {
    "cpu-frozen-weights": Case("grpo", WIDE_QWEN2, 1, 32, 4, 8, LORA),
    "cpu-nf4": Case("grpo", WIDE_QWEN2, 1, 32, 4, 8, NF4),
    "cpu-trained-weights": Case("grpo", LLAMA, 2, 64, 4, 16, {"kl_coef": 0.1}),
    "cpu-activations": Case("sft", QWEN3, 2, 256, 1, 768, LORA),
    "cpu-checkpointing": Case("sft", DEEP_QWEN3, 1, 1024, 1, 2048, RECOMPUTED),
    "cpu-head": Case("dpo", GEMMA3, 2, 64, 2, 192, {}),
    "cpu-critic": Case("llm-ppo", QWEN2, 8, 96, 1, 32, {"critic": "copy"}),
    "cpu-experts": Case("grpo", EXPERTS, 2, 128, 4, 32, LORA),
    "gpu-frozen-weights": Case("grpo", WIDE_QWEN2, 1, 32, 4, 8, {**LORA, "kl_coef": 0.1}),
    "gpu-nf4": Case("grpo", WIDE_QWEN2, 1, 32, 4, 4, NF4),
    "gpu-trained-weights": Case("grpo", LLAMA, 2, 64, 4, 16, {"kl_coef": 0.1}),
    "gpu-8-bit-adam": Case("sft", LLAMA, 2, 64, 1, 64, EIGHT_BIT),
    "gpu-activations": Case("grpo", QWEN3, 4, 512, 8, 32, LORA),
    "gpu-small-card": Case("grpo", QWEN2, 1, 768, 8, 48, LORA, card=150 * 10**6),
    "gpu-checkpointing": Case("sft", DEEP_QWEN3, 4, 256, 1, 768, {**LORA, **RECOMPUTED}),
    "gpu-offload": Case("sft", DEEP_QWEN3, 1, 512, 1, 1536, {**LORA, "offload_activations": True}),
    "gpu-cache": Case("grpo", MANY_KEYS, 16, 256, 2, 64, {"micro_batch_tokens": 512}),
    "gpu-head": Case("dpo", GEMMA3, 2, 64, 2, 192, LORA),
    "gpu-critic": Case("llm-ppo", GEMMA2, 8, 96, 1, 32, {"critic": "copy"}),
    "gpu-experts": Case("sft", EXPERTS, 4, 128, 1, 384, {}),
    "gpu-fp16": Case("dpo", DEEP_QWEN3, 2, 64, 2, 64, {}, bf16=False),
    "cpu-delta-net": Case("sft", DELTA_NET, 2, 256, 1, 768, LORA),
    "gpu-delta-net": Case("grpo", DELTA_NET, 2, 512, 4, 16, {}),
    "gpu-delta-net-long": Case("sft", DELTA_NET, 1, 1024, 1, 2048, {**LORA, **RECOMPUTED}),
    "gpu-states": Case("grpo", DELTA_NET, 8, 16, 16, 4, {**LORA, "micro_batch_tokens": 128}),
    "gpu-convolutions": Case("sft", CONVOLUTIONS, 4, 128, 1, 384, LORA),
    "gpu-mamba": Case("sft", MAMBA, 4, 128, 1, 384, LORA),
    "gpu-latent": Case("dpo", LATENT, 2, 256, 2, 256, {}),
    "gpu-sinks": Case("sft", SINKS, 4, 128, 1, 384, LORA),
    "gpu-shared-keys": Case("sft", SHARED_KEYS, 4, 128, 1, 384, RECOMPUTED),
    "gpu-longrope": Case("grpo", LONGROPE, 1, 508, 2, 8, LORA),
    "gpu-images": Case("grpo", SEEING, 4, 8, 2, 4, {**LORA, "micro_batch_tokens": 64}, image=512),
    "gpu-train-vision": Case("sft", SEEING, 2, 8, 1, 32, {"train_vision": True}, image=384),
}


class Measured(NamedTuple):
    planned: int
    peaks: dict[str, int]
    plan: str
    cpu_seconds: float


def rows_of(case: Case) -> list[dict[str, Any]]:
    draw, vocab = random.Random(0), words_of(case)
    answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"]}.get(case.method, [])
    # The stop token is added to each given completion.
    lengths = {"prompt": case.prompt_tokens} | dict.fromkeys(answers, case.new_tokens - 1)
    rows: list[dict[str, Any]] = [
        {column: random_text(draw, tokens, vocab) for column, tokens in lengths.items()}
        for _ in range(STEPS * case.prompts)
    ]
    for shade, row in enumerate(rows if case.image else ()):
        for column, text in row.items():
            row[column] = [{"role": "user" if column == "prompt" else "assistant", "content": text}]
        row["image"] = Image.new("RGB", (case.image, case.image), (shade, 99, 200))
    return rows


def words_of(case: Case) -> int:
    """The tokens that are numbers. Those that stand for images follow them."""
    return case.model["vocab_size"] - len(IMAGE_TOKENS) * bool(case.image)


def samples_own(case: Case) -> bool:
    return case.method in ("grpo", "llm-ppo")


def train(case: Case, on_gpu: bool, folder: Path) -> Measured:
    objective, rewards = registry.find(case.method).cls, None
    settings = {"steps": STEPS, "prompts_per_step": case.prompts}
    if samples_own(case):
        rewards = [place_in_batch]
        settings |= {"group_size": case.group, "max_new_tokens": case.new_tokens}
        settings |= {"updates_per_rollout": 1}
    config = objective.Config(device="cuda" if on_gpu else "cpu", **settings | case.settings)
    tokenizer = number_tokenizer(words_of(case), stops=not samples_own(case))
    tokenizer = image_processor(tokenizer) if case.image else tokenizer
    phases = Phases(on_gpu)
    device = a_gpu(memory=case.card, bf16=case.bf16) if on_gpu else nullcontext()
    with device, phases.watching(), redirect_stderr(io.StringIO()):
        given = str(folder / "model"), rows_of(case), rewards, config
        trainer = llm.Trainer(objective, *given, out=folder / "run", tokenizer=tokenizer)
        steps = list(trainer.steps())
    for step in steps:
        assert step["grad_norm"] > 0, step
        assert not samples_own(case) or step["completion_length"] == case.new_tokens, step
    return Measured(trainer.plan.peak, phases.peaks, repr(trainer.plan), time.process_time())


def measure(case: Case, on_gpu: bool) -> Measured:
    stop = None if samples_own(case) else 1
    config = transformers.AutoConfig.for_model(**case.model, eos_token_id=stop)
    if case.image:
        ids = {name: i for i, name in enumerate(IMAGE_TOKENS, words_of(case))}
        config = transformers.Qwen3VLConfig(text_config=config, vision_config=TOWER, **ids)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder, "model"), config)
        return in_fresh_process(train, case, on_gpu, Path(folder))


def report(name: str, case: Case, with_phases: bool) -> bool:
    """Measure a case, print its row, and return whether the plan was right."""
    print(f"{name:<22}{case.model['model_type']:<18}{case.method:<9}", end="", flush=True)
    try:
        planned, peaks, plan, seconds = measure(case, on_gpu=name.startswith("gpu"))
    except Exception:
        print("FAILED", flush=True)
        traceback.print_exc()
        return False
    peak = max(peaks.values())
    error = planned / peak - 1
    met = abs(error) <= TOLERANCE
    figures = f"{planned / 1e6:>11,.1f}{peak / 1e6:>12,.1f}{error:>+8.1%}"
    print(f"{figures}{seconds:>9.0f}{'' if met else '  MISSED'}")
    if with_phases:
        print("    " + ", ".join(f"{phase} {size / 1e6:,.1f}" for phase, size in peaks.items()))
        print(f"    {plan}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(CASES)}")
    parser.add_argument("cases", nargs="*", default=["*"], help="names, or patterns such as gpu-*")
    parser.add_argument("--phases", action="store_true", help="also print each phase's peak")
    parser.add_argument(
        "--settings", type=json.loads, default={}, help="JSON that overrides the cases' settings"
    )
    options = parser.parse_args()
    for pattern in options.cases:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case is named {pattern}; there are {', '.join(CASES)}")
    print(f"{machine()}; gpu cases on {gpu_name()}")
    print(f"{'case':<22}{'family':<18}{'method':<9} planned MB measured MB   error    CPU s")
    verdicts = [
        report(name, case._replace(settings=case.settings | options.settings), options.phases)
        for name, case in CASES.items()
        if any(fnmatch(name, pattern) for pattern in options.cases)
    ]
    print(f"{sum(verdicts)} of {len(verdicts)} within {TOLERANCE:.0%}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
