"""Adds the compiled kernels to the package, where they can be built."""

import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
kernels = runpy.run_path(str(ROOT / "csrc" / "build.py"))
toolchains = runpy.run_path(str(ROOT / "csrc" / "toolchains.py"))


def gpu_toolchain() -> Any:
    try:
        toolchain = toolchains["find"](kernels["package_dir"]("torch"))
    except toolchains["Absent"] as reason:
        print(f"rl-engine: building the CPU kernels only: {reason}", file=sys.stderr)
        return None
    except ValueError as error:
        raise CompileError(str(error)) from None
    print(f"rl-engine: building for {toolchain.target}: {toolchain.command[0]}", file=sys.stderr)
    return toolchain


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        folder = ROOT / "build" / sys.implementation.cache_tag
        try:
            built = kernels["build"](folder, gpu=gpu_toolchain())
        except kernels["BuildError"] as error:
            raise CompileError(str(error)) from None
        for name, library in built.items():
            target = Path(self.get_ext_fullpath(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            # Replaced rather than rewritten, since a running process may have the old one mapped.
            os.replace(shutil.copy(library, target.with_suffix(".new")), target)


if obstacle := kernels["obstacle"]():
    print(f"rl-engine: installing without the compiled kernels: {obstacle}", file=sys.stderr)
    setup()
else:
    setup(
        ext_modules=[Extension(name, []) for name in ("rl_engine._C", "rl_engine._kernels")],
        cmdclass={"build_ext": BuildWithNinja},
    )
