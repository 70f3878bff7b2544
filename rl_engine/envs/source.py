"""Finds the env that a user named, and makes copies of it. It imports no torch."""

import difflib
import importlib
import inspect
import os
import pkgutil
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from rl_engine import secrets, user_code
from rl_engine.envs import bit_flip, grid_world  # noqa: F401  (they register their ids)
from rl_engine.envs.config import EnvConfig, keyword_arguments
from rl_engine.errors import UserError, install_command

_INSTALLS = {
    "pettingzoo": install_command("multi-agent"),
    "mpe2": "pip install mpe2",
    "pygame": install_command("render"),
}


@dataclass(frozen=True)
class EnvSource:
    """What an env is made from: a registered env's `spec`, or else a `factory`."""

    name: str
    spec: EnvSpec | None = None
    factory: Callable[..., Any] | None = None
    location: str | None = None
    """The `file.py:name` or `module:name` that it was found by, from any working directory."""

    def build(self, config: EnvConfig, render_mode: str | None = None) -> Any:
        """Make one env. An id's env has its step limit, and a factory may give a whole batch."""
        try:
            if self.spec is not None:
                return self._registered(self.spec, config, render_mode)
            assert self.factory is not None
            return _call_factory(self.factory, config, render_mode)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            cause = user_code.describe(error)
            raise UserError(f"env {self.name}: making it raised {cause}") from error

    def _registered(self, spec: EnvSpec, config: EnvConfig, render_mode: str | None) -> Any:
        kwargs = keyword_arguments(config)
        if render_mode:
            kwargs["render_mode"] = render_mode
        if config.max_episode_steps is not None:
            kwargs["max_episode_steps"] = config.max_episode_steps
        if spec.entry_point is None:
            return gymnasium.make_vec(spec, config.num_envs, **kwargs)
        # The batch checks its envs' results and the order of calls, so these wrappers need not.
        kwargs.setdefault("disable_env_checker", True)
        return gymnasium.make(replace(spec, order_enforce=False), **kwargs)

    def to_json(self) -> dict[str, Any] | None:
        """Describe how a new interpreter can find this, or return None if it is only in memory."""
        if self.location is not None:
            return {"name": self.name, "location": self.location}
        spec = self.spec
        if spec is None or not isinstance(spec.entry_point, str) or spec.additional_wrappers:
            return None
        if spec.entry_point.startswith("__main__:"):
            return None
        try:
            text = spec.to_json()
        except (TypeError, ValueError):
            return None
        # JSON turns tuples into lists, and keys into text.
        return {"name": self.name, "spec": text} if EnvSpec.from_json(text) == spec else None

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "EnvSource":
        if "spec" in saved:
            return EnvSource(saved["name"], spec=EnvSpec.from_json(saved["spec"]))
        found = resolve(saved["location"])
        return EnvSource(saved["name"], found.spec, found.factory, found.location)


def resolve(source: Any) -> EnvSource:
    """Find the env that `source` names.

    It is a Gymnasium id, `module:Id`, `file.py:factory`, `module:factory`, a callable, or the name
    of a PettingZoo env's module.
    """
    if callable(source):
        secrets.remember(getattr(source, "keywords", None))
        named = getattr(source, "func", source)  # a functools.partial
        return EnvSource(getattr(named, "__name__", type(named).__name__), factory=source)
    if not isinstance(source, str):
        hint = "; pass a function that makes it" if hasattr(source, "step") else ""
        raise UserError(
            f"env must be a Gymnasium id, file.py:factory or a function, got {source!r:.200}{hint}"
        )
    target, _, name = source.rpartition(":")
    if not target and source not in gymnasium.registry and _is_module_name(source):
        factory, location = _pettingzoo_factory(source)
        return EnvSource(source, factory=factory, location=location)
    if not target:
        return EnvSource(source, spec=_registered_spec(source, source))
    module, location = user_code.load_module(source, "env"), user_code.absolute_spec(source)
    shown = f"{os.path.basename(target)}:{name}"
    is_factory = user_code.is_spec(source) and name not in gymnasium.registry
    if is_factory and (hasattr(module, name.partition(".")[0]) or not _latest(name)):
        return EnvSource(shown, factory=user_code.load_object(source, "env"), location=location)
    return EnvSource(shown, spec=_registered_spec(name, source), location=location)


