"""A GRPO step on the CPU beside TRL's GRPOTrainer: 4 prompts x 8 completions, fp32, no KL.

python -m benchmarks.grpo_step --gsm8k test.jsonl [math short]
"""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import grpo_sides, measure
from benchmarks.grpo_sides import GROUP, SIDES, TRL_FEATURES, Job, Measurement, Step
from benchmarks.results import Result, keep


@dataclass(frozen=True)
class Workload:
    max_new_tokens: int
    trl_micro_batch: int
    trl_features: tuple[str, ...]
    speed_up: float
    """Target: TRL's time over ours."""
    memory: float | None = None
    """Target: our peak memory over TRL's."""


WORKLOADS = {
    "math": Workload(64, 8, ("compile",), 4.8, memory=0.5),
    "short": Workload(12, 32, ("compile",), 6.5),
}


def questions(workload: str, gsm8k: Path, count: int) -> list[str]:
    """A step's prompts all differ."""
    if workload == "math":
        texts = [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
    else:
        sums = [(a, b) for a in (7, 8, 9, 6) for b in (5, 6, 7, 8)]
        sums += [(a, b) for a in range(10) for b in range(10) if (a, b) not in sums]
        texts = [f"What is {a} + {b}? Answer with just the number." for a, b in sums]
    return list(islice(cycle(texts), count))


def flop_counter(name: str) -> Callable[[Step], float]:
    """The arithmetic of a step for a dense model, with each prompt once and no padding."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    matrices = sum(p.numel() for p in model.base_model.parameters() if p.ndim == 2)
    layers = matrices - model.get_input_embeddings().weight.numel()
    head = model.get_output_embeddings().weight.numel()
    per_pair = 2 * config.num_hidden_layers * config.hidden_size

    def flops(step: Step) -> float:
        prompts = len(step.completion_lengths) // GROUP
        prompt = step.prompt_tokens / prompts
        fed = [length - 1 for length in step.completion_lengths]  # The last token is only scored.
        pairs = prompts * prompt**2 / 2 + sum(n * (prompt + n / 2) for n in fed)
        forward = layers * (step.prompt_tokens + sum(fed)) + head * (prompts + sum(fed))
        # Two FLOPs a product; one pass to sample, one to score, and two for the gradients.
        return 2 * 4 * (forward + per_pair * pairs)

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
    fast = verdict(f">= {targets.speed_up}", speed_up >= targets.speed_up)
    small = verdict(f"<= {targets.memory}", memory <= targets.memory) if targets.memory else ""
    print(f"  we are {speed_up:.2f}x as fast{fast}\n  we take {memory:.2f}x the memory{small}")
    return {"speed_up": speed_up, "memory_ratio": memory}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help="math, short; both by default")
    add("--gsm8k", type=Path, help="GSM8K as JSON Lines, with a `question` on each line")
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    add("--steps", type=int, default=3, help="timed steps, after one to warm up")
    add("--prompts", type=int, default=4, help="in a step; the targets are for 4")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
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
        if "math" in options.workloads:
            parser.error("math needs --gsm8k: its questions do not come with this repository")
        if not options.workloads:
            print("Running short alone: math needs GSM8K's questions, given with --gsm8k.")
        options.workloads = ["short"]
    elif not options.gsm8k.is_file():
        parser.error(f"--gsm8k: no such file: {options.gsm8k}")
    return options


def main() -> int:
    options = parse()
    machine, flops, rate = measure.machine(), flop_counter(options.model), measure.matrix_rate()
    print(f"{machine}\n{options.model}; matrices multiply at {rate / 1e9:.0f} GFLOP/s")
    saved: dict[str, Any] = {"machine": machine, "model": options.model, "matrix_rate": rate}
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        job = Job(
            options.model,
            questions(name, options.gsm8k, options.prompts * (options.steps + 1)),
            options.prompts,
            workload.max_new_tokens,
            options.trl_micro_batch or workload.trl_micro_batch,
            workload.trl_features if options.trl_features is None else (*options.trl_features,),
            torch.get_num_threads(),
            options.settings,
        )
        print(
            f"\n{name}: {options.prompts} prompts x {GROUP} completions of up to "
            f"{job.max_new_tokens} tokens; TRL in micro-batches of {job.trl_micro_batch}, "
            f"with {' and '.join(job.trl_features) or 'no further feature'}",
            flush=True,
        )
        sides, saved[name] = {}, {"trl_micro_batch": job.trl_micro_batch}
        for side in options.sides:
            sides[side] = in_fresh_process(side, job)
            limit = median(map(flops, sides[side].steps)) / rate
            describe(side, sides[side], limit)
            saved[name][side] = asdict(sides[side]) | {"limit_seconds": limit}
        if len(sides) == len(SIDES):
            saved[name] |= compare(sides["rl_engine"], sides["trl"], workload)
            lead = saved[name]["speed_up"]
            best = seconds(sides["trl"]) / saved[name]["rl_engine"]["limit_seconds"]
            label = f"GRPO step, {name}, {options.prompts} prompts"
            keep(Result("training", label, "TRL", lead, workload.speed_up, best))
        if options.save:
            options.save.write_text(json.dumps(saved) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
