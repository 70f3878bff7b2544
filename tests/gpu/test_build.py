"""Which GPU compiler the build picks, and for which architectures, on made-up machines."""

import pytest

from csrc import toolchains
from tests.gpu.fake_machine import FakeMachine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return FakeMachine(tmp_path, monkeypatch)


def find(machine):
    return toolchains.find(machine.torch_folder)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        ({}, "neither a CUDA nor a ROCm build"),
        ({"cuda": "13.0"}, "no nvcc"),
        ({"hip": "7.1"}, "no ROCm compiler"),
    ],
)
def test_with_no_toolchain_the_reason_is_given(machine, build, reason):
    machine.torch(**build)
    with pytest.raises(toolchains.Absent, match=reason):
        find(machine)


@pytest.mark.parametrize("home", ["usr", "usr/local/cuda", "site/nvidia/cu13"])
def test_nvcc_is_found_on_path_in_its_usual_place_and_from_pip(machine, home):
    machine.torch(cuda="13.0")
    nvcc = machine.nvcc(home)
    assert find(machine).command[0] == str(nvcc)


def test_nvcc_of_torchs_version_is_preferred_and_a_newer_one_needs_asking_for(machine, monkeypatch):
    machine.torch(cuda="12.8")
    newer = machine.nvcc("usr", "13.0")
    with pytest.raises(toolchains.Absent, match=r"CUDA 12\.8"):
        find(machine)
    for home, release in (("site/nvidia/cu12", "11.8"), ("usr/local/cuda", "12.4")):
        nvcc = machine.nvcc(home, release)
        assert find(machine).command[0] == str(nvcc)
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "usr"))
    assert find(machine).command[0] == str(newer)


@pytest.mark.parametrize(("variable", "build"), [("CUDA_HOME", "cuda"), ("ROCM_PATH", "hip")])
def test_a_home_with_no_compiler_is_named_and_not_passed_over(
    machine, monkeypatch, variable, build
):
    machine.torch(**{build: "13.0"})
    machine.nvcc("usr")
    machine.rocm()
    monkeypatch.setenv(variable, str(machine.root / "empty"))
    with pytest.raises(toolchains.Absent, match=f"{variable} is .*empty"):
        find(machine)


@pytest.mark.parametrize(
    ("listed", "gpus", "target", "codes"),
    [
        ("8.0;9.0", [(8, 6)], "8.0 9.0", "sm_80 sm_90"),
        (" 8.0  9.0+PTX;", [], "8.0 9.0+PTX", "sm_80 sm_90 compute_90"),
        ("9.0a 10.0f", [], "9.0a 10.0f", "sm_90a sm_100f"),
        ("Ampere;8.0;8.6", [], "8.0 8.6+PTX", "sm_80 sm_86 compute_86"),
        ("", [(9, 0), (8, 6), (9, 0)], "9.0 8.6", "sm_90 sm_86"),
        ("native", [(8, 9)], "8.9", "sm_89"),
        ("", [(13, 0)], "12.0+PTX", "sm_120 compute_120"),
        ("", [], "7.5 8.0 9.0 10.0 12.0+PTX", "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
    ],
)
def test_cuda_architectures(machine, monkeypatch, listed, gpus, target, codes):
    machine.torch(cuda="13.0", gpus=gpus)
    machine.nvcc("usr")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    toolchain = find(machine)
    assert toolchain.target == f"cuda {target}"
    assert [x.split(",code=")[1] for x in toolchain.command if "gencode" in x] == codes.split()


def test_the_default_is_what_an_older_toolkit_knows(machine):
    machine.torch(cuda="12.4")
    machine.nvcc("usr", "12.4", archs=(70, 75, 80, 90))
    assert find(machine).target == "cuda 7.5 8.0 9.0+PTX"


@pytest.mark.parametrize("listed", ["7.0", "sm_90", "Hoper"])
def test_a_cuda_architecture_that_cannot_be_built_is_an_error(machine, monkeypatch, listed):
    machine.torch(cuda="13.0")
    machine.nvcc("usr")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"8.0 {listed}")
    with pytest.raises(ValueError, match=f"'{listed}'; set TORCH_CUDA_ARCH_LIST to some of 7.5"):
        find(machine)


def test_rocm_is_found_by_its_variable_then_by_hipcc_then_in_its_usual_place(machine, monkeypatch):
    machine.torch(hip="7.1")
    usual, by_hipcc, named = (machine.rocm(x) for x in ("opt/rocm", "opt/rocm-7", "mine"))
    assert find(machine).command[0] == str(usual)
    monkeypatch.setenv("PATH", str(machine.root / "opt/rocm-7/bin"))
    assert find(machine).command[0] == str(by_hipcc)
    monkeypatch.setenv("ROCM_PATH", str(machine.root / "mine"))
    assert find(machine).command[0] == str(named)


@pytest.mark.parametrize(
    ("listed", "gpus", "archs"),
    [
        ("gfx90a:xnack-;gfx942", ["gfx1100"], "gfx90a:xnack- gfx942"),
        ("", ["gfx942:sramecc+:xnack-"] * 2, "gfx942"),
        ("", [], "gfx90a gfx942 gfx1100"),
    ],
)
def test_rocm_architectures(machine, monkeypatch, listed, gpus, archs):
    machine.torch(hip="7.1", gpus=gpus)
    machine.rocm()
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", listed)
    toolchain = find(machine)
    assert toolchain.target == f"rocm {archs}"
    assert [x.split("=")[1] for x in toolchain.command if "offload-arch" in x] == archs.split()


def test_a_gpu_too_new_for_the_rocm_compiler_is_an_error(machine):
    machine.torch(hip="7.1", gpus=["gfx950"])
    machine.rocm()
    with pytest.raises(ValueError, match="cannot build for gfx950"):
        find(machine)
