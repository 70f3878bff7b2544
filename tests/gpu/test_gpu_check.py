import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.sh"


def test_the_train_stage_names_the_packages_that_it_lacks(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    variables = {"PATH": os.environ["PATH"], "PYTHON": str(bare), "LOGS": str(tmp_path / "logs")}
    result = subprocess.run([SCRIPT, "train"], env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert {"gymnasium", "tyro", "pettingzoo", "minari", "peft"} <= set(result.stderr.split())
