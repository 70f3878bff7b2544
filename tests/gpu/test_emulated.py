"""The GPU sources, emulated on the CPU, behind the real bindings and wrappers."""

import re
import subprocess
import sys

import pytest

from tests.csrc import builds
from tests.gpu.emulator import builds as emulator

SUITE = "tests/gpu/emulator/suite.py"
SHARED = ["tests/ops/test_pitfalls.py", "tests/ops/test_sample.py", "tests/ops/test_invariance.py"]
# A block for each of 100,000 draws is too slow; the injected draws test the same.
LEFT_OUT = ["torch-cpu", "triton", "temperature_is_applied_once", "threads_do_not_matter"]
# These are slow, and vary the data rather than its layout, so one width is enough.
NARROW_ONLY = ["where_the_likely_tokens_lie"]


@pytest.mark.parametrize("lanes", emulator.PLATFORMS)
def test_the_tables_and_the_pitfalls(lanes, tmp_path):
    package = builds.package_with(emulator.libraries(lanes), tmp_path)
    command = [sys.executable, "-c", builds.PYTEST, builds.ROOT]
    left_out = LEFT_OUT if lanes == 32 else LEFT_OUT + NARROW_ONLY
    command += ["-p", "tests.gpu.emulator.suite", "-k", f"not ({' or '.join(left_out)})"]
    env = builds.sanitized_environment(*emulator.ASAN_OPTIONS)
    env |= {"LANES": str(lanes), "PYTHONPATH": str(builds.ROOT)}
    done = subprocess.run(
        [*command, SUITE, *SHARED], cwd=package, env=env, capture_output=True, text=True
    )
    # pytest reports on stdout. A sanitizer ends the run, with its case and its report on stderr.
    finished = re.search(r"(\d+) passed", done.stdout)
    assert done.returncode == 0, done.stdout[-8000:] + ("" if finished else done.stderr[-8000:])
    assert int(finished[1]) > 150
