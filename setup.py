"""Adds the compiled kernels to the package, where they can be built."""

import os
import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
kernels = runpy.run_path(str(ROOT / "csrc" / "build.py"))


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        try:
            built = kernels["build"](ROOT / "build" / sys.implementation.cache_tag)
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
