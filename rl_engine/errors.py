"""The error that stands for a user's mistake rather than ours."""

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
    """Empty text is refused, since it would stand for the working directory."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path; got {value!r:.80}")
    if not os.fspath(value):
        raise UserError(f"{name} is empty")
    return Path(value)


def install_command(extra: str) -> str:
    """pip keeps the rl-engine that it finds installed, however that came, and adds the extra."""
    return f"pip install 'rl-engine[{extra}]'"


def missing(need: str, extra: str) -> UserError:
    """`need` reads as "LoRA needs peft"."""
    return UserError(f"{need}, which is not installed. Run: {install_command(extra)}")


def require(package: str, extra: str, need: str | None = None) -> None:
    """Loads nothing, so it can come before the slow imports."""
    if importlib.util.find_spec(package) is None:
        raise missing(need or f"this needs {package}", extra)
