"""Loads the object that `file.py:name` or `module:name` names, and finds its source files."""

import ast
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError

GENERATED_PREFIX = "_source_"
"""Begins the name of a module whose file's own name was taken."""

_PACKAGE = Path(__file__).parent
_NOT_THE_USERS = (str(_PACKAGE) + os.sep, os.path.dirname(os.__file__), "<frozen")
_CALL = re.compile(r"(\w+|.+?:[\w.]+)\((.*)\)", re.S)

_Sources = tuple[tuple[Path, bytes], ...]
_imported: dict[str, tuple[Path, bytes]] = {}  # the users' modules by name, as they were imported


def load_object(spec: str, what: str) -> Callable[..., Any]:
    """Load the function or class that `spec` names. Errors call it `what`, such as "reward"."""
    if not is_spec(spec):
        raise UserError(f"{what} {spec!r} must be file.py:name or module:name")
    module = load_module(spec, what)
    target, _, name = spec.rpartition(":")
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise UserError(
            f"{what} {spec}: {Path(target).name} has no {name!r}. "
            f"It defines: {', '.join(defined) or 'no functions'}"
        ) from None
    if not callable(found):
        raise UserError(f"{what} {spec}: {name} is a {type(found).__name__}, not a function")
    return found


def load_module(spec: str, what: str) -> ModuleType:
    """Import the file or module that comes before the last colon of `spec`."""
    path = Path(absolute_spec(spec).rpartition(":")[0])
    if path.suffix == ".py" and not os.path.isfile(path):
        raise UserError(f"{what} {spec}: there is no file {path}")
    try:
        sources = tuple((file, file.read_bytes()) for file in source_files(f"{path}:_"))
        _forget_stale(sources[path.suffix == ".py" :], path.parent)
        if path.suffix == ".py":
            return _run_file(path, sources)
        with _importing_from(path.parent if path.is_absolute() else None):
            return importlib.import_module(path.name)
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} {spec}: importing it raised {describe(error)}") from error


def is_spec(spec: str) -> bool:
    """Whether `spec` has the form `file.py:name` or `module:name`."""
    target, _, name = spec.rpartition(":")
    return bool(target) and all(part.isidentifier() for part in name.split("."))


def absolute_spec(spec: str) -> str:
    """Return a `spec` that works from any working directory. A bare name is unchanged.

    A module in the working directory gets that as its root: `/project/package.module:name`.
    """
    target, _, name = spec.rpartition(":")
    if not target:
        return spec
    is_module = Path(target).name == target and not target.endswith(".py")
    top = target.partition(".")[0]
    if is_module and not importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]):
        return spec
    return f"{Path(target).expanduser().absolute()}:{name}"


def split_call(spec: str) -> tuple[str, str | None]:
    """Split `name(arguments)` into the name and the text of its arguments, if it has any."""
    call = _CALL.fullmatch(spec)
    return (call[1], call[2]) if call else (spec, None)


def source_files(spec: str) -> list[Path]:
    """List the file that an absolute `spec` names, then the files beside it that it imports.

    Nothing is run. The list is empty for an installed module and for a file that is missing.
    """
    target = Path(split_call(spec)[0].rpartition(":")[0])
    if not target.is_absolute():
        return []
    root = target.parent
    files = [target] if target.suffix == ".py" else _module_files(root, target.name)[::-1]
    files = [file for file in files if file.is_file()]
    for file in files:  # The list grows during the loop.
        files += [x for x in dict.fromkeys(_imported_by(file, root)) if x not in files]
    return files


def with_variables(value: Any) -> Any:
    """Return text, or lists and dicts of it, with each `${NAME}` read from the environment."""

    def read(reference: re.Match[str]) -> str:
        if (found := os.environ.get(name := reference[1])) is None:
            raise UserError(
                f"the environment variable {name} is not set. A run stores no secrets, so it "
                "reads this one from there"
            )
        if "SECRET" in name or secrets.is_secret(name, found):
            secrets.remember_value(name, found)
        return found

    if isinstance(value, dict):
        return {key: with_variables(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_variables(item) for item in value]
    return secrets.REFERENCE.sub(read, value) if isinstance(value, str) else value


def describe(error: BaseException) -> str:
    """Describe an exception on one line, with the last line of the user's code that it passed."""
    secrets.scrub_error(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if not frame.filename.startswith(_NOT_THE_USERS) and "-packages" not in frame.filename
    ]
    message = " ".join(secrets.scrub(str(error)).split())
    place = f" ({own[-1].filename} line {own[-1].lineno})" if own else ""
    return type(error).__name__ + (f": {message:.500}" if message else "") + place


def _imported_by(file: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Running it will report that.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(base, f"{node.module or ''}.{alias.name}".strip("."))


def _module_files(root: Path, name: str) -> list[Path]:
    """List the files under `root` that importing the dotted `name` runs, outermost first."""
    parts = name.split(".")
    if root / parts[0] == _PACKAGE:  # The user's file is in a checkout of this package.
        return []
    places = [root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
    files = [x for place in places for x in (place / "__init__.py", Path(f"{place}.py"))]
    return [file for file in files if os.path.isfile(file)]


def _forget_stale(sources: _Sources, root: Path) -> None:
    """Unload modules that an earlier spec imported from another folder or before an edit."""
    wanted = {}
    for file, source in sources:
        parts = Path(os.path.relpath(file, root)).with_suffix("").parts
        wanted[".".join(parts).removesuffix(".__init__")] = file, source
    if any(_imported.get(name, now) != now for name, now in wanted.items()):
        for name in wanted.keys() & _imported.keys():
            sys.modules.pop(name, None)
    for name, now in wanted.items():
        loaded = sys.modules.get(name)
        if loaded is None or getattr(loaded, "__file__", None) == str(now[0]):  # not a library
            _imported[name] = now


@functools.cache
def _run_file(path: Path, sources: _Sources) -> ModuleType:
    """Run a file as a module. It is cached by content, so that its functions share globals."""
    with _importing_from(path.parent):
        # Under its own name, spawned workers and its siblings can import it too; but a
        # `math.py`, or a second `rewards.py`, must not take another module's place.
        name = path.stem
        if name in sys.modules or "." in name or _is_installed(name, path):
            name = GENERATED_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        module.__spec__ = importlib.util.spec_from_file_location(name, path)
        try:
            exec(compile(sources[0][1], str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return module


def _is_installed(name: str, path: Path) -> bool:
    elsewhere = [entry for entry in sys.path if Path(entry).absolute() != path.parent]
    spec = importlib.machinery.PathFinder.find_spec(name, elsewhere)
    return spec is not None and spec.origin is not None


@contextmanager
def _importing_from(folder: Path | None) -> Iterator[None]:
    """Search `folder` first during the block, and afterwards last, to shadow no library."""
    if folder is None:
        yield
        return
    importlib.invalidate_caches()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
