import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.sh"


def check(stages, python, folder):
    """Run the script, with the shell code `python` as its interpreter."""
    (folder / "python").write_text(f"#!/bin/sh\n{python}\n")
    (folder / "python").chmod(0o755)
    variables = {"PATH": os.environ["PATH"], "PYTHON": folder / "python", "LOGS": folder / "logs"}
    return subprocess.run([SCRIPT, *stages], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("stage", "packages"),
    [
        ("train", {"gymnasium", "tyro", "pettingzoo", "minari", "peft", "bitsandbytes"}),
        ("decode", {"peft"}),
        ("large", {"peft", "bitsandbytes"}),
    ],
)
def test_a_stage_names_the_packages_that_it_lacks(stage, packages, tmp_path):
    result = check([stage], f'exec "{sys.executable}" -S "$@"', tmp_path)
    assert result.returncode == 1
    assert packages <= set(result.stderr.split())


@pytest.mark.parametrize(("failing", "status"), [("nothing", 0), ("--quantize", 1), ("24GB", 1)])
def test_the_large_stage_takes_both_runs_and_fails_with_either(failing, status, tmp_path):
    python = f'[ "$1" = -m ] || exit 0; echo "$@"; case "$*" in *{failing}*) exit 3;; esac'
    assert check(["large"], python, tmp_path).returncode == status
    whole, limited = (tmp_path / "logs/large.log").read_text().splitlines()
    assert "benchmarks.large_model" in whole
    assert "--memory 24GB" in limited


@pytest.mark.parametrize(
    ("stage", "module"), [("bench", "kernels"), ("step", "step"), ("decode", "decoding")]
)
def test_a_timing_stage_runs_its_benchmark_and_fails_with_it(stage, module, tmp_path):
    result = check([stage], '[ "$1" = -m ] || exit 0; echo "$@"; exit 3', tmp_path)
    assert result.returncode == 1
    assert f"-m benchmarks.gpu_{module}\n" in result.stdout
