"""Loading `rl_engine._C`: each instruction set, and what happens without it."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rl_engine

ISAS = ("portable", "avx2", "avx512", "neon")


def python(script, **environment):
    """Runs `script` in a fresh interpreter, and returns the JSON on its last line."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RL_ENGINE_")}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(rl_engine.__file__).parents[1],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def extension():
    return importlib.import_module("rl_engine._C")


def test_the_extension_is_built(extension):
    assert "portable" in extension.available_isas()
    assert extension.isa() in extension.available_isas()
    assert set(extension.available_isas()) <= set(ISAS)


TABLES = """
import json
from rl_engine import _C, verify

cases = verify.kernel_cases("cpu")
results = [verify.check(case, "native") for case in cases if case.name != "two_chunks"]
faults = [str(r) for r in results if not r.passed or r.ran != {"native"}]
print(json.dumps({"isa": _C.isa(), "faults": faults}))
"""


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
def test_the_tables_on_each_other_instruction_set(extension, isa):
    if isa not in extension.available_isas():
        pytest.skip(f"this machine has no {isa}")
    if isa == extension.isa():
        pytest.skip("the other tests run on this one")
    assert python(TABLES, RL_ENGINE_CPU_ISA=isa) == {"isa": isa, "faults": []}


WRONG_ISA = """
import json, warnings, torch
warnings.simplefilter("error", RuntimeWarning)
try:
    from rl_engine import ops
    ops.logprob_entropy(torch.zeros(3), torch.tensor(0))
except Exception as error:
    print(json.dumps(str(error)))
else:
    print(json.dumps("ignored"))
"""


@pytest.mark.slow
def test_an_instruction_set_that_the_machine_lacks_is_reported(extension):
    missing = next(isa for isa in ISAS if isa not in extension.available_isas())
    message = python(WRONG_ISA, RL_ENGINE_CPU_ISA=missing)
    assert "RL_ENGINE_CPU_ISA" in message
    assert missing in message


WITHOUT_EXTENSION = """
import json, sys, warnings, torch

class Broken:
    def find_spec(self, name, *_):
        if name == "rl_engine._C":
            raise {error}

sys.meta_path.insert(0, Broken())
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from rl_engine import backends, ops, verify

    call = ops.logprob_entropy, torch.zeros(2), torch.tensor(0)
    quick = [case for case in verify.cases() if "quick" in case.tags]
    errors = [case.judge(case, getattr(ops, case.op), case.inputs()) for case in quick]
    choice = backends.explain(*call)
    try:
        with backends.use("native"):
            forced = repr(call[0](*call[1:]))
    except backends.BackendError as error:
        forced = str(error)

print(json.dumps(dict(
    warnings=[str(w.message) for w in caught],
    worst=max(max(e.values()) for e in errors),
    choice=[choice.backend, choice.rejected["native"]],
    forced=forced,
)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cause"),
    [("ModuleNotFoundError", "No module named _C"), ("ImportError", "undefined symbol: _ZN3c10")],
)
def test_without_the_extension_one_warning_and_right_answers(kind, cause):
    report = python(WITHOUT_EXTENSION.format(error=f"{kind}({cause!r})"))
    (warning,) = report["warnings"]
    assert cause in warning
    assert "pip install --no-build-isolation" in warning
    assert report["worst"] <= 1
    assert report["choice"][0] == "torch"
    assert cause in report["choice"][1]
    assert cause in report["forced"]


IMPORTS = """
import json, sys, torch
before = set(sys.modules)
import rl_engine.ops
added = {name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
compiler = "torch._dynamo" in sys.modules
print(json.dumps([sorted(added - {"torch"}), compiler, torch.cuda.is_initialized()]))
"""


@pytest.mark.slow
def test_importing_the_ops_needs_torch_alone():
    assert python(IMPORTS) == [["rl_engine"], False, False]
