"""Reads a command line: a choice from a menu, and flags as people write them."""

import argparse
import io
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from decimal import Decimal
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.settings import with_suggestion

TRUST_HELP = "Let a run folder that came from elsewhere run the code that it names."


def choose(program: str, kind: str, entries: Mapping[str, str], argv: Sequence[str]) -> str:
    """Return the first argument, which must be in `entries`. `--help` lists them and exits."""
    if argv and argv[0] in entries:
        return argv[0]
    width = max(map(len, entries))
    listing = "".join(f"  {name:<{width}}  {summary}\n" for name, summary in entries.items())
    usage = (
        f"usage: {program} {kind.upper()} [OPTIONS]\n\n{listing}\n"
        f"`{program} {kind.upper()} --help` lists its options."
    )
    if argv and argv[0] in ("-h", "--help"):
        print(usage)
        raise SystemExit(0)
    if not argv or argv[0].startswith("-"):
        raise UserError(f"name the {kind} first\n\n{usage}")
    raise UserError(f"unknown {kind} {with_suggestion(argv[0], entries)}\n\n{usage}")


def parse_flags(kind: Any, argv: list[str], **options: Any) -> Any:
    """Call `tyro.cli` for a dataclass, without letting its complaints repeat a secret."""
    import tyro  # The menus appear sooner without it.

    starred = list(map(secrets.starred, argv))
    try:
        with nullcontext() if starred == argv else redirect_stderr(io.StringIO()):
            return tyro.cli(kind, args=argv, **options)
    except SystemExit as stop:
        if stop.code and starred != argv:
            tyro.cli(kind, args=starred, **options)
        raise


def named_flags(argv: list[str]) -> list[str]:
    return [word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--"]


def take_flag(program: str, name: str, argv: list[str]) -> tuple[str | None, list[str]]:
    """Return the value of the flag `--name`, and `argv` without it."""
    parser = _parser(program)
    parser.add_argument(f"--{name}")
    found, rest = parser.parse_known_args(argv)
    return getattr(found, name), rest


def join_repeated(program: str, repeated: list[str], argv: list[str]) -> list[str]:
    """Join the values of each list whose flag is repeated."""
    parser = _parser(program)
    for name in repeated:
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, action="extend", nargs="+")
    found, rest = parser.parse_known_args(argv)
    for name in repeated:
        if values := getattr(found, name):
            rest += [f"--{name.replace('_', '-')}", *values]
    return rest


def expand_counts(argv: list[str], names: Collection[str]) -> list[str]:
    """Return `argv` with counts such as `--steps 1e6` in plain digits, for the flags in `names`."""
    words = list(argv)
    for index, word in enumerate(argv):
        flag, equals, value = word.partition("=")
        if flag[:2] == "--" and flag[2:].replace("-", "_") in names:
            if equals:
                words[index] = f"{flag}={_digits(value)}"
            elif index + 1 < len(argv):
                words[index + 1] = _digits(argv[index + 1])
    return words


def _digits(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,20}(\.[0-9]*)?[eE]\+?[0-9]{1,2}", text):
        number = Decimal(text)
        return str(int(number)) if number == int(number) else text
    return text


def _parser(program: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(program, f"{program} --help", add_help=False, allow_abbrev=False)
