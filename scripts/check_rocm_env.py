#!/usr/bin/env python3
"""Checks a ROCm set-up for rl-engine and says what to fix. Exits with 1 if anything must be.

Run it with the Python that you train with. It works before torch or rl-engine is installed.
"""

import grp
import importlib
import os
import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

toolchains = runpy.run_path(str(Path(__file__).resolve().parents[1] / "csrc" / "toolchains.py"))

GET_TORCH = "install a ROCm build of torch 2.11 or later, as PyTorch's install page says"
REBUILD = "pip install --no-build-isolation -e ."


class Finding(NamedTuple):
    level: str  # "ok"; "warn" for what only costs speed; "FAIL"
    text: str
    fix: str = ""


def load(name: str) -> tuple[Any, str]:
    """A module, or None and the reason. A package built for another platform may raise anything."""
    try:
        return importlib.import_module(name), ""
    except Exception as error:
        return None, f"{name} does not import ({error})"


def release(version: str) -> tuple[int, ...]:
    return tuple(int(x) for x in re.findall(r"\d+", version)[:2])


def check_driver(dev: Path) -> Iterator[Finding]:
    nodes = [dev / "kfd", *sorted(dev.glob("dri/renderD*"))]
    if not nodes[0].exists() or len(nodes) == 1:
        fix = "load the amdgpu driver; start a container with --device /dev/kfd --device /dev/dri"
        yield Finding("FAIL", f"{nodes[0]} or {dev}/dri/renderD* is missing", fix)
        return
    # A cluster may grant a job only some of the GPUs.
    closed = [x for x in nodes if not os.access(x, os.R_OK | os.W_OK)]
    if nodes[0] in closed or closed == nodes[1:]:
        gid = closed[0].stat().st_gid
        group = next((x.gr_name for x in grp.getgrall() if x.gr_gid == gid), gid)
        fix = f"sudo usermod -aG {group} $USER and log in again; in a container, --group-add {gid}"
        yield Finding("FAIL", f"this user cannot open {closed[0]}", fix)
    else:
        yield Finding("ok", f"{nodes[0]} can be opened")


def check_torch(torch: Any) -> Iterator[Finding]:
    if not torch.version.hip:
        yield Finding("FAIL", f"torch {torch.__version__} is not a ROCm build", GET_TORCH)
    elif release(torch.__version__) < (2, 11):
        yield Finding("FAIL", f"torch {torch.__version__} is too old", GET_TORCH)
    else:
        yield Finding("ok", f"torch {torch.__version__}, for HIP {torch.version.hip}")


def check_gpus(torch: Any, archs: list[str]) -> Iterator[Finding]:
    if not archs:
        names = [f"{x}_VISIBLE_DEVICES" for x in ("HIP", "ROCR", "CUDA")]
        filters = [f"{name}={os.environ[name]}" for name in names if name in os.environ]
        fix = f"check {', '.join(filters)}" if filters else "see that rocminfo lists the GPU"
        yield Finding("FAIL", "torch sees no GPU", fix)
    elif missing := lacking(archs, torch.cuda.get_arch_list()):
        yield Finding("FAIL", f"this torch has no code for {missing}", f"{GET_TORCH}, for that GPU")
    else:
        yield Finding("ok", f"torch sees {' '.join(archs)}")


def lacking(archs: list[str], built: list[str]) -> str:
    return " ".join(sorted(set(archs) - {x.split(":")[0] for x in built}))


def check_compiler(hip: str | None, archs: list[str]) -> Iterator[Finding]:
    try:
        home = toolchains["find_rocm"]()
    except toolchains["Absent"] as reason:
        yield Finding("warn", "the C++ GPU kernels cannot be built", str(reason))
        return
    clang, known = toolchains["rocm_clang"](home), toolchains["rocm_known_archs"](home)
    listed = toolchains["listed"]("PYTORCH_ROCM_ARCH")
    header = home / "include/hip/hip_version.h"
    text = header.read_text() if header.exists() else ""
    version = ".".join(re.findall(r"define HIP_VERSION_M(?:AJ|IN)OR (\d+)", text))
    if not version:
        yield Finding("FAIL", f"{home} has no HIP headers", "install ROCm's hip-dev package")
    elif hip and release(hip)[0] != release(version)[0]:
        fix = f"set ROCM_PATH to a ROCm {release(hip)[0]}, or install torch for ROCm {version}"
        yield Finding("FAIL", f"{home} has HIP {version}, and torch has HIP {hip}", fix)
    elif missing := lacking([x.split(":")[0] for x in listed] or archs, known):
        fix = "correct PYTORCH_ROCM_ARCH, or set ROCM_PATH to a newer ROCm"
        yield Finding("FAIL", f"{clang} cannot build for {missing}", fix)
    else:
        yield Finding("ok", f"{clang}, with HIP {version}")
    if listed and (missing := lacking(archs, listed)):
        yield Finding("FAIL", f"PYTORCH_ROCM_ARCH leaves out {missing}", "add it, or unset that")


def check_triton() -> Iterator[Finding]:
    triton, reason = load("triton")
    if triton and load("triton.backends.amd")[0]:
        yield Finding("ok", f"triton {triton.__version__}")
    else:
        fix = "pip uninstall triton, then reinstall the ROCm build of torch, which brings its own"
        yield Finding("warn", reason or "this triton has no AMD back end", fix)


def check_flash_attn() -> Iterator[Finding]:
    name = "RL_KERNEL_ROCM_ATTN_BACKEND"
    if os.environ.get(name) == "sdpa":
        yield Finding("ok", f"attention uses PyTorch's SDPA, as {name} asks")
        return
    flash_attn, reason = load("flash_attn")
    if flash_attn:
        yield Finding("ok", f"flash-attn {flash_attn.__version__}")
    else:
        yield Finding(
            "warn", reason, f"pip install --no-build-isolation flash-attn, or {name}=sdpa"
        )


def check_extension(archs: list[str]) -> Iterator[Finding]:
    extension, reason = load("rl_engine._C")
    built = extension.gpu().split() if extension else []
    if built[:1] != ["rocm"]:
        yield Finding("warn", reason or "rl_engine was built without ROCm kernels", REBUILD)
    elif missing := lacking(archs, built):
        fix = f'PYTORCH_ROCM_ARCH="{" ".join(archs)}" {REBUILD}'
        yield Finding("FAIL", f"rl_engine was built without code for {missing}", fix)
    else:
        yield Finding("ok", f"rl_engine was built for {' '.join(built)}")


def check_all(dev: Path) -> Iterator[Finding]:
    yield from check_driver(dev)
    torch, reason = load("torch")
    yield from check_torch(torch) if torch else [Finding("FAIL", reason, GET_TORCH)]
    hip, archs = torch and torch.version.hip, []
    if hip:
        archs = toolchains["visible_rocm_archs"]()
        yield from check_gpus(torch, archs)
    yield from check_compiler(hip, archs)
    if hip:
        yield from check_triton()
        yield from check_flash_attn()
        yield from check_extension(archs)


def main(dev: Path = Path("/dev")) -> int:
    failed = False
    for level, text, fix in check_all(dev):
        print(f"{level:<5} {text}" + (f"\n      fix: {fix}" if fix else ""), flush=True)
        failed |= level == "FAIL"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
