"""Builds that this Python cannot load, each beside the portable kernels (see compare_isa.cpp)."""

import platform
import subprocess
from pathlib import Path

import pytest

from csrc import build
from rl_engine import _C
from tests.csrc import builds

pytestmark = pytest.mark.slow


def compare(name, compiler, isa, defines=(), runner=()):
    plan, command = build.Plan(builds.FOLDER / name), [*compiler, *build.FLAGS, "-O1"]
    objects = [
        plan.compile(Path(__file__).with_name("compare_isa.cpp"), "driver", command),
        *build.cpu_objects(plan, "portable", command),
        *build.cpu_objects(plan, isa, [*command, *defines], name="tested"),
    ]
    program = plan.link("compare", objects, [*compiler, *(["-static"] if runner else [])])
    plan.run()
    done = subprocess.run([*runner, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 600


def test_neon():
    if platform.machine() == "x86_64":
        cross, emulator = builds.tool("aarch64-linux-gnu-g++"), builds.tool("qemu-aarch64")
        compare("neon", [cross], "neon", runner=[emulator])
    else:
        compare("neon", build.compiler(), "neon")


@pytest.mark.skipif("avx512" in _C.available_isas(), reason="the tables run on AVX-512 itself")
def test_sixteen_lanes():
    """The width of AVX-512, on machines without it."""
    compare("sixteen", build.compiler(), "portable", ["-DRL_PORTABLE_LANES=16"])
