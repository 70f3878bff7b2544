"""The settings that make an env a particular task, for a run that takes them from elsewhere."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from rl_engine.envs import EnvConfig
from rl_engine.recipes._setup import Setup

SETTINGS = ("env_kwargs", "max_episode_steps", "frame_skip", "action_masks")


def settings_of(setup: Setup) -> dict[str, Any]:
    return {name: getattr(setup.env, name) for name in SETTINGS}


def is_same_env(saved: Mapping[str, Any], env: Any) -> bool:
    """Whether `env`, a name or a factory, is that of the run with this `config.json`.

    Envs are compared by name, so a file may have moved, and may now be given as its function.
    """
    function = getattr(env, "func", env)  # of a functools.partial
    name = env if isinstance(env, str) else getattr(function, "__name__", type(function).__name__)
    return is_same_name(saved["env_name"], name)


def is_same_name(first: str, second: str) -> bool:
    """Whether two of `[module:]Id[-vN]` or `[file.py:]factory` agree in all that both give."""
    (file, _, name), (other_file, _, other) = (x.rpartition(":") for x in (first, second))
    if file and other_file and os.path.basename(file) != os.path.basename(other_file):
        return False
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
