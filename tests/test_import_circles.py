"""The check that `make lint` runs finds each kind of planted import circle."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/check_import_circles.py"
SOUND = {
    "__init__.py": "from sample.top import run",
    "top.py": "from sample.parts import Part\nrun = Part",
    "parts/__init__.py": "from sample.parts.part import Part",
    "parts/part.py": "from sample.parts import bottom\nclass Part: ...",
    "parts/bottom.py": "",
}
PLANTED = {
    "at the top": "from sample.parts.part import Part",
    "relative": "from .part import Part",
    "in a function": "def later():\n    from sample import top",
    "for typing": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import sample.top",
    "through its package": "from sample.parts import Part",
    "through the root": "import sample",
}


def check(folder, files):
    (folder / "sample/parts").mkdir(parents=True)
    for name, text in files.items():
        (folder / "sample" / name).write_text(text)
    command = [sys.executable, SCRIPT, "sample"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_package_may_gather_the_names_of_its_modules(tmp_path):
    done = check(tmp_path, SOUND)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_circle_fails(kind, tmp_path):
    done = check(tmp_path, SOUND | {"parts/bottom.py": PLANTED[kind]})
    assert done.returncode == 1
    assert "sample.parts.part:1 imports sample.parts.bottom" in done.stdout, done.stderr
