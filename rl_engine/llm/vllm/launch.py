"""The versions, options and environment that vLLM needs, in this process or as a server."""

import importlib.metadata
import ipaddress
import os
import re
import sys
from typing import Any

from rl_engine.errors import UserError, require

KEY_VARIABLE = "VLLM_API_KEY"
WORKER_EXTENSION = "rl_engine.llm.vllm.worker.Extension"
_OLDEST, _NEWEST = (0, 32), (0, 35)
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_CPU_CACHE_BYTES = 1 << 30  # left alone, vLLM takes most of the machine's memory


def check_installed(what: str) -> None:
    """Raise unless a supported vLLM is installed. `what` names the setting that needs it."""
    require("vllm", "vllm", f"{what} needs vLLM")
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return  # a source tree, or a build of another name, is checked once it is imported
    check_version(version, "the installed vLLM")


def check_version(version: str, whose: str) -> None:
    """Raise for an unsupported release. Each has changed how weights reload or memory is shared."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not _OLDEST <= release <= _NEWEST:
        supported = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
        raise UserError(
            f"{whose} is version {version}, and {supported} are supported. Install one of those "
            "with: pip install 'rl-engine[vllm]'"
        )


def environment(on_gpu: bool) -> dict[str, str]:
    """Return the variables to set for vLLM, except those that the user has set.

    They keep all of its traffic on this machine.
    """
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if not on_gpu:
        defaults["TORCH_COMPILE_DISABLE"] = "1"
    return {name: value for name, value in defaults.items() if name not in os.environ}


def engine_options(on_gpu: bool, dtype: str, lora_rank: int | None) -> dict[str, Any]:
    """Return the keywords for `vllm.LLM`, which are also the server's flags."""
    options: dict[str, Any] = {
        "dtype": dtype,
        "logprobs_mode": "processed_logprobs",  # raw ones lack the temperature
        "generation_config": "vllm",  # and not the model's own sampling defaults
        "enable_prefix_caching": True,
        "language_model_only": True,  # a multimodal model needs no towers for text
    }
    if not on_gpu:
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        # After part of a prompt, vLLM rewinds the request's generator in a way that only CUDA has.
        options["enable_chunked_prefill"] = False
    if lora_rank is not None:
        if (slot := lora_slot(lora_rank)) is None:
            raise UserError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}, got {lora_rank}")
        options |= {"enable_lora": True, "max_lora_rank": slot}
    return options


def lora_slot(rank: int) -> int | None:
    """Return the smallest of vLLM's adapter sizes that holds this rank, or None."""
    return next((slot for slot in _LORA_RANKS if slot >= rank), None)


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or localhost. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
