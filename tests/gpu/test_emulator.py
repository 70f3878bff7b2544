"""The emulator finds each kind of fault that it is trusted to find (see emulator/faults.cu)."""

import subprocess

import pytest

from tests.gpu.emulator import builds

REPORTS = {
    "missing_barrier": "wrong results",
    "unwritten_shared": "wrong results",
    "block_order": "wrong results",
    "global_overrun": "heap-buffer-overflow",
    "shared_overrun": "use-after-poison",
    "misaligned_load": "misaligned address",
    "misaligned_store": "misaligned address",
    "divergent_shuffle": "divergent shuffle",
    "divergent_barrier": "divergent barrier",
    "past_launch_bounds": "a launch failed: invalid number of threads",
    "too_much_shared": "a launch failed: too much shared memory",
}


@pytest.fixture(scope="module", params=builds.PLATFORMS)
def run(request):
    program = builds.planted_faults(request.param)
    return lambda fault: subprocess.run([program, fault], capture_output=True, text=True)


def test_the_kernel_passes_with_no_fault_planted(run):
    done = run("none")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("fault", REPORTS)
def test_a_planted_fault_is_found(run, fault):
    done = run(fault)
    assert done.returncode != 0
    assert REPORTS[fault] in done.stderr
