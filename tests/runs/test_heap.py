import subprocess
import sys

import pytest
import torch

from rl_engine.runs.memory import page_out

_FAULTS = """
import resource

import torch

from rl_engine.runs.memory import reusing_memory


def faults_of_a_large_tensor():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(16 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


with reusing_memory():
    inside = min(faults_of_a_large_tensor() for _ in range(12))
print(inside, faults_of_a_large_tensor())
"""


@pytest.mark.slow
def test_freed_memory_is_reused_inside_the_block_and_given_back_after():
    """In a fresh process: once an allocation has failed, as other tests make one do, glibc moves
    the thread to an arena that maps every large block anew."""
    printed = subprocess.check_output([sys.executable, "-c", _FAULTS], text=True)
    inside, after = map(int, printed.split())
    assert inside < 16 < after


def test_paging_out_loses_nothing_that_was_written(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1 << 16))
    mapped = torch.from_file(str(tmp_path / "file"), shared=False, size=1 << 16, dtype=torch.uint8)
    for x in (mapped, torch.empty_like(mapped)):
        page_out(x.fill_(7).data_ptr(), x.nbytes)
        assert (x == 7).all()
