"""The built-in rollout beside vLLM on the CPU, in tokens a second: 4 prompts x 8 completions of 64.

.venv-vllm/bin/python -m benchmarks.decoding --gsm8k test.jsonl [--precision bf16] [--one-row]
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks import measure

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
VLLM_FEATURES = ("compile", "intel-openmp", "small-blocks")
INTEL_OPENMP = Path(sys.prefix, "lib", "libiomp5.so")

Generate = Callable[[int, int, float], list[list[float]]]
"""Takes the completions for a prompt, their length and the temperature, and gives log-probs."""


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[list[int]]
    completions: int
    tokens: int
    precision: str
    threads: int
    rounds: int
    vllm_features: tuple[str, ...]

    @property
    def rows(self) -> int:
        return len(self.prompts) * self.completions


class Timing(NamedTuple):
    start_up: float
    """Seconds to load, compile and warm up."""
    prefill: list[float]
    """Seconds for completions of one token, in each round."""
    rollout: list[float]
    """Seconds for whole completions, in each round."""
    likeliest: list[float]
    """The log-prob of the likeliest token after each prompt."""

    @property
    def decoding(self) -> float:
        return median(self.rollout) - median(self.prefill)


@contextmanager
def ours(job: Job) -> Iterator[Generate]:
    """The engine as a trainer sets it up, over trainable weights."""
    from rl_engine.llm import GRPOConfig
    from rl_engine.llm.generation import own_rollout
    from rl_engine.llm.model import loading
    from rl_engine.llm.model.policy import LanguagePolicy
    from rl_engine.llm.rollout.sampling import SamplingParams
    from rl_engine.llm.samples import Segment
    from rl_engine.runs.memory import reusing_memory

    config = GRPOConfig(precision=job.precision, device="cpu", rollout_batch_size=job.rows)
    policy = LanguagePolicy(loading.load_model(job.model, torch.device("cpu"), config), config)
    rollout = own_rollout(policy, None, config)

    def generate(completions: int, tokens: int, temperature: float) -> list[list[float]]:
        sampling = SamplingParams(
            completions=completions,
            max_new_tokens=tokens,
            stop_ids=frozenset(),
            temperature=temperature,
        )
        samples = rollout.generate([Segment(ids) for ids in job.prompts], sampling, 0)
        return [sample.logprobs for sample in samples]

    with reusing_memory():
        yield generate


@contextmanager
def vllm(job: Job) -> Iterator[Generate]:
    """vLLM with no work that ours does not do: no text, no seed for each request, and no server."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        job.model,
        dtype=str(DTYPES[job.precision]).removeprefix("torch."),
        enforce_eager="compile" not in job.vllm_features,
        # A group shares its prompt only in whole blocks, and those hold 128 tokens by default.
        **({"block_size": 32} if "small-blocks" in job.vllm_features else {}),
        enable_prefix_caching=True,
        max_model_len=max(map(len, job.prompts)) + job.tokens,
        kv_cache_memory_bytes=1 << 30,
        generation_config="vllm",
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )

    def generate(completions: int, tokens: int, temperature: float) -> list[list[float]]:
        if not llm.reset_prefix_cache():  # In training, each rollout has new weights.
            raise AssertionError("vLLM kept the prompts of the last round")
        sampling = SamplingParams(
            n=completions,
            max_tokens=tokens,
            temperature=temperature,
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
        )
        prompts = [{"prompt_token_ids": ids} for ids in job.prompts]
        return [
            [own[token].logprob for token, own in zip(x.token_ids, x.logprobs, strict=True)]
            for output in llm.generate(prompts, sampling, use_tqdm=False)
            for x in output.outputs
        ]

    try:
        yield generate
    finally:
        llm.llm_engine.engine_core.shutdown()


def vllm_environment(job: Job) -> dict[str, str]:
    from rl_engine.llm.vllm import launch

    # With a process for the engine, vLLM keeps one core back from the model.
    variables = launch.environment(on_gpu=False) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    variables["VLLM_LOGGING_LEVEL"] = os.environ.get("VLLM_LOGGING_LEVEL", "ERROR")
    if "compile" in job.vllm_features:
        variables["TORCH_COMPILE_DISABLE"] = "0"
    if "intel-openmp" in job.vllm_features:  # as its makers advise on x86
        variables["LD_PRELOAD"] = str(INTEL_OPENMP)
    return variables


SIDES = {"rl_engine": ours, "vllm": vllm}


def time_side(side: str, job: Job) -> Timing:
    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        logprobs = generate(job.completions, tokens, 1.0)
        elapsed = time.perf_counter() - began
        if list(map(len, logprobs)) != [tokens] * job.rows:
            raise AssertionError(f"{side} did not draw {job.rows} completions of {tokens} tokens")
        return elapsed

    began = time.perf_counter()
    torch.set_num_threads(job.threads)
    with SIDES[side](job) as generate:
        if torch.get_num_threads() != job.threads:
            raise AssertionError(f"{side} has {torch.get_num_threads()} threads, not {job.threads}")
        likeliest = [first for (first,) in generate(1, 1, 0.0)]
        seconds(job.tokens)
        start_up = time.perf_counter() - began
        prefill, rollout = zip(
            *[(seconds(1), seconds(job.tokens)) for _ in range(job.rounds)], strict=True
        )
    return Timing(start_up, list(prefill), list(rollout), likeliest)


