"""vLLM in the trainer's process. It holds the device's memory only while it samples."""

import gc
import hashlib
import json
import logging
import math
import os
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.gap import SampleSource
from rl_engine.llm.model import lora, merging, storage
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.parallel.ranks import place_in_job
from rl_engine.llm.vllm import isolation, launch, weights, worker
from rl_engine.llm.vllm.engine import Generation, Request
from rl_engine.llm.vllm.process_groups import private_groups
from rl_engine.runs import rng_state, set_rng_state
from rl_engine.runs.memory import is_out_of_memory

_log = logging.getLogger(__name__)

_SPARE_SHARE = 0.05  # of the GPU, for weights on their way in and for the check of the gap
_RUNNING: list[Callable[[], None]] = []


class ColocatedEngine:
    """An `Engine` that runs vLLM in this process.

    It starts with random weights and takes the policy's from memory, so it reads no checkpoint.
    Under torchrun each rank has one on its own device, which starts, samples and ends by itself.
    """

    def __init__(self, policy: LanguagePolicy, tokenizer: Any, config: RolloutConfig) -> None:
        self._model, self._timeout = policy.model, config.vllm_timeout
        self._device, self._on_gpu = policy.device, policy.device.type == "cuda"
        self._rank, self._ranks = place_in_job()
        self._sampler = SampleSource("vLLM", policy.dtype)
        # vLLM's GPU kernels for adapters take only 16 bits.
        in_fp32 = self._on_gpu and policy.dtype == torch.float32
        rank = None if in_fp32 else weights.adapter_rank(policy.model)
        self._exports = weights.WeightExporter(config.vllm_sync_dir) if rank else None
        self._numbers = count(1)
        self._released = 0  # the bytes of the GPU that its last sleep freed

        self._tokenizer, self._options = tokenizer, _options(policy, config, rank)
        self._policy, self._config = policy, config
        self._open()

    def load(self) -> None:
        """Mark the weights as changed. They are sent when vLLM wakes and has memory for them."""
        self._has_adapter = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        if not self._close.alive:
            self._open()
        if self._on_gpu:
            with self._calling("waking"):
                self._check_free_memory()
        try:
            with self._calling("taking the weights"):
                self._wake()
            yield
        finally:
            if self._close.alive:
                self._sleep()

    def complete(self, requests: Sequence[Request]) -> list[list[Generation]]:
        with self._calling("sampling"):
            return self._complete(requests)

    @contextmanager
    def _calling(self, action: str) -> Iterator[None]:
        """Wrap calls of vLLM. One that fails shuts it down, and the next rollout starts another."""
        with _as_vllm(self._device):
            try:
                yield
            except UserError:
                raise
            except Exception as error:
                with suppress(Exception):
                    self._close()
                if is_out_of_memory(error):
                    raise
                raise UserError(
                    f"vLLM failed while {action}: {_cause(error)}. VLLM_LOGGING_LEVEL=INFO "
                    "shows more"
                ) from error

    def _wake(self) -> None:
        self._llm.wake_up(["weights"])
        self._send_weights()
        self._llm.wake_up(["kv_cache"])
        if not self._llm.reset_prefix_cache():
            raise UserError("vLLM refused to reset its prefix cache, which is of older weights")

    def _complete(self, requests: Sequence[Request]) -> list[list[Generation]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, deadline = self._llm.llm_engine, time.monotonic() + self._timeout
        results: dict[str, list[Generation]] = {}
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
                    raise UserError(
                        f"vLLM did not finish within --vllm-timeout, {self._timeout:g} s"
                    )
                for output in engine.step():
                    if output.finished and output.request_id in names:
                        ordered = sorted(output.outputs, key=lambda choice: choice.index)
                        results[output.request_id] = list(map(self._generation, ordered))
        finally:
            set_rng_state(rng)  # vLLM draws noise from the global generators, and then replaces it.
            if unfinished := [name for name in names if name not in results]:
                with suppress(Exception):  # An engine that has failed must keep its first error.
                    engine.abort_request(unfinished)
        return [results[name] for name in names]

    def _open(self) -> None:
        """Start vLLM, and shut down any earlier one: its process groups and sleep are global."""
        while _RUNNING:
            _RUNNING.pop()()
        gc.collect()  # Otherwise an engine that was shut down may still hold its memory.
        options = self._options
        with _as_vllm(self._device):
            if self._on_gpu and "gpu_memory_utilization" not in options:
                share = _share_of_gpu(self._policy, self._config, self._ranks)
                options["gpu_memory_utilization"] = share
            self._held = [_start(self._model, self._tokenizer, options, self._device, self._rank)]
        self._close = weakref.finalize(self, _shut_down, self._held, self._device)
        _RUNNING.append(self._close)
        self._adapter: Any = None
        self._has_base = self._has_adapter = False
        if self._exports is not None and (reason := self._reason_to_merge(self._exports)):
            _log.warning("vLLM gets the adapter merged into the whole model, since %s", reason)
            self._exports = None
        self._sleep()

    def _reason_to_merge(self, exports: weights.WeightExporter) -> str | None:
        """Return why vLLM cannot apply the adapter itself, or None if it can."""
        if self._llm.llm_engine.vllm_config.lora_config is None:
            return "it has no LoRA for this kind of model"
        folder = str(exports.adapter(self._model))
        with self._calling("trying the adapter"):
            reports = self._llm.collective_rpc(worker.Extension.unapplied_lora, args=(folder,))
        return worker.why_unapplied(reports)

    def _check_free_memory(self) -> None:
        """Raise if the GPU is too full, since vLLM cannot recover from running out as it wakes."""
        free, total = _gpu_memory()
        if free < self._released:
            gc.collect()
            free, total = _gpu_memory()
        if free < self._released:
            share = self._options["gpu_memory_utilization"] - (self._released - free) / total
            raise UserError(
                f"vLLM needs {self._released / 2**30:.1f} GiB of the GPU to wake, and the trainer "
                f"has left {free / 2**30:.1f}. Lower --vllm-memory to "
                f"{max(share - _SPARE_SHARE, 0):.2f}, or use --rollout builtin or vllm-server"
            )

    @property
    def _llm(self) -> Any:
        return self._held[0]

    def _generation(self, choice: Any) -> Generation:
        ids = list(choice.token_ids)
        logprobs = [own[token].logprob for token, own in zip(ids, choice.logprobs, strict=True)]
        return Generation(ids, logprobs, choice.finish_reason, self._sampler)

    def _send_weights(self) -> None:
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
        level = 2 if self._exports is None else 1
        with self._calling("going to sleep"):
            before = _gpu_memory()[0] if self._on_gpu else 0
            self._llm.sleep(level=level)
            self._released = _gpu_memory()[0] - before if self._on_gpu else 0


@contextmanager
def _as_vllm(device: torch.device) -> Iterator[None]:
    """Make vLLM's process groups and its GPU the current ones."""
    on_its_gpu = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with private_groups(), on_its_gpu:
        yield


def _cause(error: Exception) -> str:
    return (" ".join(str(error).split()) or type(error).__name__)[:600]


def _gpu_memory() -> tuple[int, int]:
    """Return the current GPU's free and total bytes, after emptying torch's cache."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()


def _share_of_gpu(policy: LanguagePolicy, config: RolloutConfig, ranks: int) -> float:
    """Return the plan's share, or less if vLLM could not wake beside the trainer's later state.

    vLLM sizes its cache once, before Adam's moments and the reference exist.
    """
    # That state is in fp32, even where the weights here are a copy that is gathered in 16 bits.
    trained = 4.0 * sum(p.numel() for p in policy.model.parameters() if p.requires_grad)
    if config.parallel == "fsdp":
        trained /= ranks
    # A critic's own model is already loaded, and its moments are taken to match the policy's.
    optimizers = 1 if getattr(config, "critic", "shared") == "shared" else 2
    references = 1 if getattr(config, "kl_coef", 0) else 0
    moments = 0.51 if config.optimizer == "adamw-8bit" else 2
    later = trained * (moments * optimizers + references)
    asked = policy.plan.vllm_memory or config.vllm_memory
    free, total = _gpu_memory()
    room = math.floor(100 * ((free - later) / total - _SPARE_SHARE)) / 100
    if room >= asked:
        return asked
    needed = sum(map(storage.count, policy.model.parameters())) * policy.dtype.itemsize
    if room * total <= needed:
        raise UserError(
            f"vLLM's copy of the weights needs {needed / 2**30:.1f} GiB of the GPU, and the "
            f"trainer with its optimiser will leave it {max(room, 0) * total / 2**30:.1f}. Train "
            "an adapter with --lora-rank, or use --rollout builtin or vllm-server"
        )
    _log.warning("vLLM gets %.2f of the GPU, since the optimiser's state will need the rest", room)
    return room


def _write_config_folder(model: Any, tokenizer: Any, cache: Path, dtype: str) -> Path:
    """Write a model's config and tokenizer to a folder under `cache`, named by its content.

    The folder's path is part of the key under which vLLM caches what it compiles.
    """
    inner = model.get_base_model() if lora.has_adapter(model) else model
    config = merging.plain_config(model)
    config.dtype = config.get_text_config().dtype = dtype
    # A multimodal config has two of these flags, and transformers and vLLM may read different ones.
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = _is_tied(inner)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft, digest = Path(scratch, "model"), hashlib.sha256()
        config.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for file in sorted(filter(Path.is_file, draft.rglob("*"))):
            digest.update(file.read_bytes())
        draft.chmod(0o700)
        with suppress(OSError):  # an earlier run has made it
            draft.rename(cache / digest.hexdigest()[:16])
    return cache / digest.hexdigest()[:16]


def _is_tied(model: Any) -> bool:
    head = getattr(model.get_output_embeddings(), "weight", None)
    embedding = model.get_input_embeddings().weight
    if head is None or head.dtype == embedding.dtype or not head.is_floating_point():
        return head is embedding
    # Under FSDP, a tied head is gathered as a copy of the embedding in 16 bits.
    return torch.equal(head, embedding.to(head.dtype))


def _options(
    policy: LanguagePolicy, config: RolloutConfig, lora_rank: int | None
) -> dict[str, Any]:
    on_gpu = policy.device.type == "cuda"
    if policy.device.type not in ("cpu", "cuda"):
        raise UserError(
            f"vLLM shares only the CPU or a CUDA or ROCm GPU with a trainer, not {policy.device}"
        )
    options = launch.engine_options(on_gpu, str(policy.dtype).removeprefix("torch."), lora_rank)
    options |= {"load_format": "dummy", "seed": config.seed % 2**32}
    # With room for more than the threshold, vLLM gives even a short text the long rotation.
    options["max_model_len"] = policy.rope_threshold or -1
    if on_gpu:
        # Like torch's, vLLM's index counts only the GPUs in CUDA_VISIBLE_DEVICES.
        options |= {"enable_sleep_mode": True, "device_ids": [policy.device.index]}
    return options | json.loads(config.vllm_options)


def _start(
    model: Any, tokenizer: Any, options: dict[str, Any], device: torch.device, rank: int
) -> Any:
    # In a process of its own, the engine would get the tensors serialised.
    variables = launch.environment(device.type == "cuda") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if sys.platform == "linux":  # A user's interface is for the ranks. vLLM's groups have no peers.
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # It logs at every sleep and wake.
    try:
        with isolation.starting_vllm(model, variables):
            import vllm

            launch.check_version(vllm.__version__, "the installed vLLM")
            # Every engine takes itself for rank 0, so with one path they would write the same
            # files, and load code that was compiled for another GPU's index.
            own = f"rank-{rank}-{device.type}{device.index or 0}"
            cache = Path(vllm.envs.VLLM_CACHE_ROOT, "rl-engine", own)
            folder = str(_write_config_folder(model, tokenizer, cache, options["dtype"]))
            if options.get("enable_lora") and not _has_lora(folder, options):
                options = options | {"enable_lora": False}
            # From 0.34, that kind of cache caps what torch may allocate in the whole process.
            if hasattr(vllm.EngineArgs, "enable_extensible_kv_cache"):
                options = {"enable_extensible_kv_cache": False} | options
            return vllm.LLM(folder, **options)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"vLLM did not start: {_cause(error)}. VLLM_LOGGING_LEVEL=INFO shows more, and "
            "--vllm-memory and --vllm-options change its settings"
        ) from error


def _has_lora(folder: str, options: dict[str, Any]) -> bool:
    """Return whether vLLM's class for this model supports adapters."""
    from vllm import EngineArgs
    from vllm.model_executor.model_loader import get_model_cls
    from vllm.model_executor.models import supports_lora

    return supports_lora(get_model_cls(EngineArgs(model=folder, **options).create_model_config()))


def _shut_down(held: list[Any], device: torch.device) -> None:
    llm = held.pop()
    with _as_vllm(device):
        try:
            # Asleep, its memory is unmapped, and freeing that would unmap it a second time.
            if llm.llm_engine.is_sleeping():
                llm.wake_up()
        finally:
            llm.llm_engine.engine_core.shutdown()
