"""The extension, built by pip against a CUDA build of torch. No GPU code runs here."""

import os
import re
import subprocess
import zipfile
from types import SimpleNamespace

import pytest

from csrc import build
from tests.csrc import builds
from tests.gpu import compiled

PYTHON = builds.ROOT / ".venv-cuda/bin/python"

USE = """
import torch
from rl_engine import _C, backends, ops
with backends.use("native"):
    result = ops.gae(torch.tensor([0.0, 0, 1]), torch.zeros(3), dim=0, gamma=0.5, lam=1.0)
print(torch.version.cuda, _C.gpu(), result.advantages.tolist(), torch.cuda.is_initialized())
"""

# In place of each CPU kernel but the one that USE runs. Those take a minute to compile, and they
# include nothing of torch's, so they are the same in the build that all other tests use.
ABSENT = """
#include "api/kernels.h"
#define RL_ABSENT(Args) [[gnu::weak]] void run(const Args&, const Context&) { __builtin_trap(); }
namespace rl::RL_ISA { RL_FOR_EACH_KERNEL(RL_ABSENT) }
"""


def build_wheel(folder, **variables):
    """Returns pip's exit code and all that it printed. It builds with the nvcc from PyPI."""
    assert PYTHON.exists(), compiled.INSTALL
    (toolkit,) = PYTHON.parents[1].glob("lib/*/site-packages/nvidia/cu13")
    env = os.environ | {"CUDA_HOME": str(toolkit), "TORCH_CUDA_ARCH_LIST": "8.0;9.0"} | variables
    command = [PYTHON, "-m", "pip", "wheel", "-v", "--no-build-isolation", "--no-deps", "."]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = builds.copy_checkout(tmp_path_factory.mktemp("cuda"))
    for source in folder.glob("csrc/cpu/*.cpp"):
        if source.stem != "scan":
            source.unlink()
    (folder / "csrc/cpu/absent.cpp").write_text(ABSENT)
    code, log = build_wheel(folder, NVCC_APPEND_FLAGS="-Xptxas=-v", CXXFLAGS="-O0")
    assert code == 0, log[-6000:]
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    (library,) = folder.glob("site/rl_engine/_kernels*.so")
    return SimpleNamespace(site=folder / "site", library=library, log=log)


def test_it_imports_and_reports_its_architectures(wheel):
    output = subprocess.check_output([PYTHON, "-c", USE], cwd=wheel.site, text=True)
    assert output == "13.0 cuda 8.0 9.0 [0.25, 0.5, 1.0] False\n"


def test_it_needs_no_cuda_library_to_load(wheel):
    dynamic = subprocess.check_output(["readelf", "--dynamic", wheel.library], text=True)
    assert re.findall(r"NEEDED.*\[(.*(?:torch|cuda).*)\]", dynamic) == ["libtorch_cpu.so"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_no_kernel_spills_or_has_a_stack_frame(wheel, arch):
    pattern = rf"entry function '(\w+)' for '{arch}'\n.*\n\s*(\d+ bytes stack frame.*)"
    usage = dict(re.findall(pattern, wheel.log))
    compiled.assert_every_kernel_is_among(usage)
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    spills = [f"{name}: {text}" for name, text in usage.items() if text != clean]
    assert not spills, "\n".join(spills)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_rows_are_read_16_bytes_at_a_time(wheel, arch):
    tools = build.package_dir("triton") / "backends/nvidia/bin"
    listing = ""
    for op in compiled.ROW_OPS:
        (code,) = wheel.site.parent.glob(f"build/*/gpu/{op}.o")
        command = [tools / "cuobjdump", "-sass", "-arch", arch, code]
        listing += subprocess.check_output(command, env={"PATH": str(tools)}, text=True)
    compiled.assert_row_kernels_use(r"LDG\S*\.128", listing, heading=r"Function : (\w+)")


@pytest.fixture
def broken_gpu_source(tmp_path):
    """A checkout that builds in moments: its sources are empty, but for one that cannot compile."""
    for source in builds.copy_checkout(tmp_path).glob("csrc/*/*.cpp"):
        source.write_text("")
    for source in tmp_path.glob("csrc/gpu/*.cu"):
        source.unlink()
    (tmp_path / "csrc/gpu/broken.cu").write_text("#error planted fault\n")
    return tmp_path


def test_a_gpu_compile_error_fails_the_install(broken_gpu_source):
    code, log = build_wheel(broken_gpu_source)
    assert code != 0
    assert "planted fault" in log


def test_with_no_nvcc_the_cpu_kernels_are_built_and_it_says_so(broken_gpu_source):
    code, log = build_wheel(broken_gpu_source, CUDA_HOME=str(broken_gpu_source))
    assert code == 0, log[-6000:]
    assert "building the CPU kernels only: CUDA_HOME" in log
    (wheel,) = broken_gpu_source.glob("*.whl")
    assert any("_kernels" in name for name in zipfile.ZipFile(wheel).namelist())
