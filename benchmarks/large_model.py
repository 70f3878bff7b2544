"""A GRPO step with LoRA on a random bf16 model of Qwen2.5-7B's shape, as stored and in 4 bits.

The model is written to a folder once. Each run loads it by name in a fresh process, and leaves the
memory settings to the plan. The CPU takes one small step. A GPU takes two of 8 prompts of 1,024
tokens x 8 completions of 256, from sparse files that take 3 GB of disk in place of 15.

python -m benchmarks.large_model [FOLDER] [--memory 24GB]
"""

import argparse
import random
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.measure import machine
from benchmarks.peak_memory import Phases, a_gpu, gpu_name, in_fresh_process, sampling_heap
from benchmarks.random_models import number_tokenizer, place_in_batch, random_text, write_checkpoint
from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig, GRPOTrainer
from rl_engine.llm.memory.sizes import parse_size

SHAPE = {
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152_064,
    "tie_word_embeddings": False,
}
STEP_SIZES = {
    "cpu": {"steps": 1, "prompts": 2, "prompt_tokens": 64, "group_size": 4, "new_tokens": 16},
    "cuda": {"steps": 2, "prompts": 8, "prompt_tokens": 1024, "group_size": 8, "new_tokens": 256},
}
MOST_RESIDENT, MOST_HEAP_IN_4_BITS, PLAN_TOLERANCE = 19e9, 9e9, 0.1
# Rounding gives about 3e-5 and 0.03. A sampler with other weights than the trainer's gives over 1.
MOST_GAP = {"cpu": 1e-3, "cuda": 0.1}


class Outcome(NamedTuple):
    steps: list[dict[str, Any]]
    loading_seconds: float
    peaks: dict[str, int]
    heap: dict[str, int]
    reserved: int
    planned: int
    passes: list[int]
    """The tokens of each pass of the last update."""
    unchanged: list[str]
    """The adapter's matrices that are as they began."""


class Figure(NamedTuple):
    label: str
    text: str
    target: str = ""
    met: bool = True


def prepare_folder(options: Namespace) -> Path:
    """Return the model's folder, which is written unless it holds a model already."""
    shape = SHAPE | {"num_hidden_layers": options.layers, "vocab_size": options.vocab}
    sparse = options.device == "cuda"
    name = f"qwen2-{options.layers}-{options.vocab}" + ("-sparse" if sparse else "")
    folder = options.folder or Path(__file__).parents[1] / "build" / name
    if (folder / "config.json").is_file():
        found = transformers.AutoConfig.from_pretrained(folder)
        for key, wanted in shape.items():
            if (value := getattr(found, key, None)) != wanted:
                raise UserError(f"{folder} has {key} {value}, not {wanted}. Name another folder")
        return folder
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and holds no model. Name another folder")
    began = time.perf_counter()
    write_checkpoint(folder, transformers.Qwen2Config(**shape, eos_token_id=None), sparse=sparse)
    print(f"wrote {folder} in {time.perf_counter() - began:.0f} s", flush=True)
    return folder