def in_fresh_process(variables: Mapping[str, str], function: Callable[..., Any], *args: Any) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def limit(job: Job) -> float:
    """Print the least time that the decoding steps of a dense model could take, and return it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config, dtype = AutoConfig.from_pretrained(job.model), DTYPES[job.precision]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    steps = job.tokens - 1  # The first token comes from the prefill.
    context = sum(map(len, job.prompts)) / len(job.prompts) + job.tokens / 2
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * head_size * context
    flops, size = 2 * job.rows * (weights + attention), weights * dtype.itemsize

    rate, data = measure.matrix_rate(dtype), torch.ones(size // 4096, 1024)
    reads = {"sum": data.sum, "mv": partial(torch.mv, data, torch.ones(1024))}
    bandwidth = data.nbytes / min(measure.medians(reads, 5).values())
    print(
        f"  a step takes at least {1e3 * flops / rate:.2f} ms for {flops / 1e9:.2f} GFLOP at "
        f"{rate / 1e9:.0f} GFLOP/s, and {1e3 * size / bandwidth:.2f} ms for {size / 1e6:.0f} MB of "
        f"weights at {bandwidth / 1e9:.1f} GB/s"
    )
    least = steps * max(flops / rate, size / bandwidth)
    print(f"  {'limit':<10}{job.rows * steps / least:8.0f} tokens/s in decoding", flush=True)
    return least


def describe(side: str, job: Job, timing: Timing, least: float) -> None:
    steps, whole = job.tokens - 1, median(timing.rollout)
    print(
        f"  {side:<10}{job.rows * steps / timing.decoding:8.0f} tokens/s in decoding: "
        f"{1e3 * timing.decoding / steps:.2f} ms a step, {timing.decoding / least:.2f}x the limit\n"
        f"  {'':<10}{job.rows * job.tokens / whole:8.0f} tokens/s with the prefill, which takes "
        f"{median(timing.prefill):.2f} s of {whole:.2f} "
        f"({', '.join(f'{x:.2f}' for x in timing.rollout)})\n"
        f"  {'':<19}start-up and warm-up (not counted) {timing.start_up:.0f} s",
        flush=True,
    )


def compare(job: Job, own: Timing, theirs: Timing) -> None:
    gap = max(abs(a - b) for a, b in zip(own.likeliest, theirs.likeliest, strict=True))
    if not gap < (1e-3 if job.precision == "fp32" else 0.3):
        raise AssertionError(f"the two sides give log-probs that are {gap:.3g} apart")
    print(
        f"  we are {theirs.decoding / own.decoding:.2f}x as fast in decoding, and "
        f"{median(theirs.rollout) / median(own.rollout):.2f}x with the prefill"
    )


def encode(model: str, questions: list[str]) -> list[list[int]]:
    from transformers import AutoTokenizer

    chats = [[{"role": "user", "content": question}] for question in questions]
    return AutoTokenizer.from_pretrained(model).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )


def parse() -> tuple[Job, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gsm8k", type=Path, required=True, help="JSON Lines, with a `question` on each line")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--precision", choices=DTYPES, default="fp32")
    add("--one-row", action="store_true", help="one completion of one prompt")
    add("--tokens", type=int, default=64, help="in each completion")
    add("--rounds", type=int, default=5, help="timed, after one to warm up")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    add("--vllm-features", nargs="*", choices=VLLM_FEATURES, help="to tune the peer")
    options = parser.parse_args()
    for name, least in {"tokens": 2, "rounds": 1, "threads": 1}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(options, name)}")
    if "vllm" in options.sides and not find_spec("vllm"):
        parser.error("vLLM is not installed: run `make vllm-env`, and use .venv-vllm/bin/python")
    features = options.vllm_features
    if features is None:
        features = [x for x in VLLM_FEATURES if x != "intel-openmp" or INTEL_OPENMP.exists()]
    elif "intel-openmp" in features and not INTEL_OPENMP.exists():
        parser.error(f"intel-openmp needs {INTEL_OPENMP}")
    prompts, completions = (1, 1) if options.one_row else (4, 8)
    try:
        lines = options.gsm8k.read_text().splitlines()
        questions = [json.loads(lines[i])["question"] for i in range(prompts)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"--gsm8k: cannot read {prompts} questions from {options.gsm8k}: {error!r}")
    job = Job(
        options.model,
        encode(options.model, questions),
        completions,
        options.tokens,
        options.precision,
        options.threads,
        options.rounds,
        tuple(features),
    )
    return job, options.sides


def main() -> None:
    job, sides = parse()
    torch.set_num_threads(job.threads)
    print(measure.machine())
    print(
        f"{job.model} in {job.precision}: {job.completions} x {job.tokens} tokens after prompts of "
        f"{', '.join(str(len(ids)) for ids in job.prompts)}; median of {job.rounds}; "
        f"vLLM's features: {', '.join(job.vllm_features) or 'none'}"
    )
    least, timings = limit(job), {}
    for side in sides:
        variables = {"OMP_NUM_THREADS": str(job.threads)}
        variables |= vllm_environment(job) if side == "vllm" else {}
        timings[side] = in_fresh_process(variables, time_side, side, job)
        describe(side, job, timings[side], least)
    if len(timings) == len(SIDES):
        compare(job, timings["rl_engine"], timings["vllm"])


if __name__ == "__main__":
    main()
