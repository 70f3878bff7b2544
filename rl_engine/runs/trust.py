"""Decides whether a run folder may run the code that its `config.json` names.

Anyone can write a `config.json`, so the record of what this user started is kept outside the
folder: a file for each run's `id`, with signatures of the code that was named and its arguments.
Code fits the record if it is at the same path, or if it has moved and its files are unchanged.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rl_engine import secrets, user_code
from rl_engine.errors import UserError
from rl_engine.runs import dependencies

_log = logging.getLogger(__name__)

VARIABLE = "RL_ENGINE_TRUST"
# Ray unpickles what its cluster sends, and vLLM's options can name classes. The other two receive
# the run's data and the user's passwords.
CONNECTIONS = ("ray_address", "vllm_options", "vllm_url", "store")
_LOCAL = (None, "{}", "local", "auto")
_PETTINGZOO = re.compile(r"(mpe2|pettingzoo\.[a-z]+)\.\w+_v\d+:env")

_granted = ContextVar("trust", default=False)


@contextmanager
def granted(trust: bool) -> Iterator[None]:
    """With `trust`, every run that is opened within the block may run the code that it names."""
    token = _granted.set(bool(trust) or _granted.get())
    try:
        yield
    finally:
        _granted.reset(token)


def check(config: Mapping[str, Any], run: Path, *roles: str) -> None:
    """Raise unless the run may use what it names in these roles, such as "env" or "reward"."""
    if not (foreign := untrusted(config, roles)):
        return
    role, named = next(iter(foreign.items()))
    hashed = config.get("files", {}).get(role) if isinstance(config.get("files"), dict) else None
    if (
        hashed
        and _record_file(config).exists()
        and dependencies.hash_of(named) not in (None, hashed)
    ):
        cause = "That file has both moved and changed since you started the run"
    else:
        cause = "There is no record that you started the run with that"
    raise UserError(
        f"{run} names the {role.split()[0]} {secrets.starred(named):.300}, which could run any "
        f"code. {cause}. If you trust its config.json and the files that it names, give --trust "
        f"(trust=True in Python, or set {VARIABLE}=1)"
    )


def untrusted(config: Mapping[str, Any], roles: Collection[str]) -> dict[str, str]:
    """Return what the run names in these roles that needs trust and has none."""
    if _granted.get() or os.environ.get(VARIABLE) == "1":
        return {}
    named = {role: x for role, x in _named(config).items() if role.split()[0] in roles}
    try:
        record = set(_record_file(config).read_text().split()) if named else set()
    except (OSError, ValueError):
        record = set()
    return {role: x for role, x in named.items() if not record & _signatures(config, role, x)}


def remember(config: Mapping[str, Any], but: Collection[str] = ()) -> None:
    """Record that this user has started a run with what `config` names, other than those roles."""
    named = {role: x for role, x in _named(config).items() if role not in but}
    if not named:
        return
    file = _record_file(config)
    signatures = sorted(s for role, x in named.items() for s in _signatures(config, role, x))
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text("\n".join(signatures) + "\n")
    except OSError as error:
        _log.warning("cannot write %s (%s), so this run will need --trust", file, error.strerror)


def _named(config: Mapping[str, Any]) -> dict[str, str]:
    named = dependencies.code_of(config)
    if _PETTINGZOO.fullmatch(env := named.get("env", "")) and user_code.absolute_spec(env) == env:
        del named["env"]  # as good as a registered id, unless the working directory shadows it
    sections = [x for key in ("config", "workers") if isinstance(x := config.get(key), dict)]
    for name in CONNECTIONS:
        for value in (section.get(name) for section in sections):
            values = value if isinstance(value, list) else [value]
            if remote := [str(x) for x in values if not _is_local(x)]:
                named[name] = " ".join(remote)
    return named


def _is_local(address: Any) -> bool:
    try:
        host = urlsplit(address if "://" in str(address) else f"//{address}").hostname
    except (ValueError, AttributeError):
        host = None
    plain = not re.search(r"[,{\\]", str(address))  # MongoDB takes a list of hosts
    return address in _LOCAL or (plain and host in ("localhost", "127.0.0.1", "::1"))


def _signatures(config: Mapping[str, Any], role: str, named: str) -> set[str]:
    """Return a signature of the path, and for a user's file one of its content."""
    kind, arguments = role.split()[0], []
    if kind == "env" and isinstance(settings := config.get("config"), dict):
        # A stage's opponent is signed by itself, and may move.
        stages = re.sub(r'"/[^"]*:[\w.]+"', "", str(settings.get("stages")))
        arguments = [settings.get("env_kwargs"), stages]
    forms = [named]
    if kind not in CONNECTIONS and (content := dependencies.hash_of(named)):
        head, text = user_code.split_call(named)
        forms.append(f"{content} {os.path.basename(head)} {text}")
    return {_digest([kind, form, arguments]) for form in forms}


def _record_file(config: Mapping[str, Any]) -> Path:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "rl-engine", "trusted", _digest(config.get("id")))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
