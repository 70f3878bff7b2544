"""Other builds of the kernels, kept under build/ so that a second test run is quick."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from csrc import build

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / "tests"
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# For `python -c`. A copy of the package is imported first, before pytest puts the checkout on the
# path. The arguments are the checkout, then pytest's.
PYTEST = """
import os, sys, pytest, rl_engine.ops
assert rl_engine.__file__.startswith(os.getcwd()), rl_engine.__file__
os.chdir(sys.argv[1])
sys.exit(pytest.main(["-q", "--capture=no", "--tb=short", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def tool(name):
    path = shutil.which(name)
    assert path, f"{name} is missing: run scripts/install_test_tools.sh"
    return path


def sanitized():
    # ASan's checks are calls here. Inline, the same checks take a third longer to compile.
    flags = ["--param=asan-instrumentation-with-call-threshold=0"]
    flags += ["--param=ggc-min-heapsize=524288"]  # In KiB, before GCC collects its own garbage.
    return build.build(FOLDER / "sanitized", [*SANITIZERS, *flags])


def package_with(libraries, folder):
    """A copy of the package under `folder` whose extension is `libraries`."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "rl_engine", folder / "rl_engine", ignore=ignored)
    for name, library in libraries.items():
        shutil.copy(library, folder / f"{name.replace('.', '/')}.so")
    return folder


def copy_checkout(folder):
    """A copy under `folder` of all that a wheel is built from."""
    package_with({}, folder)
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, folder)
    return folder


def sanitized_environment(*options):
    """For a Python that loads a sanitized library: the sanitizers' runtime must be loaded first."""
    runtimes = [
        subprocess.check_output([*build.compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Recording a stack for each allocation would slow Python down.
    options = " ".join(["detect_leaks=0", "malloc_context_size=0", *options])
    return os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


def run_sanitized(script, package, *args, **variables):
    env = sanitized_environment() | variables
    command = [sys.executable, "-c", script, *args]
    return subprocess.run(command, cwd=package, env=env, capture_output=True, text=True)
