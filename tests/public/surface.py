"""The public names and the command line as lines of text.

`python -m tests.public.surface` rewrites the two files that pin them.
"""

import contextlib
import functools
import importlib
import inspect
import io
import os
import re
from pathlib import Path
from unittest import mock

from rl_engine import cli
from rl_engine.loops.loop import Loop

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_DUNDERS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


def documented_modules():
    pages = sorted((ROOT / "docs/api").glob("*.md"))
    return sorted(x for page in pages for x in re.findall(r"(?m)^::: (\S+)", page.read_text()))


def _ours(thing):
    return thing.__module__.startswith("rl_engine")


def _default(value):
    plain = value is None or isinstance(value, (bool, int, float, str, tuple))
    return repr(value) if plain else "..."


def _parameters(function):
    """Without annotations, which no caller depends on."""
    shown = [
        p.replace(
            annotation=p.empty,
            default=p.empty if p.default is p.empty else _Text(_default(p.default)),
        )
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(shown))


class _Text(str):
    __repr__ = str.__str__


def _class_lines(name, kind):
    if issubclass(kind, Loop):  # An algorithm only names its loop, whose methods may change.
        yield name
        return
    bare = issubclass(kind, BaseException) or getattr(kind, "_is_protocol", False)
    yield name if bare else name + _parameters(kind)
    members = {k: v for base in kind.__mro__[::-1] if _ours(base) for k, v in vars(base).items()}
    for key, member in sorted(members.items()):
        if key.startswith("_") and key not in _DUNDERS:
            continue
        if isinstance(member, (property, functools.cached_property)):
            yield f"{name}.{key}"
        elif inspect.isroutine(member) and callable(getattr(kind, key)):
            yield f"{name}.{key}{_parameters(getattr(kind, key))}"


def api():
    for module in map(importlib.import_module, documented_modules()):
        for key in sorted(module.__all__):
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(thing):
                yield from _class_lines(name, thing)
            else:
                yield name + (_parameters(thing) if callable(thing) else "")


def commands(words=()):
    """Each command with its flags, as `--help` gives them."""
    printed = io.StringIO()
    with mock.patch.dict(os.environ, COLUMNS="90"), contextlib.redirect_stdout(printed):
        assert cli.main([*words, "--help"]) == 0
    text = printed.getvalue()
    if text.rstrip().endswith("lists its options."):
        for word in re.findall(r"(?m)^  ([a-z]\S*)", text):
            yield from commands((*words, word))
        return
    # An entry begins at the margin; a flag that a description mentions does not.
    entries = re.findall(r"(?m)^[│| ] (--[\w-]+(?:, --[\w-]+)*)", text)
    assert entries, text
    flags = sorted(flag for entry in entries for flag in entry.split(", "))
    yield f"{' '.join(words)}: {' '.join(flags)}"


PINS = {"api.txt": api, "commands.txt": commands}

if __name__ == "__main__":
    for file, lines in PINS.items():
        (HERE / file).write_text("".join(f"{line}\n" for line in lines()))
