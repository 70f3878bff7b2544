"""Finds the GPU compiler that suits the installed torch, and the architectures to build for.

setup.py and scripts/check_rocm_env.py load this file by path, so it imports none of ours.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# For a build that sees no GPU, less those that the compiler does not know. CUDA code for x.0 runs
# on every x.y.
CUDA_DEFAULTS = ["7.5", "8.0", "9.0", "10.0", "12.0"]
ROCM_DEFAULTS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]

# The names that TORCH_CUDA_ARCH_LIST accepts.
CUDA_NAMES = {
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}

CUDA_HOME, ROCM_HOME = Path("/usr/local/cuda"), Path("/opt/rocm")
FLAGS = ["-std=c++17", "-O3", f"-I{Path(__file__).resolve().parent}"]


class Toolchain(NamedTuple):
    target: str
    """What `_C.gpu()` reports, such as "cuda 8.0 9.0"."""
    command: Sequence[str]
    libraries: Sequence[str]


class Absent(Exception):
    """There is nothing to build the GPU kernels with, or for. The rest is built without them."""


def find(torch: Path) -> Toolchain:
    """The toolchain for the torch package in this folder. A wrong setting is a ValueError."""
    version = runpy.run_path(str(torch / "version.py"))
    if version.get("hip"):
        return rocm(find_rocm())
    if version.get("cuda"):
        return cuda(find_nvcc(torch, version["cuda"]))
    raise Absent(f"torch {version['__version__']} is neither a CUDA nor a ROCm build")


def find_nvcc(torch: Path, cuda_version: str) -> Path:
    """The one under CUDA_HOME, or else the first of torch's major version, or else an older one.

    A newer one is passed over, since the driver that runs this torch may not run its code.
    """
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        if not Path(home, "bin/nvcc").is_file():
            raise Absent(f"CUDA_HOME is {home}, which has no bin/nvcc")
        return Path(home, "bin/nvcc")
    wanted = int(cuda_version.split(".")[0])
    from_pip = torch.parent / f"nvidia/cu{wanted}/bin/nvcc"
    majors = {
        Path(nvcc): int(release[1])
        for nvcc in (shutil.which("nvcc"), from_pip, CUDA_HOME / "bin/nvcc")
        if nvcc and (release := re.search(r"release (\d+)", output(nvcc, "--version")))
    }
    if usable := [nvcc for nvcc, major in majors.items() if major <= wanted]:
        return max(usable, key=majors.__getitem__)
    raise Absent(f"found no nvcc for torch's CUDA {cuda_version}; install it, or set CUDA_HOME")


def cuda(nvcc: Path) -> Toolchain:
    archs = cuda_archs(nvcc)
    command = [str(nvcc), *FLAGS, "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    if host := [x for x in shlex.split(os.environ.get("CXX", "")) if not x.startswith("-")]:
        command += ["-ccbin", host[-1]]
    for arch in archs:
        code = arch.removesuffix("+PTX").replace(".", "")
        command.append(f"-gencode=arch=compute_{code},code=sm_{code}")
        if arch.endswith("+PTX"):
            command.append(f"-gencode=arch=compute_{code},code=compute_{code}")
    # What is on PATH may be a script or a link, so nvcc itself is asked where it lives.
    top = re.search(r"^#\$ TOP=(.*)$", output(nvcc, "--dryrun", "-c", "x.cu"), re.MULTILINE)
    home = Path(top[1]).resolve() if top else nvcc.parents[1]
    folders = [*home.glob("lib*"), *home.glob("targets/*/lib")]
    # The static runtime looks for the driver at the first launch, so the library loads without one.
    libraries = [f"-L{x}" for x in sorted(folders) if (x / "libcudart_static.a").exists()]
    libraries += ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    return Toolchain(" ".join(["cuda", *archs]), command, libraries)


def cuda_archs(nvcc: Path) -> list[str]:
    codes = re.findall(r"compute_(\d+)(\d)\b", output(nvcc, "--list-gpu-arch"))
    known = sorted({f"{major}.{minor}" for major, minor in codes}, key=float)
    if not known:
        raise ValueError(f"{nvcc} does not run, or is older than CUDA 11.1")
    if words := [x for x in listed("TORCH_CUDA_ARCH_LIST") if x != "native"]:
        archs = [arch for word in words for arch in CUDA_NAMES.get(word, word).split()]
    elif present := [f"{gpu.major}.{gpu.minor}" for gpu in visible_gpus()]:
        # For a GPU newer than the toolkit, the driver compiles the newest PTX.
        archs = [x if float(x) <= float(known[-1]) else f"{known[-1]}+PTX" for x in present]
    else:
        archs = [x for x in CUDA_DEFAULTS if x in known]
        archs[-1] += "+PTX"
    for arch in archs:
        if re.sub(r"[af]?(\+PTX)?$", "", arch) not in known:
            raise ValueError(
                f"{nvcc} cannot build for {arch!r}; "
                f"set TORCH_CUDA_ARCH_LIST to some of {' '.join(known)}"
            )
    return [x for x in _unique(archs) if f"{x}+PTX" not in archs]


def find_rocm() -> Path:
    """The folder of a ROCm installation that has its compiler."""
    if home := os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME"):
        if rocm_clang(Path(home)) is None:
            raise Absent(f"ROCM_PATH is {home}, which has no clang++")
        return Path(home)
    hipcc = shutil.which("hipcc")
    for folder in [Path(hipcc).resolve().parents[1], ROCM_HOME] if hipcc else [ROCM_HOME]:
        if rocm_clang(folder):
            return folder
    raise Absent("found no ROCm compiler; install the HIP SDK, or set ROCM_PATH")


def rocm_clang(home: Path) -> Path | None:
    """The compiler that hipcc wraps. hipcc itself would pass our arguments through a shell."""
    places = ("lib/llvm/bin/clang++", "llvm/bin/clang++", "bin/clang++")
    return next((home / x for x in places if (home / x).is_file()), None)


def rocm_known_archs(home: Path) -> list[str]:
    listing = output(rocm_clang(home) or "", "--target=amdgcn", "--print-supported-cpus")
    return re.findall(r"^\s*(gfx\S+)$", listing, re.MULTILINE)


def rocm(home: Path) -> Toolchain:
    known = rocm_known_archs(home)
    archs = _unique(
        listed("PYTORCH_ROCM_ARCH")
        or visible_rocm_archs()
        or [x for x in ROCM_DEFAULTS if x in known]
    )
    if unknown := [x for x in archs or ROCM_DEFAULTS if x.split(":")[0] not in known]:
        raise ValueError(
            f"{rocm_clang(home)} cannot build for {' '.join(unknown)}; "
            "correct PYTORCH_ROCM_ARCH, or set ROCM_PATH to a newer ROCm"
        )
    command = [str(rocm_clang(home)), "-x", "hip", *FLAGS, "-fPIC", "-fvisibility=hidden"]
    command += [f"--rocm-path={home}", *(f"--offload-arch={x}" for x in archs)]
    command += shlex.split(os.environ.get("HIPFLAGS", ""))
    return Toolchain(" ".join(["rocm", *archs]), command, [f"-L{home / 'lib'}", "-lamdhip64"])


def visible_gpus() -> list[Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_properties(i) for i in range(count)]


def visible_rocm_archs() -> list[str]:
    return _unique(gpu.gcnArchName.split(":")[0] for gpu in visible_gpus())


def output(program: Path | str, *arguments: str) -> str:
    """All that a program prints; nothing if it cannot be started."""
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
    except OSError:
        return ""
    return done.stdout + done.stderr


def listed(variable: str) -> list[str]:
    return re.findall(r"[^\s;,]+", os.environ.get(variable, ""))


def _unique(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))
