import subprocess
import sys
from pathlib import Path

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


_HUGE_PAGES = """
import mmap
import re

from rl_engine.runs import memory


def megabytes(key):
    with open("/proc/self/smaps_rollup") as file:
        return int(re.search(key + r": +(\\d+)", file.read())[1]) >> 10


memory._LEAST_TO_COLLAPSE = 32 << 20
dense = bytes(range(256)) * (1 << 18)
sparse = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
sparse[:: 1 << 20] = bytes(range(64))
with memory.reusing_memory():
    before = megabytes("Anonymous")
    memory.use_huge_pages()
    grown, moved = megabytes("Anonymous") - before, megabytes("AnonHugePages")
    later = b"x" * (64 << 20)
    print(grown, moved, megabytes("AnonHugePages") - moved)
assert dense == bytes(range(256)) * (1 << 18) and sparse[:: 1 << 20] == bytes(range(64))
"""


@pytest.mark.slow
def test_huge_pages_hold_old_and_new_data_and_take_no_more_memory():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[madvise]" not in setting.read_text():
        pytest.skip("huge pages are not given on request here")
    printed = subprocess.check_output([sys.executable, "-c", _HUGE_PAGES], text=True)
    grown, moved, new = map(int, printed.split())
    assert grown < 8
    if moved == 0:
        pytest.skip("this kernel cannot move pages, or has no huge page free")
    assert moved > 32
    assert new > 32


def test_paging_out_loses_nothing_that_was_written(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1 << 16))
    mapped = torch.from_file(str(tmp_path / "file"), shared=False, size=1 << 16, dtype=torch.uint8)
    for x in (mapped, torch.empty_like(mapped)):
        page_out(x.fill_(7).data_ptr(), x.nbytes)
        assert (x == 7).all()
