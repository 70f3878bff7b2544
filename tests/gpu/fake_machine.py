"""A machine whose torch, compilers and GPUs are whatever a test says."""

import sys
from types import SimpleNamespace

from csrc import toolchains

VARIABLES = "CUDA_HOME CUDA_PATH ROCM_PATH ROCM_HOME TORCH_CUDA_ARCH_LIST PYTORCH_ROCM_ARCH"
VARIABLES += " CXX HIPFLAGS RL_KERNEL_ROCM_ATTN_BACKEND"


class FakeMachine:
    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        self.torch_folder = root / "site/torch"
        for name in VARIABLES.split():
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(root / "usr/bin"))
        monkeypatch.setattr(toolchains, "CUDA_HOME", root / "usr/local/cuda")
        monkeypatch.setattr(toolchains, "ROCM_HOME", root / "opt/rocm")

    def write(self, path, text=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, path, script=""):
        path = self.write(path, f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def module(self, name, **attributes):
        """With no attributes, the module is one that does not import."""
        self.patch.setitem(sys.modules, name, SimpleNamespace(**attributes) if attributes else None)

    def torch(self, *, cuda=None, hip=None, version="2.13.0", gpus=(), built_for=("gfx942",)):
        """`gpus` are capabilities such as (9, 0), or ROCm's names."""
        self.write("site/torch/version.py", f"__version__ = {version!r}\n{cuda = }\n{hip = }\n")
        devices = [
            SimpleNamespace(gcnArchName=x) if hip else SimpleNamespace(major=x[0], minor=x[1])
            for x in gpus
        ]
        runtime = SimpleNamespace(
            is_available=lambda: bool(devices),
            device_count=devices.__len__,
            get_device_properties=devices.__getitem__,
            get_arch_list=lambda: list(built_for),
        )
        self.module("torch", __version__=version, version=SimpleNamespace(hip=hip), cuda=runtime)

    def nvcc(self, home, release="13.0", archs=(75, 80, 86, 89, 90, 100, 120)):
        listing = " ".join(f"compute_{x}" for x in archs)
        return self.program(f"{home}/bin/nvcc", f"echo release {release}, {listing}")

    def rocm(self, home="opt/rocm", hip=(7, 1), archs=("gfx90a", "gfx942", "gfx1100")):
        defines = "#define HIP_VERSION_MAJOR {}\n#define HIP_VERSION_MINOR {}\n".format(*hip)
        self.write(f"{home}/include/hip/hip_version.h", defines)
        self.program(f"{home}/bin/hipcc")
        return self.program(f"{home}/llvm/bin/clang++", f"printf '\\t%s\\n' {' '.join(archs)} >&2")
