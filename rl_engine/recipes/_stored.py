"""Finding a run in a store, and reading it back. Nothing here loads torch.

Whoever can write to the database can write the description. So nothing in it that names code, or
is handed to the env's, is ever used.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_engine.distributed.store import Store, connection, schema
from rl_engine.distributed.store.connection import connect_within
from rl_engine.errors import UserError
from rl_engine.recipes import _setup
from rl_engine.recipes._sample_config import Whereabouts
from rl_engine.runs import checkpoints
from rl_engine.runs.disk import write_file

_NEEDED = {
    **{"algorithm": str, "config": dict, "env_name": str, "custom": dict, "masked": list},
    **{"observation_space": dict, "action_space": dict, "num_envs": int, "schedule_horizon": int},
}


def opened(where: Whereabouts) -> Store:
    url = os.environ.get(connection.URL_VARIABLE) if where.store is None else where.store
    if not url:
        raise UserError(f"give the database's URL with --store, or in {connection.URL_VARIABLE}")
    return connect_within(url, where.run_name, where.connect_seconds)


def settings(description: Mapping[str, Any], own: Mapping[str, Any]) -> _setup.Setup:
    """The run's, under `own`. Its module and its env's arguments are only ever those of `own`."""
    if bad := [k for k, kind in _NEEDED.items() if not isinstance(description.get(k), kind)]:
        raise UserError(f"the run's description in the store lacks a valid {', '.join(bad)}")
    if (name := description["algorithm"]) not in _setup.STORED:
        raise UserError(f"the store holds a run of {name!r:.100}, which takes no samplers")
    never = {"module": None, "env_kwargs": "{}", "workers": 0}
    return _setup.exact(name, {**description["config"], **never, **own})


def write_best(store: Store, out: Path) -> list[tuple[schema.ValidationScore, Path]]:
    """A folder for each of the kept weights, best first, that reads as a run's does."""
    kept, found = schema.kept(store.notes()), store.fetch(schema.DESCRIPTION)
    if not kept or not found:
        raise UserError(
            "the run has no validated weights; `rl-engine sample --validate` keeps them"
        )
    description = schema.description(found[1])
    setup, env = settings(description, {}), description.get("env")
    is_plain = isinstance(env, str) and ":" not in env
    config = {
        **{key: description[key] for key in _NEEDED},
        "env": env if is_plain and description["config"].get("env_kwargs") == "{}" else None,
        "config": setup.flat,
        **{"preset": {}, "backends": {}, "versions": {}},
        "format_version": checkpoints.FORMAT_VERSION,
    }
    written = []
    for score in kept:
        folder = out.expanduser() / f"steps-{score.env_steps}"
        if weights := store.fetch(score.name):  # unless better ones have just replaced them
            file = folder / "policy.safetensors"
            if any(folder.glob("*")) and not (file.exists() and file.read_bytes() == weights[1]):
                raise UserError(f"{folder} already holds something else. Choose another folder")
            write_file(file, weights[1])
            write_file(folder / "config.json", json.dumps(config, indent=2).encode() + b"\n")
            written.append((score, folder))
    return written
