"""Runs triton_interpreted.py, which needs a process where Triton was imported as an interpreter."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_kernels_pass_in_the_interpreter(pytestconfig):
    tests = Path(__file__).with_name("triton_interpreted.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
