"""scripts/check_rocm_env.py on a made-up healthy machine, and then with each thing broken."""

import os
import shutil
import subprocess
import sys

import pytest

from csrc import toolchains
from scripts import check_rocm_env
from tests.gpu.fake_machine import FakeMachine

HEALTHY = {"hip": "7.1.25424", "gpus": ["gfx942:sramecc+:xnack-"]}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = FakeMachine(tmp_path, monkeypatch)
    monkeypatch.setattr(check_rocm_env, "toolchains", vars(toolchains))
    machine.write("dev/kfd")
    machine.write("dev/dri/renderD128")
    machine.torch(**HEALTHY)
    machine.rocm()
    for name in ("triton", "triton.backends.amd", "flash_attn"):
        machine.module(name, __version__="3.0")
    machine.module("rl_engine._C", gpu=lambda: "rocm gfx90a gfx942")
    return machine


def deny(machine, name):
    access = os.access
    machine.patch.setattr(os, "access", lambda x, mode: name not in str(x) and access(x, mode))


def hide_gpus(machine):
    machine.torch(hip="7.1")
    machine.patch.setenv("HIP_VISIBLE_DEVICES", "9")


FAILURES = {
    "--device /dev/kfd": lambda m: (m.root / "dev/kfd").unlink(),
    "renderD* is missing": lambda m: shutil.rmtree(m.root / "dev/dri"),
    "usermod -aG": lambda m: deny(m, "dev/kfd"),
    "dri/renderD128": lambda m: deny(m, "dri/renderD"),
    "torch does not import": lambda m: m.module("torch"),
    "not a ROCm build": lambda m: m.torch(cuda="13.0"),
    "2.9.1 is too old": lambda m: m.torch(**HEALTHY, version="2.9.1"),
    "check HIP_VISIBLE_DEVICES=9": hide_gpus,
    "torch has no code for gfx942": lambda m: m.torch(**HEALTHY, built_for=["gfx90a"]),
    "no HIP headers": lambda m: shutil.rmtree(m.root / "opt/rocm/include"),
    "set ROCM_PATH to a ROCm 7": lambda m: m.rocm(hip=(6, 4)),
    "cannot build for gfx942": lambda m: m.rocm(archs=["gfx90a"]),
    "leaves out gfx942": lambda m: m.patch.setenv("PYTORCH_ROCM_ARCH", "gfx90a"),
    'PYTORCH_ROCM_ARCH="gfx942" pip': lambda m: m.module("rl_engine._C", gpu=lambda: "rocm gfx90a"),
}
WARNINGS = {
    "install the HIP SDK": lambda m: shutil.rmtree(m.root / "opt/rocm"),
    "triton does not import": lambda m: m.module("triton"),
    "no AMD back end": lambda m: m.module("triton.backends.amd"),
    "RL_KERNEL_ROCM_ATTN_BACKEND=sdpa": lambda m: m.module("flash_attn"),
    "rl_engine._C does not import": lambda m: m.module("rl_engine._C"),
    "without ROCm kernels": lambda m: m.module("rl_engine._C", gpu=lambda: ""),
}


def test_a_healthy_machine_has_nothing_to_fix(machine, capsys):
    assert check_rocm_env.main(machine.root / "dev") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 7


@pytest.mark.parametrize("advice", [*FAILURES, *WARNINGS])
def test_one_fault_gives_one_fix(machine, capsys, advice):
    (FAILURES | WARNINGS)[advice](machine)
    assert check_rocm_env.main(machine.root / "dev") == (advice in FAILURES)
    report = capsys.readouterr().out
    assert advice in report
    assert report.count("fix:") == 1


def test_flash_attn_is_not_asked_for_when_sdpa_is_chosen(machine, monkeypatch, capsys):
    machine.module("flash_attn")
    monkeypatch.setenv("RL_KERNEL_ROCM_ATTN_BACKEND", "sdpa")
    assert check_rocm_env.main(machine.root / "dev") == 0
    assert "fix:" not in capsys.readouterr().out


def test_the_script_runs_with_no_packages_at_all(tmp_path):
    command = [sys.executable, "-I", "-S", check_rocm_env.__file__]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "install a ROCm build of torch" in done.stdout
