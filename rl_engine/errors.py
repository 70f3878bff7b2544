"""`UserError`, which reports a user's mistake rather than ours, and the checks that raise it."""

import importlib.util
import os
from pathlib import Path

from rl_engine.secrets import scrub

__all__ = ["UserError"]


class UserError(ValueError):
    """Bad input or a bad setting. The command line prints the message alone and exits with 2."""

    def __str__(self) -> str:
        return scrub(super().__str__())


def as_path(value: object, name: str) -> Path:
    """Return `value` as a path. Empty text, which would mean the working directory, is refused."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path; got {value!r:.80}")
    if not os.fspath(value):
        raise UserError(f"{name} is empty")
    return Path(value)


def install_command(extra: str) -> str:
    """Return the pip command that adds an extra to the rl-engine that is installed."""
    return f"pip install 'rl-engine[{extra}]'"


def missing(need: str, extra: str) -> UserError:
    """Return the error for a package that is not installed. `need` is such as "LoRA needs peft"."""
    return UserError(f"{need}, which is not installed. Run: {install_command(extra)}")


def require(package: str, extra: str, need: str | None = None) -> None:
    """Raise unless `package` is installed. It is not imported, so this check is fast."""
    if importlib.util.find_spec(package) is None:
        raise missing(need or f"this needs {package}", extra)
