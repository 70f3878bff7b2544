"""`rl-engine serve MODEL`."""

import json
import os
import socket
import sys
from dataclasses import dataclass
from typing import Literal

import tyro

from rl_engine.errors import UserError
from rl_engine.llm.vllm import launch
from rl_engine.settings import Settings

_ENTRY = "vllm.entrypoints.launchers.api_server.entry"
# From 0.34, vLLM would take all of the GPU, and leave none for the weights that arrive.
_GPU_SHARE = 0.9
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# What the check of the address, or a trainer's log-probs, depend on.
_OURS = ("host", "port", "model", "api-key", "grpc", "logprobs-mode", "generation-config")


@dataclass(frozen=True, kw_only=True)
class Serve(Settings):
    """Start a vLLM server for --rollout vllm-server. What follows `--` is passed on to vLLM."""

    model: tyro.conf.Positional[str]
    """The model that is to be trained, or an adapter's base: a hub name or a folder."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs VLLM_API_KEY or --accept-risk."""
    port: int = 8000
    """The port to listen on."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, fp16 on another and fp32 on a CPU, as in training."""
    lora_rank: int | None = None
    """Take adapters up to this rank, so that a LoRA run sends its adapter alone."""
    nccl: bool = False
    """Also take weights over NCCL, for --vllm-sync nccl."""
    accept_risk: bool = False
    """Listen beyond loopback with no key, so that whoever reaches the port controls the server."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("port", 1 <= self.port <= 65535, "between 1 and 65535")
        self._at_least(1, "lora_rank")


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    pairs_off = (tyro.conf.FlagCreatePairsOff,)
    serve = tyro.cli(Serve, args=argv[:split], prog="rl-engine serve", config=pairs_off)
    check(serve, extra := argv[split + 1 :])
    launch.check_installed("rl-engine serve")
    _check_free(serve.host, serve.port)

    import torch

    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    arguments, variables = command(serve, extra, on_gpu, has_bf16)
    host = f"[{serve.host}]" if ":" in serve.host else serve.host
    print(f"train with: --rollout vllm-server --vllm-url http://{host}:{serve.port}", flush=True)
    # In this process's place, so that signals and the exit code are vLLM's own.
    os.execve(sys.executable, arguments, os.environ | variables)


def check(serve: Serve, extra: list[str]) -> None:
    if not (launch.is_loopback(serve.host) or os.getenv(launch.KEY_VARIABLE) or serve.accept_risk):
        raise UserError(
            f"--host {serve.host!r} is not loopback, and whoever reaches this server can replace "
            f"its weights and call into its workers. Set {launch.KEY_VARIABLE} to a secret, here "
            "and for the trainer, to protect every route; or pass --accept-risk"
        )
    for flag in extra:
        name = flag.partition("=")[0].removeprefix("--").replace("_", "-")
        if flag.startswith("--") and any(ours.startswith(name) for ours in _OURS):
            raise UserError(
                f"{flag.partition('=')[0]} cannot be passed on to vLLM. Give --host and --port "
                f"before the `--`, and a key as {launch.KEY_VARIABLE}; the rest are fixed"
            )
    folder = os.path.expanduser(serve.model)
    if serve.model.startswith(("/", ".", "~")) and not os.path.isdir(folder):
        raise UserError(f"there is no model folder {serve.model}")
    if os.path.exists(os.path.join(folder, "adapter_config.json")):
        raise UserError(f"{serve.model} is an adapter. Serve its base; the trainer sends the rest")
    if _is_quantized(folder):
        raise UserError(
            f"{serve.model} is quantised, and a server must take the trainer's weights in 16 or 32 "
            "bits. Serve the unquantised checkpoint; the trainer sends its own base, dequantised"
        )


def _is_quantized(folder: str) -> bool:
    try:
        with open(os.path.join(folder, "config.json"), "rb") as file:
            return bool(json.load(file).get("quantization_config"))
    except (OSError, ValueError, AttributeError):  # a name on the hub, or for vLLM to report
        return False


def _check_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            # Or the closed connections of a server that has just stopped would count as in use.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise UserError(
            f"cannot listen on port {port} of {host!r}: {error.strerror}. Choose another --port "
            "or --host"
        ) from None


def command(
    serve: Serve, extra: list[str], on_gpu: bool, has_bf16: bool = True
) -> tuple[list[str], dict[str, str]]:
    """Return the server's command line, and what to add to its environment."""
    if serve.nccl and not on_gpu:
        raise UserError("--nccl needs a GPU, and torch finds none")
    if serve.precision == "bf16" and on_gpu and not has_bf16:
        raise UserError("--precision bf16 needs a GPU that has bf16, and this one does not")
    auto = ("bf16" if has_bf16 else "fp16") if on_gpu else "fp32"
    precision = auto if serve.precision == "auto" else serve.precision
    if serve.lora_rank and on_gpu and precision == "fp32":
        raise UserError("--lora-rank needs 16 bits on a GPU; without it, adapters are sent merged")
    options = launch.engine_options(on_gpu, _DTYPES[precision], serve.lora_rank)
    options["max_model_len"] = "auto"  # the model's context, or as much of it as the cache holds
    # vLLM would prefer Mistral's own files, where the weights have other names than the trainer's.
    options |= dict.fromkeys(("config_format", "load_format", "tokenizer_mode"), "hf")
    if on_gpu:
        options["gpu_memory_utilization"] = _GPU_SHARE
    options["worker_extension_cls"] = launch.WORKER_EXTENSION
    if serve.nccl:
        options["weight_transfer_config"] = json.dumps({"backend": "nccl"})
    arguments = [sys.executable, "-m", _ENTRY, "--disable-uvicorn-access-log"]
    for name, value in options.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        arguments += [flag] if isinstance(value, bool) else [flag, str(value)]
    # The last of a repeated flag wins: the user's over our defaults, and these over the user's.
    arguments += [*extra, "--model", os.path.expanduser(serve.model)]
    arguments += ["--host", serve.host, "--port", str(serve.port)]
    arguments += ["--middleware", "rl_engine.llm.vllm.guard.Guard"]
    variables = launch.environment(on_gpu) | {"VLLM_SERVER_DEV_MODE": "1"}
    if serve.lora_rank is not None:
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    return arguments, variables
