"""The kernels, replay and the native envs, through the real bindings, under ASan and UBSan."""

import re

import pytest

from rl_engine import _C
from tests.csrc import builds

pytestmark = pytest.mark.slow

TABLES = """
import itertools, os, torch
from rl_engine import _C, verify
from tests.csrc import products
assert _C.__file__.startswith(os.getcwd()), _C.__file__
count = 0
for case in verify.kernel_cases("cpu"):
    if case.dtype in (torch.float32, torch.float16) and "heavy" not in case.tags:
        result = verify.check(case, "native")
        assert result.passed, result
        count += 1
torch.set_num_threads(3)  # For the large cases, whose kernels split the work.
for case in verify.cases("mlp") + verify.cases("adam_step"):
    if "heavy" in case.tags and not case.torch_only:
        result = verify.check(case, "native")
        assert result.passed, result
for threads, size in zip(itertools.cycle((1, 3)), products.SIZES):
    torch.set_num_threads(threads)
    products.check_every_layout(size)
print(_C.isa(), count)
"""

OVERRUN = """
import torch
from rl_engine import ops
logits = torch.zeros(4, 4096)
logits.untyped_storage().resize_(4 * 4096 * 4 - 512)
ops.logprob_entropy(logits, torch.zeros(4, dtype=torch.long))
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return builds.package_with(builds.sanitized(), tmp_path_factory.mktemp("sanitized"))


@pytest.mark.parametrize("isa", _C.available_isas())
def test_the_tables_run_clean(package, isa):
    done = builds.run_sanitized(TABLES, package, RL_ENGINE_CPU_ISA=isa, PYTHONPATH=str(builds.ROOT))
    assert done.returncode == 0, done.stderr[-4000:]
    used, count = done.stdout.split()
    assert used == isa
    assert int(count) > 300


def test_replay_and_the_native_envs_run_clean(package):
    tests = "tests/replay", "tests/envs/test_native.py", "-k", "not torch"
    done = builds.run_sanitized(builds.PYTEST, package, builds.ROOT, *tests)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


def test_an_overrun_would_be_caught(package):
    assert "heap-buffer-overflow" in builds.run_sanitized(OVERRUN, package).stderr
