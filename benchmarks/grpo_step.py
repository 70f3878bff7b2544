"""A GRPO step on the CPU beside TRL's GRPOTrainer: 4 prompts x 8 completions, fp32, no KL.

python -m benchmarks.grpo_step --gsm8k test.jsonl [math short hybrid images]
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import grpo_sides, measure, random_models
from benchmarks.grpo_sides import GROUP, SIDES, TRL_FEATURES, Job, Measurement, Step
from benchmarks.results import Result, keep
from examples import count_shapes


@dataclass(frozen=True)
class Workload:
    max_new_tokens: int
    trl_micro_batch: int
    trl_features: tuple[str, ...]
    speed_up: float | None
    """Target: TRL's time over ours."""
    memory: float | None = None
    """Target: our peak memory over TRL's."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A checkpoint, or one of `random_models.MODELS`."""


WORKLOADS = {
    "math": Workload(64, 8, ("compile",), 4.8, memory=0.5),
    "short": Workload(12, 32, ("compile",), 6.5),
    "hybrid": Workload(64, 8, (), 3.0, model="hybrid"),
    "images": Workload(4, 8, (), None, model=count_shapes.MODEL),
}
NEED_GSM8K = {"math", "hybrid"}


def rows_of(workload: str, gsm8k: Path, count: int) -> list[dict[str, Any]]:
    """A step's prompts all differ."""
    if workload == "images":
        return count_shapes.make_rows(count, "benchmark")
    if workload in NEED_GSM8K:
        texts = [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
    else:
        sums = [(a, b) for a in (7, 8, 9, 6) for b in (5, 6, 7, 8)]
        sums += [(a, b) for a in range(10) for b in range(10) if (a, b) not in sums]
        texts = [f"What is {a} + {b}? Answer with just the number." for a, b in sums]
    return [{"prompt": [{"role": "user", "content": x}]} for x in islice(cycle(texts), count)]


def flop_counter(name: str) -> Callable[[Step], float]:
    """The arithmetic of a step for a dense model, with each prompt once and no padding.

    A model with an image encoder runs it once for each prompt, on one tile.
    """
    from transformers import AutoConfig

    from rl_engine.llm.model import multimodal

    def matrices(module: Any) -> int:
        return sum(m.weight.numel() for m in module.modules() if isinstance(m, torch.nn.Linear))

    whole = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = multimodal.auto_class(whole).from_config(whole)
    config, layers = whole.get_text_config(), matrices(model.get_decoder())
    head = model.get_output_embeddings().weight.numel()
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    per_pair = 2 * (config.num_hidden_layers - recurrent) * config.num_attention_heads
    per_pair *= getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    if recurrent:  # A token reads its state twice, and writes it once.
        state = config.linear_key_head_dim * config.linear_value_head_dim
        layers += recurrent * 3 * config.linear_num_value_heads * state
    image = 0
    if vision := getattr(whole, "vision_config", None):
        patches = (vision.image_size // vision.patch_size) ** 2
        attention = 2 * vision.num_hidden_layers * vision.hidden_size * patches
        image = patches * (matrices(model.get_encoder("image")) + attention)

    def flops(step: Step) -> float:
        prompts = len(step.completion_lengths) // GROUP
        prompt = step.prompt_tokens / prompts
        fed = [length - 1 for length in step.completion_lengths]  # The last token is only scored.
        pairs = prompts * prompt**2 / 2 + sum(n * (prompt + n / 2) for n in fed)
        forward = layers * (step.prompt_tokens + sum(fed)) + head * (prompts + sum(fed))
        # Two FLOPs a product; one pass to sample, one to score, and two for the gradients.
        return 2 * (4 * (forward + per_pair * pairs) + prompts * image)

    return flops


def in_fresh_process(side: str, job: Job) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(grpo_sides.run, side, job).result()


def seconds(side: Measurement) -> float:
    return median(step.seconds for step in side.steps)


def describe(name: str, side: Measurement, limit: float) -> None:
    def each(value: Callable[[Step], object]) -> str:
        return ", ".join(str(value(step)) for step in side.steps)

    print(f"  {name:<10}{seconds(side):7.2f} s a step ({each(lambda s: round(s.seconds, 2))})")
    notes = [
        f"{seconds(side) / limit:.2f}x its FLOP limit of {limit:.2f} s",
        f"prompt tokens {each(lambda s: s.prompt_tokens)}; "
        f"completion tokens {each(lambda s: sum(s.completion_lengths))}",
        f"peak memory {side.peak_megabytes / 1e3:.2f} GB",
    ]
    if (saving := side.saving_peak_megabytes or 0) > 1.01 * side.peak_megabytes:
        notes[-1] += f"; writing the checkpoint (not timed) raises it to {saving / 1e3:.2f} GB"
    if phases := side.steps[0].phases:
        notes.append(
            ", ".join(f"{p} {median(s.phases[p] for s in side.steps):.2f} s" for p in phases)
        )
    print("\n".join(f"{'':<14}{note}" for note in notes), flush=True)


def compare(ours: Measurement, theirs: Measurement, targets: Workload) -> dict[str, float]:
    def verdict(target: str, met: bool) -> str:
        return f"  (target {target}x: {'met' if met else 'MISSED'})"

    if [s.prompt_tokens for s in ours.steps] != [s.prompt_tokens for s in theirs.steps]:
        raise AssertionError("the two sides were given different prompt tokens")
    speed_up, memory = seconds(theirs) / seconds(ours), ours.peak_megabytes / theirs.peak_megabytes
    fast = (
        verdict(f">= {targets.speed_up}", speed_up >= targets.speed_up) if targets.speed_up else ""
    )
    small = verdict(f"<= {targets.memory}", memory <= targets.memory) if targets.memory else ""
    print(f"  we are {speed_up:.2f}x as fast{fast}\n  we take {memory:.2f}x the memory{small}")
    return {"speed_up": speed_up, "memory_ratio": memory}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"{', '.join(WORKLOADS)}; all by default")
    add("--gsm8k", type=Path, help="GSM8K as JSON Lines, with a `question` on each line")
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    add("--steps", type=int, default=3, help="timed steps, after one to warm up")
    add("--prompts", type=int, default=4, help="in a step; the targets are for 4")
    add("--model", help="in place of the workload's")
    add("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16, 32), help="to tune the peer")
    add("--trl-features", nargs="*", choices=TRL_FEATURES, help="in place of its fastest")
    add(
        "--settings", type=json.loads, default={}, help="JSON for our config, such as a LoRA's rank"
    )
    add("--save", type=Path, help="write every figure to this JSON file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if options.settings and options.sides != ["rl_engine"]:
        parser.error("--settings needs --sides rl_engine, as TRL would not get them")
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    if options.gsm8k is None:
        for name in NEED_GSM8K.intersection(options.workloads):
            parser.error(f"{name} needs --gsm8k: its questions do not come with this repository")
        if not options.workloads:
            print("Leaving out math and hybrid: they need GSM8K's questions, given with --gsm8k.")
            options.workloads = [name for name in WORKLOADS if name not in NEED_GSM8K]
    elif not options.gsm8k.is_file():
        parser.error(f"--gsm8k: no such file: {options.gsm8k}")
    return options


def run(name: str, model: str, options: argparse.Namespace, rate: float) -> dict[str, Any]:
    """Time one workload on each side, print the figures and return them."""
    workload, flops = WORKLOADS[name], flop_counter(model)
    job = Job(
        model,
        rows_of(name, options.gsm8k, options.prompts * (options.steps + 1)),
        options.prompts,
        workload.max_new_tokens,
        options.trl_micro_batch or workload.trl_micro_batch,
        workload.trl_features if options.trl_features is None else (*options.trl_features,),
        torch.get_num_threads(),
        options.settings,
        count_shapes.PROCESSOR if name == "images" else None,
    )
    print(
        f"\n{name}: {options.prompts} prompts x {GROUP} completions of up to "
        f"{job.max_new_tokens} tokens from {options.model or workload.model}; TRL in micro-batches "
        f"of {job.trl_micro_batch}, with {' and '.join(job.trl_features) or 'no further feature'}",
        flush=True,
    )
    sides: dict[str, Measurement] = {}
    saved: dict[str, Any] = {"model": model, "trl_micro_batch": job.trl_micro_batch}
    for side in options.sides:
        sides[side] = in_fresh_process(side, job)
        limit = median(map(flops, sides[side].steps)) / rate
        describe(side, sides[side], limit)
        saved[side] = asdict(sides[side]) | {"limit_seconds": limit}
    if len(sides) == len(SIDES):
        saved |= compare(sides["rl_engine"], sides["trl"], workload)
        best = seconds(sides["trl"]) / saved["rl_engine"]["limit_seconds"]
        label = f"GRPO step, {name}, {options.prompts} prompts"
        keep(Result("training", label, "TRL", saved["speed_up"], workload.speed_up, best))
    return saved


def main() -> int:
    options = parse()
    machine, rate = measure.machine(), measure.matrix_rate()
    print(f"{machine}\nMatrices multiply at {rate / 1e9:.0f} GFLOP/s")
    saved: dict[str, Any] = {"machine": machine, "matrix_rate": rate}
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            model = options.model or WORKLOADS[name].model
            if model in random_models.MODELS:
                random_models.write_model(Path(folder, model), model)
                model = str(Path(folder, model))
            saved[name] = run(name, model, options, rate)
        if options.save:
            options.save.write_text(json.dumps(saved) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
