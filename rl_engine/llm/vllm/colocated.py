"""vLLM in the trainer's process. It holds the device's memory only while it samples."""

import copy
import gc
import json
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch

from rl_engine.errors import UserError
from rl_engine.llm import lora
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.gap import Sampler
from rl_engine.llm.policy import Policy
from rl_engine.llm.vllm import launch, weights
from rl_engine.llm.vllm.engine import Draw, Request
from rl_engine.runs import rng_state, set_rng_state

# vLLM on the CPU sets these for workers that it does not have here; our children would get them.
_OVERWRITTEN = ("LD_PRELOAD", "LOCAL_WORLD_SIZE")
_RUNNING: list[Callable[[], None]] = []


class Colocated:
    """Starts with random weights and takes the policy's from memory, so it reads no checkpoint."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        self._model, self._timeout = policy.model, config.vllm_timeout
        self._on_gpu = policy.device.type == "cuda"
        self._sampler = Sampler("vLLM", policy.dtype)
        # vLLM's GPU kernels for adapters take only 16 bits.
        in_fp32 = self._on_gpu and policy.dtype == torch.float32
        rank = None if in_fp32 else weights.adapter_rank(policy.model)
        self._exports = weights.Exports(config.vllm_sync_dir) if rank else None
        self._numbers = count(1)

        self._tokenizer, self._options = tokenizer, _options(policy, config, rank)
        self._open()

    def load(self) -> None:
        """The weights go in as vLLM wakes, when there is memory for them."""
        self._has_adapter = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        if not self._close.alive:
            self._open()
        if self._on_gpu:
            torch.cuda.empty_cache()
        try:
            self._llm.wake_up(["weights"])
            self._send()
            self._llm.wake_up(["kv_cache"])
            if not self._llm.reset_prefix_cache():
                raise UserError("vLLM refused to reset its prefix cache, which is of older weights")
            yield
        finally:
            self._sleep()

    def complete(self, requests: Sequence[Request]) -> list[list[Draw]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, deadline = self._llm.llm_engine, time.monotonic() + self._timeout
        results: dict[str, list[Draw]] = {}
        names, rng = [str(next(self._numbers)) for _ in requests], rng_state()
        try:
            for name, (prompt, options) in zip(names, requests, strict=True):
                parameters = SamplingParams(**options, output_kind=RequestOutputKind.FINAL_ONLY)
                inputs = {"prompt_token_ids": prompt}
                try:
                    engine.add_request(name, inputs, parameters, lora_request=self._adapter)
                except Exception as error:  # its errors for a bad request share no base class
                    raise UserError(f"vLLM refused a request: {error}") from error
            # LLM.generate is this loop without a time limit.
            while len(results) < len(names):
                if time.monotonic() > deadline:
                    raise UserError(f"vLLM did not finish within vllm_timeout, {self._timeout:g} s")
                for output in engine.step():
                    if output.finished and output.request_id in names:
                        ordered = sorted(output.outputs, key=lambda choice: choice.index)
                        results[output.request_id] = list(map(self._draw, ordered))
        finally:
            set_rng_state(rng)  # it draws noise that it then replaces with each request's own
            if unfinished := [name for name in names if name not in results]:
                engine.abort_request(unfinished)
        return [results[name] for name in names]

    def _open(self) -> None:
        """vLLM's process groups and sleep mode are global, so the last one started gives way."""
        while _RUNNING:
            _RUNNING.pop()()
        folder = tempfile.TemporaryDirectory(prefix="rl-engine-vllm-")
        _describe(self._model, self._tokenizer, folder.name)
        self._held = [_start(folder.name, self._options, self._on_gpu)]
        self._close = weakref.finalize(self, _shut_down, self._held, folder)
        _RUNNING.append(self._close)
        self._adapter: Any = None
        self._has_base = self._has_adapter = False
        self._sleep()

    @property
    def _llm(self) -> Any:
        return self._held[0]

    def _draw(self, choice: Any) -> Draw:
        ids = list(choice.token_ids)
        logprobs = [own[token].logprob for token, own in zip(ids, choice.logprobs, strict=True)]
        return Draw(ids, logprobs, choice.finish_reason, self._sampler)

    def _send(self) -> None:
        if not self._has_base:
            tensors = weights.named_weights(
                self._model, self._sampler.dtype, merged=self._exports is None
            )
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
            self._has_base = self._exports is not None
        if self._exports is not None and not self._has_adapter:
            from vllm.lora.request import LoRARequest

            if self._adapter is not None:
                self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
            number, folder = next(self._numbers), self._exports.adapter(self._model)
            self._adapter = LoRARequest(f"adapter-{number}", number, str(folder))
            self._has_adapter = True

    def _sleep(self) -> None:
        # Level 2 drops the weights. Level 1 parks them on the host, for a base that never changes.
        self._llm.sleep(level=2 if self._exports is None else 1)


def _describe(model: Any, tokenizer: Any, folder: str) -> None:
    """All of a model's folder but its weights."""
    inner = model.get_base_model() if lora.has_adapter(model) else model
    config = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _options(policy: Policy, config: RolloutConfig, lora_rank: int | None) -> dict[str, Any]:
    on_gpu = policy.device.type == "cuda"
    if policy.device.type not in ("cpu", "cuda") or policy.device.index:
        raise UserError(
            f"vLLM shares only the CPU or the first GPU with a trainer, not {policy.device}. "
            "Choose the GPU with CUDA_VISIBLE_DEVICES"
        )
    options = launch.engine_options(on_gpu, str(policy.dtype).removeprefix("torch."), lora_rank)
    options |= {"load_format": "dummy", "seed": config.seed % 2**32, "max_model_len": -1}
    if on_gpu:
        options |= {"enable_sleep_mode": True, "gpu_memory_utilization": config.vllm_memory}
    return options | json.loads(config.vllm_options)


def _start(folder: str, options: dict[str, Any], on_gpu: bool) -> Any:
    # In a process of its own, the engine would get the tensors serialised.
    os.environ |= launch.environment(on_gpu) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it has news at every sleep and wake
    gc.collect()  # or an engine that was shut down may still hold its memory
    variables, rng = {name: os.environ.get(name) for name in _OVERWRITTEN}, rng_state()
    try:
        import vllm

        return vllm.LLM(folder, **options)
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(
            f"vLLM did not start: {cause:.600}. VLLM_LOGGING_LEVEL=INFO shows more, and "
            "vllm_memory and vllm_options change its settings"
        ) from error
    finally:
        set_rng_state(rng)  # it seeds the global generators
        for name, value in variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _shut_down(held: list[Any], folder: "tempfile.TemporaryDirectory[str]") -> None:
    try:
        held.pop().llm_engine.engine_core.shutdown()
    finally:
        folder.cleanup()
