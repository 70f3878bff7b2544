"""Loads the compiled extension once, and keeps the cause if that fails."""

import importlib
import warnings
from types import ModuleType

BUILD_COMMAND = "pip install setuptools ninja pybind11 && pip install --no-build-isolation -e ."


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        return importlib.import_module("rl_engine._C"), None
    except ModuleNotFoundError as error:
        return None, f"the extension rl_engine._C is not built ({error})"
    except Exception as error:  # A library built for another torch fails in many ways.
        return None, f"the extension rl_engine._C failed to load ({error})"


module, failure = _load()
_warned = False


def remedy() -> str:
    return f"With a C++ compiler installed, run this in the rl-engine checkout: {BUILD_COMMAND}"


def warn_once() -> None:
    global _warned
    if not _warned:
        _warned = True
        message = f"rl_engine is using slower back ends than its own kernels: {failure}. {remedy()}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
