"""Builds rl_engine._C and its kernels with ninja. setup.py and the tests' own builds use it."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from csrc.toolchains import Toolchain

SOURCES = Path(__file__).resolve().parent

# No contraction, so that only explicit fused multiply-adds round once and results are repeatable.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
FLAGS += ["-fno-math-errno", f"-I{SOURCES}", "-Wall", "-Wno-psabi"]
# GCC 12 raises these inside its own AVX-512 header; Clang does not know the second.
FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]

# The envs round as NumPy does: sin and cos are not merged into sincos, nor is pow made a product.
LIBM_AS_WRITTEN = [f"-fno-builtin-{name}" for name in ("sin", "cos", "pow", "powf")]

# torch's stable ABI as of 2.11: one build loads on that release and every later one.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "portable": [],
    "avx2": ["-DRL_AVX2", *_AVX2],
    "avx512": ["-DRL_AVX512", *_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
    "neon": ["-DRL_NEON"],
}


class BuildError(RuntimeError):
    """The kernels should have been built, and were not."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def package_dir(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def obstacle() -> str | None:
    """Why the kernels cannot be built here at all; the package then installs without them."""
    if os.name != "posix":
        return "the kernels need GCC or Clang, on Linux or macOS"
    if package_dir("torch") is None:
        return "torch is not visible to the build, as is usual without --no-build-isolation"
    try:
        subprocess.run([*compiler(), "--version"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return f"there is no working C++ compiler ({shlex.join(compiler())})"
    return None


def host_isas() -> list[str]:
    """Oldest first. The linker keeps the first copy of a library template that it meets, so in
    this order no code meant for a newer processor can stand in for an older one's."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return ["portable", "avx2", "avx512"]
    return ["portable", "neon"] if machine in ("aarch64", "arm64") else ["portable"]


class Plan:
    """A ninja file in the making. Outputs are named relative to its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.lines = [
            "rule compile\n  command = $run -MD -MF $out.d -c $in -o $out",
            "  depfile = $out.d\n  deps = gcc\n  description = compile $out",
            "rule link\n  command = $run $in -o $out $libraries\n  description = link $out",
        ]

    def compile(self, source: Path, tag: str, command: Sequence[str]) -> str:
        out = f"{tag}/{source.stem}.o"
        path = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        self.lines.append(f"build {out}: compile {path}\n  run = {_shell(command)}")
        return out

    def link(
        self,
        out: str,
        objects: Sequence[str],
        command: Sequence[str],
        libraries: Sequence[str] = (),
    ) -> Path:
        self.lines.append(f"build {out}: link {' '.join(objects)}\n  run = {_shell(command)}")
        self.lines.append(f"  libraries = {_shell(libraries)}")
        return self.folder / out

    def run(self) -> None:
        ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
        if ninja is None:
            raise BuildError("building the kernels needs ninja: pip install ninja")
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text("\n".join(self.lines) + "\n", encoding="utf-8")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        if subprocess.run([ninja, "-C", str(self.folder), *jobs]).returncode:
            raise BuildError("the kernels failed to compile; the compiler's message is above")


def _shell(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _installed(name: str) -> Path:
    if folder := package_dir(name):
        return folder
    raise BuildError(f"building the kernels needs {name}: pip install {name}")


def cpu_objects(
    plan: Plan, isa: str, command: Sequence[str], name: str = "", sources: str = "*.cpp"
) -> list[str]:
    """The CPU kernels for one instruction set, in the namespace `name` if given."""
    command = [*command, *ISA_FLAGS[isa], f"-DRL_ISA={name or isa}"]
    return [plan.compile(x, name or isa, command) for x in sorted(SOURCES.glob(f"cpu/{sources}"))]


def gpu_sources() -> list[Path]:
    return sorted(SOURCES.glob("gpu/*.cu"))


def binding_objects(plan: Plan, command: Sequence[str]) -> list[str]:
    command = [*command, "-O1", STABLE_ABI, "-isystem", str(_installed("torch") / "include")]
    bindings = [x for x in sorted(SOURCES.glob("bindings/*.cpp")) if x.stem != "module"]
    return [plan.compile(x, "bindings", command) for x in bindings]


def torch_libraries() -> list[str]:
    return [f"-L{_installed('torch') / 'lib'}", "-ltorch_cpu"]


def build(
    folder: Path, extra_flags: Sequence[str] = (), gpu: "Toolchain | None" = None
) -> dict[str, Path]:
    """Builds both libraries under `folder`, and returns their paths by module name."""
    plan = Plan(folder)
    cxx = [*compiler(), *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")), *extra_flags]
    link = [*compiler(), "-shared", *shlex.split(os.environ.get("LDFLAGS", "")), *extra_flags]
    if sys.platform == "darwin":
        link += ["-undefined", "dynamic_lookup"]

    objects = binding_objects(plan, [*cxx, f'-DRL_GPU="{gpu.target}"'] if gpu else cxx)
    for isa in host_isas():
        objects += cpu_objects(plan, isa, cxx)
    # torch's folder is searched first, so that ROCm's runtime is the copy that torch brings.
    libraries = torch_libraries()
    if gpu:
        objects += [plan.compile(x, "gpu", gpu.command) for x in gpu_sources()]
        libraries += gpu.libraries
    kernels = plan.link("_kernels.so", objects, link, libraries)

    pybind11 = _installed("pybind11") / "include"
    headers = ["-isystem", str(pybind11), "-isystem", sysconfig.get_path("include")]
    entry = plan.compile(SOURCES / "bindings/module.cpp", "python", [*cxx, "-O1", *headers])
    sources = sorted(SOURCES.glob("envs/*.cpp"))
    envs = [plan.compile(x, "envs", [*cxx, *LIBM_AS_WRITTEN]) for x in sources]
    replay = [plan.compile(x, "replay", cxx) for x in sorted(SOURCES.glob("replay/*.cpp"))]
    module = plan.link("_C.so", [entry, *envs, *replay], link, ["-ldl"])
    plan.run()
    return {"rl_engine._C": module, "rl_engine._kernels": kernels}