def _latest(env_id: str) -> str | None:
    """Return the newest registered version of an id, whichever version it names."""
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    version = find_highest_version(namespace, name)
    return None if version is None else get_env_id(namespace, name, version)


def _registered_spec(env_id: str, source: str) -> EnvSpec:
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    latest = _latest(env_id)
    if latest and parse_env_id(env_id)[2] is None:
        return gymnasium.registry[latest]
    if env_id.endswith(".py"):
        raise UserError(f"env {source}: name the function that makes it, as in {env_id}:make_env")
    known = {name.lower(): name for name in gymnasium.registry}
    close = [known[x] for x in difflib.get_close_matches(env_id.lower(), known, 1, 0.7)]
    if guess := latest or next(iter(close), None):
        raise UserError(f"unknown env {source!r}. Did you mean {guess}?")
    raise UserError(
        f"unknown env {source!r}. Give a Gymnasium id, module:Id if importing a module registers "
        "it, file.py:factory, or a PettingZoo module such as mpe2.simple_spread_v4"
    )


def _call_factory(factory: Callable[..., Any], config: EnvConfig, render_mode: str | None) -> Any:
    """Call a factory. It also gets `num_envs` and `render_mode`, if it has such parameters."""
    try:
        parameters = set(inspect.signature(factory).parameters)
    except (TypeError, ValueError):
        parameters = set()
    offered = {"num_envs": config.num_envs, "render_mode": render_mode}
    offered = {key: x for key, x in offered.items() if key in parameters and x is not None}
    env = factory(**offered | keyword_arguments(config))
    if isinstance(env, gymnasium.Env):
        if render_mode in env.metadata.get("render_modes", ()) and env.render_mode is None:
            env.unwrapped.render_mode = render_mode
        if config.max_episode_steps is not None:
            env = gymnasium.wrappers.TimeLimit(env, config.max_episode_steps)
    elif render_mode and hasattr(env, "possible_agents"):
        modes = getattr(env, "metadata", {}).get("render_modes", ())
        if render_mode in modes and getattr(env, "render_mode", None) is None:
            env.render_mode = getattr(env, "unwrapped", env).render_mode = render_mode
    return env


def _is_module_name(source: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*(\.\w+)+", source)) and not source.endswith(".py")


def _pettingzoo_factory(source: str) -> tuple[Callable[..., Any], str]:
    """Return the module's `parallel_env`, or else its `env`, and the `module:name` of that."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "hide")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # PettingZoo warns of this import.
            module = user_code.load_module(f"{source}:env", "env")
    except UserError as error:
        raise _import_error(source, error.__cause__ or error) from error.__cause__
    name = "parallel_env" if hasattr(module, "parallel_env") else "env"
    if not callable(factory := getattr(module, name, None)):
        raise UserError(f"env {source}: this module has no function parallel_env or env")

    def make(render_mode: str | None = None, **keywords: Any) -> Any:
        if render_mode:
            keywords["render_mode"] = render_mode
        return factory(**keywords)

    return make, user_code.absolute_spec(f"{source}:{name}")


def _import_error(source: str, cause: BaseException) -> UserError:
    """Explain why a PettingZoo module could not be imported."""
    missing = (cause.name or "") if isinstance(cause, ModuleNotFoundError) else ""
    if missing in _INSTALLS:
        return UserError(
            f"env {source} needs {missing}, which is not installed. Run: {_INSTALLS[missing]}"
        )
    if missing and f"{source}.".startswith(f"{missing}."):
        return UserError(f"unknown env {source!r}: there is no module {missing}{_hint(missing)}")
    return UserError(f"env {source}: importing it raised {user_code.describe(cause)}")


def _hint(missing: str) -> str:
    package, _, name = missing.rpartition(".")
    if f"{missing}.".startswith("pettingzoo.mpe."):
        return ". Those envs are now in the package mpe2, as in mpe2.simple_spread_v4"
    paths = getattr(importlib.import_module(package), "__path__", []) if package else []
    close = difflib.get_close_matches(name, [x.name for x in pkgutil.iter_modules(paths)], 1)
    return f". Did you mean {package}.{close[0]}?" if close else ""
