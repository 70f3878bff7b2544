"""Sends an object to a worker, with the user's source files for a machine that lacks them."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator
from ray import cloudpickle

from rl_engine import user_code
from rl_engine.distributed.env_runner import WorkerSpec
from rl_engine.envs.source import resolve
from rl_engine.errors import UserError

_INSTALLED = (os.path.dirname(user_code.__file__) + os.sep, os.path.dirname(os.__file__) + os.sep)
_LARGEST_FILE = 1 << 20


class WorkerPayload(NamedTuple):
    """A pickled object, and what a worker needs to import the code that it refers to."""

    search_path: list[str]
    files: dict[str, tuple[str, bytes]]
    """Each file's original path and content, by its path under a folder on the search path."""
    content: bytes
    """The object in Ray's cloudpickle, which is the only way to send a function with no file."""


def pack_spec(spec: WorkerSpec) -> WorkerPayload:
    """Pack a spec, with its env's registration in case only this process has that."""
    env, registration = spec.env, None
    if isinstance(env, str):
        registration, env = resolve(env).spec, user_code.absolute_spec(env)
        if registration and str(registration.entry_point).startswith("__main__:"):
            creator: Any = load_env_creator(str(registration.entry_point))
            registration = dataclasses.replace(registration, entry_point=creator)
    remedy = "Make what it holds inside the factory or build(), or name it as file.py:name"
    return pack_payload(
        (spec._replace(env=env), registration), "the env, the module or the algorithm", remedy
    )


def unpack_spec(payload: WorkerPayload, stack: ExitStack) -> WorkerSpec:
    """Unpack a spec in a worker, with paths that hold on the worker's machine."""
    (spec, registration), locate = unpack_payload(payload, stack, "the env or the algorithm")
    if registration is not None and ":" not in spec.env:  # a script may have registered it
        gymnasium.registry.setdefault(registration.id, registration)
    config = spec.config
    if getattr(config, "module", None):
        config = dataclasses.replace(config, module=locate(config.module))
    return spec._replace(env=locate(spec.env), module=locate(spec.module), config=config)


def pack_payload(content: Any, what: str, remedy: str) -> WorkerPayload:
    """Pack `content`. If it cannot be pickled, the error names `what` and gives the `remedy`."""
    # A worker cannot import a file that had to be loaded under a generated name.
    unnamed = [
        x for name, x in list(sys.modules.items()) if name.startswith(user_code.GENERATED_PREFIX)
    ]
    with ExitStack() as stack:
        for module in unnamed:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            data = cloudpickle.dumps(content)
        except Exception as error:
            raise UserError(
                f"{what} cannot be sent to a worker: {user_code.describe(error)}. {remedy}"
            ) from error
    return WorkerPayload([os.path.abspath(entry) for entry in sys.path], _own_files(), data)


def unpack_payload(
    payload: WorkerPayload, stack: ExitStack, what: str
) -> tuple[Any, Callable[[Any], Any]]:
    """Return the content, and a function that finds a `file.py:name` on this machine.

    A machine's own copy of a file comes first, as its data may lie beside it. That copy must be the
    same as the trainer's.
    """
    for origin, content in payload.files.values():
        if os.path.isfile(origin) and Path(origin).read_bytes() != content:
            raise UserError(
                f"a worker cannot load {what}: its copy of {origin} differs from the one that the "
                "trainer started with. Give every node the same file"
            )
    sys.path += [x for x in payload.search_path if x not in sys.path and os.path.isdir(x)]
    copies: dict[str, Path] = {}
    if not all(os.path.isfile(origin) for origin, _ in payload.files.values()):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl-engine-")))
        for name, (origin, content) in payload.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            copies[origin] = folder / name
        sys.path.append(str(folder))

    def locate(source: Any) -> Any:
        head, colon, name = source.partition(".py:") if isinstance(source, str) else ("", "", "")
        moved = colon and f"{head}.py" in copies and not os.path.isfile(f"{head}.py")
        return f"{copies[f'{head}.py']}:{name}" if moved else source

    imported_before = _own_files()
    try:
        loaded = cloudpickle.loads(payload.content)
    except Exception as error:
        raise UserError(f"a worker cannot load {what}: {user_code.describe(error)}") from error
    for name, (found, content) in _own_files().items():
        origin, expected = payload.files.get(name, (found, content))
        if content != expected and name not in imported_before:
            raise UserError(
                f"a worker cannot load {what}: it imports {found} in place of {origin}. Rename one "
                "of them"
            )
    return loaded, locate


def _own_files() -> dict[str, tuple[str, bytes]]:
    """Read the modules that this process has loaded, other than installed ones."""
    files = {}
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(origin, str) or not origin.endswith(".py") or name.startswith("__"):
            continue
        if "-packages" in origin or origin.startswith(_INSTALLED) or not os.path.isfile(origin):
            continue
        if os.path.getsize(origin) <= _LARGEST_FILE:
            ending = "/__init__.py" if os.path.basename(origin) == "__init__.py" else ".py"
            files[name.replace(".", "/") + ending] = origin, Path(origin).read_bytes()
    return files
