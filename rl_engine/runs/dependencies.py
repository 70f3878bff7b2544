"""The files that a run depends on: where they are after a move, and whether they have changed.

`config.json` holds absolute paths, the `location` of the run folder when they were written, and
under `files` a hash of each piece of code and each reward model.
"""

import hashlib
import json
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rl_engine import user_code
from rl_engine.runs import checkpoints

_log = logging.getLogger(__name__)

_PATH_KEYS = (
    "algorithm_class",
    "env",
    "model",
    "tokenizer",
    "data",
    "eval_data",
    "rewards",
    "tools",
    "environment",
)
_PATH_SETTINGS = ("module", "data", "teacher", "init_from", "stages", "critic")
_QUOTED_PATH = re.compile(r'(?<=")/[^"]*(?=")')  # in classifier("...") and in a stage's opponent
_DOTTED_MODULE = re.compile(r"[A-Za-z_]\w*(\.\w+)+")


def code_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the code that a run's config names, by role: `env`, `module`, `reward 1` and so on."""
    settings, environment = _table(config.get("config")), _table(config.get("environment"))
    named = {"env": config.get("env"), "module": settings.get("module")}
    named["algorithm"] = config.get("algorithm_class")
    named["environment"] = environment.get("spec")
    for role, specs in (
        ("reward", config.get("rewards")),
        ("tool", config.get("tools")),
        ("opponent", _opponents(settings.get("stages"))),
    ):
        specs = specs if isinstance(specs, list | tuple | dict) else [specs]
        named |= {f"{role} {number}": spec for number, spec in enumerate(specs, 1)}
    if isinstance(env := named["env"], str) and _DOTTED_MODULE.fullmatch(env):
        named["env"] = f"{env}:env"  # a PettingZoo module
    return {
        role: spec
        for role, spec in named.items()
        if isinstance(spec, str) and ":" in user_code.split_call(spec)[0]
    }


def class_location(cls: type) -> tuple[str | None, bool]:
    """Return the spec by which another process can import `cls`, and whether that is a script."""
    module = sys.modules.get(cls.__module__)
    path = Path(getattr(module, "__file__", None) or "").absolute()
    found: Any = module
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    if not (found is cls and path.suffix == ".py" and path.is_file()):
        return None, False
    name, in_script = cls.__module__, cls.__module__ == "__main__"
    if any(path.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")):
        return (None if in_script else f"{name}:{cls.__qualname__}"), False
    if in_script or ("." not in name and path.name != "__init__.py"):
        return f"{path}:{cls.__qualname__}", in_script
    root = path.parents[name.count(".") + (path.name == "__init__.py")]
    return f"{root / name}:{cls.__qualname__}", False


def hash_of(spec: str) -> str | None:
    """Return a hash of the file that `spec` names and of those beside it that it imports."""
    files = user_code.source_files(user_code.absolute_spec(user_code.split_call(spec)[0]))
    digests = [
        hashlib.sha256(file.read_bytes()).digest() for file in files if os.access(file, os.R_OK)
    ]
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None


def hashes(config: Mapping[str, Any]) -> dict[str, str]:
    """Return what `config.json` holds as `files`."""
    return {role: found for role, (_, find) in _hashable(config).items() if (found := find())}


def report_changes(old: Mapping[str, Any], new: Mapping[str, Any], *roles: str) -> None:
    """Warn of each input of `new` whose hash is not the one in `old`, among `roles` or all."""
    known = _table(old.get("files"))
    for role, (name, find) in _hashable(new).items():
        wanted = role in known and (not roles or role.split()[0] in roles)
        if wanted and (now := find()) not in (None, known[role]):
            _log.warning(
                "the %s %s has changed since the run was last started (hash %.8s, now %.8s). It "
                "is used as it is now",
                role.split()[0],
                name,
                known[role],
                now,
            )
    before, after = (_table(config.get("fingerprints")) for config in (old, new))
    for role in sorted(before.keys() & after.keys()):
        if before[role] != after[role]:
            _log.warning(
                "the code or the values of the %s in memory have changed since the run was last "
                "started (hash %.8s, now %.8s). They are used as they are now",
                role,
                before[role],
                after[role],
            )


def _hashable(config: Mapping[str, Any]) -> dict[str, tuple[str, Callable[[], str | None]]]:
    """Return for each role what a message calls it and a function that hashes it."""
    found: dict[str, tuple[str, Callable[[], str | None]]] = {}
    for role, spec in code_of(config).items():
        file = user_code.split_call(spec)[0].rpartition(":")[0]
        found[role] = f"file {file}, or a module beside it that it imports,", partial(hash_of, spec)
    for number, spec in enumerate(config.get("rewards") or (), 1):
        if str(spec).startswith("classifier(") and (folder := _QUOTED_PATH.search(spec)):
            found[f"reward {number}"] = f"model {folder[0]}", partial(_hash_of_model, folder[0])
    return found


def _hash_of_model(folder: str) -> str | None:
    files = [checkpoints.describe(file) for file in sorted(Path(folder).glob("*.safetensors"))]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest() if files else None


def relocated(config: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """Return the config of the run now in `run`, with the paths of files that moved with it.

    A file that has the same place relative to the run as before wins over the original.
    """
    old, new = config.get("location"), os.path.abspath(run.expanduser())
    if not isinstance(old, str) or os.path.realpath(old) == os.path.realpath(new):
        return dict(config)
    moves = list(
        zip([Path(old), *Path(old).parents], [Path(new), *Path(new).parents], strict=False)
    )

    def path(text: str) -> str:
        for before, now in moves:
            if f"{text}/".startswith(prefix := os.path.join(before, "")):
                beside = os.path.join(now, text[len(prefix) :]).rstrip("/")
                return beside if _exists(beside) else text
        return text

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item) for item in value]
        if not isinstance(value, str):
            return value
        return path(value) if value[:1] == "/" else _QUOTED_PATH.sub(lambda m: path(m[0]), value)

    moved = {**config, **{key: walk(config[key]) for key in _PATH_KEYS if key in config}}
    if settings := _table(config.get("config")):
        paths = {key: walk(settings[key]) for key in _PATH_SETTINGS if key in settings}
        moved["config"] = {**settings, **paths}
    return moved


def _exists(text: str) -> bool:
    """Look for a path, a spec, or a dataset's folder with a `:subset` or an `@split`."""
    folder = re.sub(r"[:@][^/]*$", "", text)
    return os.path.exists(text) or os.path.isdir(folder) or bool(user_code.source_files(text))


def _opponents(stages: Any) -> list[Any]:
    try:
        tables = json.loads(stages) if isinstance(stages, str) else stages
        return [_table(stage).get("opponent") for stage in tables]
    except (TypeError, ValueError, RecursionError):  # The settings' own check reports it.
        return []


def _table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
