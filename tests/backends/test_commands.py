"""`rl-engine verify` and `rl-engine doctor`."""

import subprocess
import sys
import time

import pytest
import torch

from rl_engine import cli, verify
from rl_engine.backends import extension, verdicts
from rl_engine.cli import doctor
from rl_engine.verify import survey, workers

# Each worker runs the top of this script too.
PLANTED = """
import os, sys
sys.modules.update(dict.fromkeys(["tyro", "rich", "yaml", "matplotlib", "tensorboard"]))
import torch
from rl_engine import cli
from rl_engine.ops.tree_attention import native

def decode(heads, spans, scoring, out, sound=native.decode):
    sound(heads, spans, scoring, out)
    if scoring.softcap and out.dtype == torch.float32:
        out.mul_(1.01)
    if scoring.softcap and out.dtype == torch.float16:
        raise RuntimeError("the launch failed")
    if scoring.softcap and out.dtype == torch.bfloat16:
        os._exit(7)

native.decode = decode
if __name__ == "__main__":
    sys.exit(cli.main(sys.argv[1:]))
"""


def row(text, op, backend):
    return next(x[2:] for x in map(str.split, text.splitlines()) if x[:2] == [op, backend])


@pytest.mark.slow
def test_wrong_raising_and_crashing_kernels_are_named_and_the_run_goes_on(tmp_path):
    script = tmp_path / "planted.py"
    script.write_text(PLANTED)
    flags = "verify --quick --device cpu --backend native --op decode_attention gae"
    done = subprocess.run(
        [sys.executable, script, *flags.split()], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 1, done.stderr
    for dtype, symptom in {
        "float32": "out: ",
        "float16": "RuntimeError: the launch failed",
        "bfloat16": "its process died with exit code 7",
    }.items():
        assert f"FAILED decode_attention-every_option-{dtype} on native: {symptom}" in done.stdout
    assert row(done.stdout, "decode_attention", "native")[:4] == ["6", "0", "3", "0"]
    assert row(done.stdout, "gae", "native")[:4] == ["6", "0", "0", "0"]


@pytest.mark.slow
def test_a_sound_op_passes_in_two_processes(capsys):
    assert cli.main(["verify", "--quick", "--device", "cpu", "--op", "gae", "--jobs", "2"]) == 0
    text = capsys.readouterr().out
    *counts, error, ms, torch_ms = row(text, "gae", "native")
    assert counts == ["6", "0", "0", "0"]
    assert 0 < float(error) <= 1
    assert float(ms) > 0
    assert row(text, "gae", "torch")[-2:] == [torch_ms, torch_ms]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cpu --backend sdpa", "needs a GPU"),
        ("--device cpu --backend native --op group_advantages", "has no kernel"),
        ("--device gpu", "--device gpu"),
        ("--jobs 0", "--jobs"),
        ("--op gea", "gae"),
        ("--op gae --time-limit 0.001", "no case was run"),
    ],
)
def test_a_run_that_can_check_nothing_does_not_pass(capsys, flags, message):
    assert cli.main(["verify", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_refusal_is_not_a_failure():
    index = [case.dtype for case in verify.cases("gae")].index(torch.float64)
    outcome = survey.perform(torch.device("cpu"), survey.Task("gae", "native", index))
    assert (outcome.refusal, outcome.failure) == ("float64 runs on the PyTorch path only", None)


def test_an_op_with_cpu_kernels_alone_has_only_pytorchs_path_on_a_gpu():
    assert survey.backends_of("mlp", "cpu") == ["native", "torch"]
    assert survey.backends_of("mlp", "cuda") == survey.backends_of("value_loss", "cpu") == ["torch"]
    assert survey.backends_of("gae", "cuda") == ["native", "triton", "torch"]


@pytest.mark.parametrize(
    "op", [op for op, x in verify.TABLES.items() if "cuda" not in x.kernels_on]
)
def test_the_small_ops_can_be_timed(op):
    outcome = survey.perform(torch.device("cpu"), survey.Task(op, "native", None))
    assert (outcome.refusal, outcome.failure) == (None, None)


def test_a_task_that_hangs_is_lost():
    ((_, answer),) = workers.run(time.sleep, [600], jobs=1, patience=0.3)
    assert answer == workers.Lost("gave no answer in 0.3 s")


def test_doctor_shows_the_build_and_the_choices(capsys):
    assert cli.main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"GPU: {'built for' if extension.module.gpu() else 'not built'}" in text
    assert row(text, "attention", "native") == row(text, "mlp", "native") == []
    assert row(text, "action_logprob_entropy", "torch") == []


def test_doctor_says_how_to_get_flash_attn_and_lists_verdicts(machine, monkeypatch):
    machine(flash_attn=None)
    assert "pip install --no-build-isolation 'flash-attn<3'" in "".join(doctor._libraries())
    for name, value in {"is_available": True, "current_device": 0, "device_count": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    verdicts.write(torch.device("cuda", 0), "gae triton float32", "returns is nan")
    assert "FAILED: returns is nan" in "".join(doctor._self_check())
    doctor._forget_verdicts()
    assert "FAILED" not in "".join(doctor._self_check())
