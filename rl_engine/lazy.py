"""Imports a package's public names on first use, so that importing the package stays fast."""

import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

from rl_engine.errors import require


def loader(
    package: str, homes: Mapping[str, Iterable[str]], needs: tuple[str, str] | None = None
) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package`. `homes` lists the names that each module defines.

    `needs` is a library that all those modules import, and the extra that installs it.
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