def limit_gpu(memory: str) -> None:
    """Make torch's allocator fail where a card of that size would."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(parse_size(memory) / total, 1.0))


def adapter_sums(model: Any) -> dict[str, float]:
    """A checksum of each up-projection. These start at 0, and alone move in the first step."""
    named = model.named_parameters()
    return {name: p.detach().abs().sum().item() for name, p in named if "lora_B" in name}


def train(folder: Path, quantize: str, options: Namespace) -> Outcome:
    config = GRPOConfig(
        steps=options.steps,
        prompts_per_step=options.prompts,
        group_size=options.group_size,
        max_new_tokens=options.new_tokens,
        lora_rank=options.lora_rank,
        quantize=quantize,
        device=options.device,
        memory=options.memory,
    )
    draw, count = random.Random(0), options.steps * options.prompts
    texts = [random_text(draw, options.prompt_tokens, options.vocab) for _ in range(count)]
    rows, on_gpu = [{"prompt": text} for text in texts], options.device == "cuda"
    tokenizer = number_tokenizer(options.vocab)
    phases, passes = Phases(on_gpu), []

    def count_tokens(_: Any, inputs: tuple[torch.Tensor]) -> None:
        if phases.current == "backward" and trainer.step == options.steps - 1:
            passes.append(inputs[0].numel())

    with (
        a_gpu(memory=80 * 10**9) if on_gpu else nullcontext(),
        tempfile.TemporaryDirectory() as out,
        nullcontext({}) if on_gpu else sampling_heap(phases) as heap,
        phases.watching(),
    ):
        if on_gpu and options.memory:
            limit_gpu(options.memory)
        began = time.perf_counter()
        trainer = GRPOTrainer(
            str(folder), rows, [place_in_batch], config, out=out, tokenizer=tokenizer
        )
        loading_seconds = time.perf_counter() - began
        trainer.model.get_input_embeddings().register_forward_pre_hook(count_tokens)
        before = adapter_sums(trainer.model)
        steps = list(trainer.steps())
        unchanged = [name for name, x in adapter_sums(trainer.model).items() if x == before[name]]
    memory = phases.peaks, heap, phases.reserved, trainer.plan.peak
    return Outcome(steps, loading_seconds, *memory, passes, unchanged)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def peak_figure(label: str, peaks: dict[str, int], most: float | None = None) -> Figure:
    peak = max(peaks.values())
    by_phase = ", ".join(f"{phase} {size / 1e9:.2f}" for phase, size in peaks.items())
    target = f"< {most / 1e9:.0f} GB" if most else ""
    return Figure(label, f"{gigabytes(peak)}: {by_phase}", target, not most or peak < most)


def memory_figures(outcome: Outcome, quantize: str, options: Namespace) -> Iterator[Figure]:
    if options.device == "cuda":
        yield peak_figure("peak allocated", outcome.peaks)
        yield Figure("peak reserved", gigabytes(outcome.reserved))
    else:
        whole = (options.layers, options.vocab) == (SHAPE["num_hidden_layers"], SHAPE["vocab_size"])
        resident = MOST_RESIDENT if whole and quantize == "none" else None
        yield peak_figure("peak resident", outcome.peaks, resident)
        heap = MOST_HEAP_IN_4_BITS if whole and quantize == "nf4" else None
        yield peak_figure("peak heap", outcome.heap, heap)
    error = outcome.planned / max(outcome.peaks.values()) - 1
    text, target = f"{gigabytes(outcome.planned)}, {error:+.1%}", f"within {PLAN_TOLERANCE:.0%}"
    yield Figure("planned", text, target, abs(error) <= PLAN_TOLERANCE)


def step_figures(outcome: Outcome, options: Namespace) -> Iterator[Figure]:
    """The time, and the evidence that the steps did all of their work."""
    steps, last = outcome.steps, outcome.steps[-1]
    parts = ", ".join(
        f"{p} {last[f'{p}_seconds']:.1f}" for p in ("rollout", "backward", "optimizer")
    )
    yield Figure("loading", f"{outcome.loading_seconds:.1f} s")
    yield Figure(f"step {last['step']}", f"{last['step_seconds']:.1f} s: {parts}")
    # A completion's last token is predicted, and never run.
    least = options.prompts * (
        options.prompt_tokens + options.group_size * (options.new_tokens - 1)
    )
    ran = f"{sum(outcome.passes):,} in {len(outcome.passes)} pass(es)"
    yield Figure("tokens updated", f"{ran}; {least:,} if each prompt runs once")
    length = min(step["completion_length"] for step in steps)
    yield Figure("completions", f"{length:g} tokens", "all", length == options.new_tokens)
    norm = min(step["grad_norm"] for step in steps)
    yield Figure("grad_norm", f"{norm:.3g}", "> 0", norm > 0)
    unchanged = f"{len(outcome.unchanged)} matrices unchanged"
    yield Figure("adapter", unchanged, "none", not outcome.unchanged)
    gap, most = max(step["logprob_gap"] for step in steps), MOST_GAP[options.device]
    yield Figure("logprob_gap", f"{gap:.2g}", f"< {most}", gap < most)


def report(folder: Path, quantize: str, options: Namespace) -> bool:
    """Run and print one setting of `--quantize`, and return whether it met its targets."""
    print(f"\n--quantize {quantize}", flush=True)
    try:
        outcome = in_fresh_process(train, folder, quantize, options)
    except (UserError, BrokenProcessPool) as error:  # The system kills what does not fit.
        print(f"  FAILED: {error}")
        return False
    figures = [*memory_figures(outcome, quantize, options), *step_figures(outcome, options)]
    for label, text, target, met in figures:
        verdict = target and f"  (target {target}: {'met' if met else 'MISSED'})"
        print(f"  {label:<16}{text}{verdict}", flush=True)
    return all(figure.met for figure in figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, kinds = parser.add_argument, ["none", "nf4"]
    add("folder", nargs="?", type=Path, help="where the model is kept; by default under build/")
    add("--quantize", nargs="+", choices=kinds, default=kinds, help="both by default")
    add("--memory", help="what the run may use, such as 24GB; a GPU's allocator is held to it")
    add("--device", choices=list(STEP_SIZES), help="with no GPU, cuda is the tests' stand-in")
    add("--layers", type=int, default=SHAPE["num_hidden_layers"])
    add("--vocab", type=int, default=SHAPE["vocab_size"])
    add("--lora-rank", type=int, default=16)
    for name, size in STEP_SIZES["cpu"].items():
        defaults = f"{size} on the CPU, {STEP_SIZES['cuda'][name]} on a GPU"
        add(f"--{name.replace('_', '-')}", type=int, help=defaults)
    add("--write-only", action="store_true", help="write the model, and take no step")
    options = parser.parse_args()
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    for name, size in STEP_SIZES[options.device].items():
        if getattr(options, name) is None:
            setattr(options, name, size)
    try:
        if options.memory:
            parse_size(options.memory)
        folder = prepare_folder(options)
    except UserError as error:
        parser.error(str(error))
    if options.write_only:
        return 0
    print(gpu_name() if options.device == "cuda" else machine())
    completions = f"{options.group_size} completions of {options.new_tokens}"
    print(f"{options.layers} layers and a vocabulary of {options.vocab:,}")
    print(f"{options.prompts} prompts of {options.prompt_tokens:,} tokens x {completions}")
    verdicts = [report(folder, quantize, options) for quantize in options.quantize]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
