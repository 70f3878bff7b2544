"""A decoding step on a GPU, beside its limit, and the kernels that it launches.

Random models of the shapes of Qwen2-0.5B and Qwen2.5-7B decode 64 rows: 8 prompts of 1,024 tokens
x 8 completions. The weights are held as a trainer holds them, with and without LoRA. A step is the
difference between a long rollout and a short one, over the difference in their lengths. So it has
sampling and the host's work in it, but not the prompts. The 7B model takes 50 GB without LoRA.

python -m benchmarks.gpu_decoding [0.5B 7B]
"""

import argparse
import gc
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, profile

from benchmarks import gpu_step, large_model, measure
from rl_engine.llm import GRPOConfig
from rl_engine.llm.model import loading
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment

PROMPTS, GROUP, PROMPT_TOKENS = 8, 8, 1024
# Tokens in a completion. The prompt gives the first, and the rest are whole bursts of steps.
SHORT, PROFILED, LONG = 17, 49, 257
PROFILED_DEVICE, KERNELS_SHOWN = DeviceType.CUDA, 20
READ_BYTES = 1 << 30


class Model(NamedTuple):
    shape: dict[str, Any]
    most_ms: float
    limit_ms: float
    """Like the target, for an H100 and without LoRA."""


MODELS = {"0.5B": Model(gpu_step.SHAPE, 1.3, 0.4), "7B": Model(large_model.SHAPE, 7.3, 5.2)}


def rollout_of(shape: dict[str, Any], lora_rank: int | None) -> Callable[[int], None]:
    """Return a function that samples this many tokens for every row."""
    sizes = {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": LONG}
    config = GRPOConfig(**sizes, lora_rank=lora_rank)  # type: ignore[arg-type]
    model = gpu_step.random_model(shape, torch.bfloat16)
    policy = LanguagePolicy(loading.load_model(model, model.device, config), config)
    policy.plan = replace(policy.plan, rollout_rows=PROMPTS * GROUP, keeps_cache=True)
    engine = PackedRollout(policy)
    prompts = [*map(Segment, torch.randint(shape["vocab_size"], (PROMPTS, PROMPT_TOKENS)).tolist())]

    def generate(tokens: int) -> None:
        sampling = SamplingParams(completions=GROUP, max_new_tokens=tokens, stop_ids=frozenset())
        samples = engine.generate(prompts, sampling, 0)
        assert [len(x.leaf.ids) for x in samples] == [tokens] * PROMPTS * GROUP

    return generate


def bytes_of_a_step(shape: dict[str, Any]) -> float:
    """The 16-bit matrices, and the keys and values at the mean length, with each prompt's once."""
    width = shape["hidden_size"]
    keys = width * shape["num_key_value_heads"] // shape["num_attention_heads"]
    tokens = PROMPTS * (PROMPT_TOKENS + GROUP * (SHORT + LONG) / 2)
    layer = width * (2 * width + 2 * keys + 3 * shape["intermediate_size"]) + 2 * keys * tokens
    return 2 * (shape["num_hidden_layers"] * layer + shape["vocab_size"] * width)


def read_rate() -> float:
    """Bytes a second."""
    x = torch.ones(READ_BYTES // 4, device="cuda")
    x.sum()
    return x.nbytes / measure.medians({"read": x.sum}, 5)["read"]


def kernels_of(run: Callable[[], None]) -> tuple[Counter[str], Counter[str]]:
    """Each kernel's launches, and its microseconds in all."""
    with profile() as profiler:
        run()
        torch.cuda.synchronize()
    counts, times = Counter[str](), Counter[str]()
    for event in profiler.events():
        if event.device_type == PROFILED_DEVICE:
            counts[event.name] += 1
            times[event.name] += event.time_range.elapsed_us()
    return counts, times


def print_profile(generate: Callable[[int], None]) -> None:
    (counts, times), (fewer, shorter) = (
        kernels_of(partial(generate, tokens)) for tokens in (PROFILED, SHORT)
    )
    counts -= fewer  # This drops the kernels that only the prompts launch.
    rows = sorted(((times[x] - shorter[x], counts[x], x) for x in counts), reverse=True)
    if not rows:
        print("  the profiler saw no kernel; it may lack CUPTI, or the right to use it")
        return

    def total(name: str, part: list[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
        return [(sum(x[0] for x in part), sum(x[1] for x in part), name)] if part else []

    print(f"  {'launches':>10}{'microseconds':>14}  kernel, in one step")
    others = total("the others", rows[KERNELS_SHOWN:])
    for time, count, name in rows[:KERNELS_SHOWN] + others + total("all", rows):
        steps, short = PROFILED - SHORT, name.removeprefix("void ").replace("at::native::", "")
        print(f"  {count / steps:>10.1f}{time / steps:>14.1f}  {short[:160]}", flush=True)


def report(model: Model, lora_rank: int | None, rate: float, rounds: int) -> None:
    generate = rollout_of(model.shape, lora_rank)
    short, long = partial(generate, SHORT), partial(generate, LONG)
    long(), short()  # The longer one goes first, so that its cache and its graph serve both.
    gaps = [measure.seconds(long) - measure.seconds(short) for _ in range(rounds)]
    step, limit = 1e3 * median(gaps) / (LONG - SHORT), 1e3 * bytes_of_a_step(model.shape) / rate
    verdict = "" if lora_rank else gpu_step.against(step, model.most_ms, "ms")
    print(f"  {step:.2f} ms a step  {verdict}".rstrip())
    print(
        f"  limit: {limit:.2f} ms for its bytes at this GPU's {rate / 1e9:,.0f} GB/s; "
        f"{model.limit_ms} ms on an H100",
        flush=True,
    )
    print_profile(generate)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    rate, status = read_rate(), 0
    for name in options.names:
        for rank in (None, options.lora_rank):
            adapter = f", LoRA of rank {rank}" if rank else ""
            print(f"\nQwen2 of {name} weights, {PROMPTS * GROUP} rows{adapter}", flush=True)
            try:
                report(MODELS[name], rank, rate, options.rounds)
            except Exception:  # The other rows are still worth having.
                traceback.print_exc()
                status = 1
            gc.collect()
            torch.cuda.empty_cache()
    return status


if __name__ == "__main__":
    sys.exit(main())
