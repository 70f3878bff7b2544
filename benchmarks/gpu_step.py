"""A GRPO step on a GPU, beside the usual padded one in plain transformers.

A random Qwen2 of 0.5B weights, 8 prompts of 1,024 tokens x 8 completions of 256. Both sides keep
fp32 weights, compute in bf16 and use fused AdamW.

python -m benchmarks.gpu_step
"""

import argparse
import copy
import gc
import sys
import tempfile
import time
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.random_models import number_tokenizer
from rl_engine.llm import GRPOConfig, GRPOTrainer
from rl_engine.runs import read_config

PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS, LR = 8, 8, 1024, 256, 1e-6
PEER_MICRO_BATCH = 16
SHAPE: dict[str, Any] = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
MOST_SECONDS, MOST_GIGABYTES, LIMIT_SECONDS = 0.6, 18, 0.23  # on an H100


def random_model(shape: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    config = transformers.Qwen2Config(**shape, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def against(value: float, most: float, unit: str) -> str:
    return f"(H100 target <= {most:g} {unit}: {'met' if value <= most else 'MISSED'})"


def rank_in_group(completions: list[str], **_: Any) -> list[float]:
    return [i % GROUP / GROUP for i in range(len(completions))]


def ours(prompts: torch.Tensor) -> list[float]:
    rows = [{"prompt": " ".join(map(str, ids))} for ids in prompts.flatten(0, 1).tolist()]
    config = GRPOConfig(
        steps=len(prompts),
        prompts_per_step=PROMPTS,
        group_size=GROUP,
        max_new_tokens=NEW_TOKENS,
        lr=LR,
        shuffle=False,
    )
    tokenizer = number_tokenizer(SHAPE["vocab_size"])
    with tempfile.TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            random_model(SHAPE), rows, [rank_in_group], config, out=out, tokenizer=tokenizer
        )
        steps = list(trainer.steps())
        used = read_config(out)["backends"]
    assert all(s["completion_length"] == NEW_TOKENS and s["grad_norm"] > 0 for s in steps)
    phases = ("rollout", "reward", "backward", "optimizer")
    print(
        "  "
        + ", ".join(f"{p} {median(s[f'{p}_seconds'] for s in steps[1:]):.2f} s" for p in phases)
    )
    print(f"  logprob_gap {max(s['logprob_gap'] for s in steps):.4f}; {used}")
    return [s["step_seconds"] for s in steps]


def padded(prompts: torch.Tensor) -> list[float]:
    model = random_model(SHAPE).eval()
    sampler = copy.deepcopy(model).bfloat16()  # faster than generating under autocast
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    rewards = torch.tensor(rank_in_group([""] * PROMPTS * GROUP), device="cuda").view(PROMPTS, -1)
    advantages = ((rewards - rewards.mean(1, True)) / rewards.std(1, keepdim=True)).view(-1, 1)
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    times, rollouts = [], []
    for batch in prompts.cuda():
        began = time.perf_counter()
        sampler.load_state_dict(model.state_dict())
        batch = batch.repeat_interleave(GROUP, 0)
        sequences = sampler.generate(batch, attention_mask=torch.ones_like(batch), **sampling)
        torch.cuda.synchronize()
        rollouts.append(time.perf_counter() - began)
        for ids, a in zip(
            *(x.split(PEER_MICRO_BATCH) for x in (sequences, advantages)), strict=True
        ):
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(ids[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
                logprobs = logits.log_softmax(-1).gather(2, ids[:, -NEW_TOKENS:, None])[..., 0]
            loss = -((logprobs - logprobs.detach()).exp() * a).sum() / (len(sequences) * NEW_TOKENS)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    print(f"  rollout {median(rollouts[1:]):.2f} s")
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, transformers {transformers.__version__}")
    torch.manual_seed(0)
    prompts = torch.randint(SHAPE["vocab_size"], (options.steps + 1, PROMPTS, PROMPT_TOKENS))
    times = []
    for name, side in list({"rl_engine": ours, "padded": padded}.items())[: 2 - options.no_peer]:
        print(name, flush=True)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        times.append(median(side(prompts)[1:]))
        seconds, peak = times[-1], torch.cuda.max_memory_allocated() / 1e9
        if side is ours:
            verdict = against(seconds, MOST_SECONDS, "s")
            print(f"  {seconds:.2f} s a step  {verdict}; its limit there is {LIMIT_SECONDS} s")
            print(f"  peak {peak:.1f} GB  {against(peak, MOST_GIGABYTES, 'GB')}", flush=True)
        else:
            print(f"  {seconds:.2f} s a step, peak {peak:.1f} GB")
    if not options.no_peer:
        ratio = times[1] / times[0]
        print(f"we are {ratio:.2f}x as fast  (target >= 3x: {'met' if ratio >= 3 else 'MISSED'})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
