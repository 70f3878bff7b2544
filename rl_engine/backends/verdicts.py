"""Caches the self-check's results on disk, in one JSON file for each kind of GPU and build."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import threading
from pathlib import Path

import torch

VARIABLE = "RL_ENGINE_CACHE_DIR"


def path(device: torch.device) -> Path:
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get(VARIABLE) or Path(user, "rl-engine"))
    gpu = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    digest = hashlib.sha256(repr((gpu, _build())).encode()).hexdigest()
    return folder / f"self-check-{digest[:16]}.json"


def read(device: torch.device) -> dict[str, str]:
    """For each kernel that was checked, its fault, or "" if it passed."""
    try:
        verdicts = json.loads(path(device).read_bytes())
        return {name: fault for name, fault in verdicts.items() if isinstance(fault, str)}
    except (OSError, ValueError, AttributeError):
        return {}


def write(device: torch.device, kernel: str, fault: str) -> None:
    """Records one result. Processes may race and lose an entry, which only costs another check."""
    with contextlib.suppress(OSError):
        file = path(device)
        aside = file.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        file.parent.mkdir(parents=True, exist_ok=True)
        aside.write_text(json.dumps(read(device) | {kernel: fault}, indent=1, sort_keys=True))
        aside.replace(file)


def forget(device: torch.device) -> None:
    with contextlib.suppress(OSError):
        path(device).unlink()


def version(*distributions: str) -> str | None:
    """The version of the first of `distributions` that is installed."""
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def triton_version() -> str | None:
    return version("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")


@functools.cache
def _build() -> object:
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("_kernels*"), *package.glob("ops/**/*.py")])
    stamps = [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    platform = torch.__version__, torch.version.cuda, torch.version.hip
    libraries = triton_version(), version("flash-attn"), version("fla-core")
    return version("rl-engine"), platform, *libraries, stamps
