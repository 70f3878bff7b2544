"""The GPU sources, compiled for gfx942 by the build's own command, and linked. None runs here."""

import platform
import re

import pytest

from csrc import build, toolchains
from tests.csrc import builds
from tests.gpu import compiled

HOME = builds.ROOT / "build/tools/rocm"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="ROCm is for x86-64 alone")


@pytest.fixture(scope="module")
def assembly():
    """Of every kernel. Only if they also link against the HIP runtime, with no symbol missing."""
    assert toolchains.rocm_clang(HOME), compiled.INSTALL
    # conda-forge's ROCm is laid out unlike AMD's, and has no headers; Triton carries a copy.
    headers = build.package_dir("triton") / "backends/amd/include"
    flags = ["--hip-version=6.3.0", f"--rocm-device-lib-path={HOME}/lib/amdgcn/bitcode"]
    flags += ["-isystem", str(headers), "--save-temps=obj"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
        rocm = toolchains.rocm(HOME)
    plan = build.Plan(builds.FOLDER / "gfx942")
    objects = [plan.compile(x, x.stem, [*rocm.command, *flags]) for x in build.gpu_sources()]
    plan.link("gpu.so", objects, [*build.compiler(), "-shared", "-Wl,-z,defs"], rocm.libraries)
    plan.run()
    listings = [next(plan.folder.glob(f"{x.stem}/*gfx942.s")) for x in build.gpu_sources()]
    return "".join(x.read_text() for x in listings)


def test_no_kernel_spills_or_has_a_stack_frame(assembly):
    fields = r"\.name: +(\w+)\n +\.private_segment_fixed_size: (\d+).*?\.vgpr_spill_count: (\d+)"
    usage = {name: rest for name, *rest in re.findall(fields, assembly, re.DOTALL)}
    compiled.assert_every_kernel_is_among(usage)
    assert {name: counts for name, counts in usage.items() if counts != ["0", "0"]} == {}


def test_rows_are_read_16_bytes_at_a_time(assembly):
    compiled.assert_row_kernels_use("(global|flat)_load_dwordx4", assembly, r"Begin function (\w+)")
