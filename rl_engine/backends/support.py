"""What each back end can run on this machine, whatever the op."""

import functools
import importlib
import importlib.util
import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from rl_engine.backends import extension, verdicts
from rl_engine.errors import UserError

NEEDS_GPU = "needs a GPU tensor"
ROCM_VARIABLE = "RL_KERNEL_ROCM_ATTN_BACKEND"

F = TypeVar("F", bound=Callable[..., Any])


def constant_when_traced(fn: F) -> F:
    """Makes torch.compile run `fn` once while it traces, and guard on the arguments.

    This is `torch.compiler.assume_constant_result`, without its slow import of the compiler.
    """
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def refusal(backend: str, device: torch.device, dtype: torch.dtype, forced: bool) -> str | None:
    """Why `backend` cannot take tensors of this kind, or None if it can."""
    if backend == "torch":
        return None
    if backend == "native":
        reason = _native(device)
    elif backend == "triton":
        reason = _triton(device, forced)
    elif device.type != "cuda":
        reason = NEEDS_GPU
    elif backend == "fla":
        reason = _fla(device, dtype)
    else:
        reason = _sdpa(device, dtype) if backend == "sdpa" else _flash_attn(device, dtype, forced)
    if reason is None and dtype == torch.float64:
        return "float64 runs on the PyTorch path only"
    return reason


def _native(device: torch.device) -> str | None:
    if extension.module is None:
        return extension.failure
    if device.type == "cpu" or (device.type == "cuda" and extension.module.gpu()):
        return None
    return f"was built without kernels for {device.type} tensors"


def _triton(device: torch.device, forced: bool) -> str | None:
    # The interpreter is for testing, and far too slow to be chosen unasked.
    if device.type != "cuda" and not (forced and os.environ.get("TRITON_INTERPRET") == "1"):
        return NEEDS_GPU
    if not _installed("triton"):
        return "needs the triton package"
    return triton_launcher_failure() if device.type == "cuda" else None


@functools.cache
def triton_launcher_failure() -> str | None:
    """Why Triton cannot compile its small C launcher here, or None if it can."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return None
    return "needs a C compiler and Python's headers (on Debian: apt install gcc python3-dev)"


def _sdpa(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.bfloat16 and _before_ampere(device):
        return "takes bfloat16 on NVIDIA GPUs only from Ampere on"
    return None


def _flash_attn(device: torch.device, dtype: torch.dtype, forced: bool) -> str | None:
    if rocm_attention() == "sdpa" and not forced:
        return f"{ROCM_VARIABLE} selects sdpa"
    if reason := flash_attn_failure():
        return reason
    if _before_ampere(device):
        return "needs an NVIDIA GPU from Ampere on"
    return None if dtype.itemsize == 2 else "takes bfloat16 and float16 only"


def rocm_attention() -> str | None:
    """The attention library that the user prefers on ROCm; None on any other platform."""
    if not torch.version.hip:
        return None
    wanted = os.environ.get(ROCM_VARIABLE) or "flash_attn"
    if wanted not in ("flash_attn", "sdpa"):
        raise UserError(f"{ROCM_VARIABLE} must be flash_attn or sdpa; got {wanted!r}")
    return wanted


@functools.cache
def flash_attn_failure() -> str | None:
    """Why the flash-attn package cannot be used. Only an import shows a build for another torch."""
    try:
        package = importlib.import_module("flash_attn")
        interface = importlib.import_module("flash_attn.flash_attn_interface")
        major, minor = map(int, package.__version__.split(".")[:2])
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("flash_attn"):
            return f"needs the flash-attn package ({error})"
        return f"the flash-attn package failed to load ({error})"
    if major != 2 or minor < 7:
        return f"needs flash-attn 2.7 or a later 2.x; found {package.__version__}"
    if getattr(interface, "USE_TRITON_ROCM", False):
        return "needs flash-attn's default ROCm kernels, as its Triton ones ignore windows"
    return None


def _fla(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype.itemsize != 2:  # Its float32 products would round to TF32.
        return "takes bfloat16 and float16 only"
    if reason := _triton(device, False) or fla_failure():
        return reason
    if _before_ampere(device):
        return "needs an NVIDIA GPU from Ampere on"
    if is_hopper(device) and _fla_lacks_hopper_gradients():
        return "needs Triton 3.7.1 or the tilelang package on Hopper, for correct gradients"
    return None


@functools.cache
def _fla_lacks_hopper_gradients() -> bool:
    triton = _release(verdicts.triton_version() or "")
    return (3, 4) <= triton < (3, 7, 1) and not _installed("tilelang")


@functools.cache
def fla_failure() -> str | None:
    """Why the flash-linear-attention package cannot be used."""
    try:
        version = importlib.import_module("fla").__version__
        # Its functions ignore keywords that they do not know, so an older one could fail silently.
        if _release(version) < (0, 6):
            return f"needs flash-linear-attention 0.6 or later; found {version}"
        importlib.import_module("fla.ops.gated_delta_rule")
        importlib.import_module("fla.ops.simple_gla")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] == "fla":
            return f"needs the flash-linear-attention package ({error})"
        return f"the flash-linear-attention package failed to load ({error})"
    return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


@constant_when_traced
def torch_has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's own variable-length FlashAttention serves such tensors."""
    if device.type != "cuda" or dtype.itemsize != 2 or torch.version.hip:
        return False
    return not _before_ampere(device) and torch.backends.cuda.is_flash_attention_available()


@constant_when_traced
def is_before_ampere(device: torch.device) -> bool:
    return _before_ampere(device)


@constant_when_traced
def is_hopper(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def _before_ampere(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
