"""A package's names, loaded on first use, so that reading settings needs no torch."""

import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

from rl_engine.errors import require


def loader(
    package: str, homes: Mapping[str, Iterable[str]], needs: tuple[str, str] | None = None
) -> Callable[[str], Any]:
    """The `__getattr__` of `package`. `homes` lists the names that each of its modules gives.

    `needs` is a library that they all import, and the extra that installs it.
    """
    modules = {name: f"{package}.{home}" for home, names in homes.items() for name in names}

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if needs:
            require(*needs)
        module = import_module(modules[name])
        found = module if modules[name] == f"{package}.{name}" else getattr(module, name)
        setattr(sys.modules[package], name, found)
        return found

    return load
