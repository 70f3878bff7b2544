"""Parses a command's flags with tyro, without repeating a secret in its complaints."""

import io
from contextlib import nullcontext, redirect_stderr
from typing import Any

import tyro

from rl_engine import secrets


def parse_flags(kind: Any, argv: list[str], **options: Any) -> Any:
    """`tyro.cli` for a dataclass. It quotes the words that it cannot place, and may wrap them."""
    starred = list(map(secrets.starred, argv))
    try:
        with nullcontext() if starred == argv else redirect_stderr(io.StringIO()):
            return tyro.cli(kind, args=argv, **options)
    except SystemExit as stop:
        if stop.code and starred != argv:
            tyro.cli(kind, args=starred, **options)
        raise
