"""What setup.py does with a broken source, and with no compiler."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.csrc import builds

pytestmark = pytest.mark.slow

USE = """
import warnings, torch
from rl_engine import ops
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        result = ops.gae(torch.tensor([0.0, 0, 1]), torch.zeros(3), dim=0, gamma=0.5, lam=1.0)
print(result.advantages.tolist(), len(caught), caught[0].message)
"""


@pytest.fixture
def checkout(tmp_path):
    return builds.copy_checkout(tmp_path / "checkout")


def build_wheel(checkout, **variables):
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "."]
    return subprocess.run(
        command, cwd=checkout, env=os.environ | variables, capture_output=True, text=True
    )


def test_a_compile_error_fails_the_install(checkout):
    for source in checkout.glob("csrc/**/*.cpp"):
        source.write_text("#error planted fault\n")
    done = build_wheel(checkout)
    assert done.returncode != 0
    assert "planted fault" in done.stdout + done.stderr


def test_without_a_compiler_the_pytorch_path_works_and_warns_once(checkout, tmp_path):
    done = build_wheel(checkout, CXX=str(tmp_path / "no-compiler"))
    assert done.returncode == 0, done.stderr
    (wheel,) = checkout.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    # -S leaves out the hook of this checkout's own editable install, and with it its extension.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(p for p in sys.path if "packages" in p)}
    command = [sys.executable, "-S", "-c", USE]
    output = subprocess.check_output(command, cwd=tmp_path / "site", env=env, text=True)
    assert output.startswith("[0.25, 0.5, 1.0] 1 ")
    assert "pip install --no-build-isolation -e ." in output
