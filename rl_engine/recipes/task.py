"""Compares the env and task of a run with those of another, whose policy or data it takes."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from gymnasium import Space

from rl_engine.envs import EnvConfig
from rl_engine.envs.space_layout import leaf_spaces
from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprint
from rl_engine.loops.loop import RunSettings
from rl_engine.runs import dependencies
from rl_engine.user_code import absolute_spec, source_files

TASK_SETTINGS = ("env_kwargs", "max_episode_steps", "frame_skip", "action_masks")
"""The settings that make an env a particular task."""


def task_settings(settings: RunSettings) -> dict[str, Any]:
    return {name: getattr(settings.env, name) for name in TASK_SETTINGS}


def is_same_env(saved: Mapping[str, Any], env: Any) -> bool:
    """Return whether `env`, a name or a factory, is that of the run with this `config.json`.

    Envs are compared by name, so a file may have been edited or moved, and may now be given as its
    module or its function. Where a name says too little, their hashes decide.
    """
    if isinstance(env, str):
        return _is_same_spec(saved, env)
    function = getattr(env, "func", env)  # of a functools.partial
    name = getattr(function, "__name__", type(function).__name__)
    # The name of a lambda, a closure, a partial or an instance leaves out the values that it holds.
    holds_values = "<" in getattr(env, "__qualname__", "<")
    if holds_values and (known := (saved.get("fingerprints") or {}).get("env")):
        return fingerprint(env) == known
    return name != "<lambda>" and _is_same_id(saved["env_name"].rpartition(":")[2], name)


def _is_same_spec(saved: Mapping[str, Any], spec: str) -> bool:
    """Compare `[module:]Id[-vN]` or `file.py:factory`, which must agree in all that both give."""
    (place, _, name), (new_place, _, new) = (x.rpartition(":") for x in (saved["env_name"], spec))
    if not _is_same_id(name, new):
        return False
    if not (place and new_place):
        return True
    known = (saved.get("files") or {}).get("env")
    if known and known == dependencies.hash_of(spec):
        return True
    files = [source_files(absolute_spec(x))[:1] for x in (saved.get("env") or "", spec)]
    if all(files):
        return files[0][0].samefile(files[1][0])
    modules = (os.path.basename(x).removesuffix(".py").split(".") for x in (place, new_place))
    return all(a == b for a, b in zip(*map(reversed, modules), strict=False))


def _is_same_id(name: str, other: str) -> bool:
    return re.sub(r"-v\d+$", "", name) == other or name in (other, re.sub(r"-v\d+$", "", other))


def overridden(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` over `inherited`. `env_kwargs` merge by key, and an empty one clears them."""
    settings = {**inherited, **given}
    if "env_kwargs" in inherited and "env_kwargs" in given:
        old, new = (
            json.loads(EnvConfig(env_kwargs=x["env_kwargs"]).env_kwargs) for x in (inherited, given)
        )
        settings["env_kwargs"] = json.dumps(old | new if new else {})
    return settings


def check_order(kind: str, trained: Space[Any], wanted: Space[Any]) -> None:
    """Raise unless two Dict spaces have one order, which a network's inputs and outputs follow."""
    theirs, ours = ([name for name, _ in leaf_spaces(x, f"{kind}s")] for x in (trained, wanted))
    if theirs != ours:
        raise UserError(
            f"its network has the parts {', '.join(theirs)} in that order, and the env has "
            f"{', '.join(ours)}. Give the env's {kind} space the network's order"
        )
