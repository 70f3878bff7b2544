"""Turns one flat table of settings into the configs of a run in an env.

Flags win over a config file, which wins over the env's preset, which wins over the defaults.
"""

import dataclasses
import inspect
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rl_engine.distributed.ray import RayConfig
from rl_engine.distributed.store import StoreConfig
from rl_engine.envs import AgentEnvConfig, EnvConfig
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicy, RunConfig
from rl_engine.loops.loop import Loop, RunSettings
from rl_engine.recipes.presets import PRESETS
from rl_engine.recipes.registry import METHODS, Method, find
from rl_engine.runs.resume import changeable, check_decay
from rl_engine.settings import Needs, field_types, marks, with_suggestion
from rl_engine.user_code import absolute_spec

_log = logging.getLogger(__name__)

# The arguments of the commands and of `rl_engine.train` that belong to no config.
_ARGUMENTS = ("algorithm", "env", "out", "resume", "preset", "quiet", "trust", "config", "help")
# An algorithm's config may repeat a setting of these sections, to read it or to change its default.
_SHAREABLE = ("collection", "updates", "replay")
# Stable-Baselines3's names. By spelling alone, `n_steps` would be taken for `steps`.
_FROM_SB3 = {
    "total_timesteps": "steps",
    "n_steps": "rollout_steps",
    "n_envs": "num_envs",
    "batch_size": "minibatch_size",
    "n_epochs": "epochs",
    "learning_rate": "lr",
    "clip_range": "clip",
    "clip_range_vf": "value_clip",
    "net_arch": "hidden_sizes",
    "ent_coef": "entropy_coef",
    "vf_coef": "value_coef",
    "train_freq": "rollout_steps",
    "gradient_steps": "updates_per_step",
    "n_critics": "critics",
    "exploration_initial_eps": "epsilon",
    "exploration_final_eps": "final_epsilon",
    "target_update_interval": "target_update_every",
    "action_noise": "exploration",
    "target_policy_noise": "target_noise",
    "n_quantiles": "atoms",
    "policy_kwargs": "hidden_sizes",
    "replay_buffer_class": "hindsight",
}
_FROM_SB3_WITH_REPLAY = {"n_steps": "n_step", "ent_coef": "alpha", "minibatch_size": "batch_size"}
# A preset's setting also gives way to these, whose meaning it would change. So a value_range is in
# the env's own units, an lr is the actor's too, and a small tau is applied at each update.
# Dreamer's presets have a grid of bins that just covers the env's usual returns.
_CHANGE_RETURNS = (
    "gamma",
    "reward_scale",
    "normalize_rewards",
    "frame_skip",
    "env_kwargs",
    "bonus",
)
_YIELDS_TO = {
    "reward_scale": ("value_range",),
    "normalize_rewards": ("value_range",),
    "actor_lr": ("lr",),
    "target_update_every": ("tau",),
    "bins": _CHANGE_RETURNS,
    "bin_limit": _CHANGE_RETURNS,
}


def sections(method: Method) -> dict[str, type]:
    """Return the method's config classes by their titles. Their fields are its flags."""
    algorithm, loop = method.cls, method.cls.loop
    if not (isinstance(loop, type) and issubclass(loop, Loop)):
        raise UserError(
            f"{method.name}.loop must be OnPolicy, OffPolicy or Offline, from rl_engine.loops; got "
            f"{loop!r}"
        )
    env = AgentEnvConfig if algorithm.multi_agent else EnvConfig
    found = {"run": RunConfig, "env": env, "algorithm": algorithm.Config, **loop.sections}
    own = _names(algorithm.Config)
    if loop.collection and _names(loop.collection) - own:
        found["collection"] = loop.collection
    if algorithm.multi_agent:
        found = {title: x for title, x in found.items() if title not in ("bonus", "start")}
    elif loop.collects_remotely:
        found["ray"] = RayConfig
    if builtin_ancestor(method) is None:  # Only the networks of our algorithms can be matched up.
        found.pop("start", None)
    if _takes_store(method):
        found["store"] = StoreConfig
    fixed = [x for title, x in found.items() if title not in ("algorithm", *_SHAREABLE)]
    if taken := own & {*_ARGUMENTS, *(name for config in fixed for name in _names(config))}:
        raise UserError(
            f"{algorithm.Config.__name__}.{min(taken)} has the name of one of the run's own "
            "settings. Give the field another name"
        )
    return found


def builtin_ancestor(method: Method) -> str | None:
    """Return the name of the algorithm of ours that the method is, or is a subclass of."""
    names = {entry.path: name for name, entry in METHODS.items()}
    ours = [x for x in method.cls.__mro__ if x.__module__.startswith("rl_engine.algorithms.")]
    return names.get(f"algorithms:{ours[0].__name__}")


def check_takes_store(method: Method) -> None:
    if _takes_store(method):
        return
    why = "act on weights of any age" if method.builtin else "run only rl-engine's own algorithms"
    able = [name for name, entry in METHODS.items() if entry.in_env]
    raise UserError(
        f"{method.name} cannot train through a store, whose samplers {why}. These can: "
        + ", ".join(name for name in able if _takes_store(find(name)))
    )


def from_flat(method: Method, given: Mapping[str, Any]) -> RunSettings:
    """Return these settings over the defaults."""
    classes = sections(method)
    hints = {k: x for config in classes.values() for k, x in field_types(config).items()}
    if "store" in given:
        check_takes_store(method)
    if unknown := [_with_hint(key, hints) for key in given if key not in hints]:
        raise UserError(f"{method.name} has no setting {', '.join(unknown)}")
    values: dict[str, Any] = {
        key: int(x) if hints[key] in (int, int | None) and _is_whole(x) else x  # such as 1e6
        for key, x in given.items()
    }
    if isinstance(values.get("module"), str):
        values["module"] = absolute_spec(values["module"])
    own = _make(classes["algorithm"], values)
    values |= vars(own)
    configs = {
        title: own if title == "algorithm" else _make(x, values) for title, x in classes.items()
    }
    settings = RunSettings(method, configs)
    _check_combination(settings)
    return settings


def over_preset(
    method: Method, env: object, given: Mapping[str, Any], *, preset: bool = True
) -> RunSettings:
    """Return these settings over the env's preset, less any part of it that they rule out."""
    table = _preset(method, env) if preset and isinstance(env, str) else {}
    collectors = given.get("collectors")
    if isinstance(collectors, int) and collectors > table.get("num_envs", EnvConfig.num_envs):
        given = {"num_envs": collectors, **given}  # one for each, unless the user says otherwise
    named = {key for key, value in given.items() if value is not None}
    taken = {
        key: value
        for key, value in table.items()
        if key not in given and named.isdisjoint(_YIELDS_TO.get(key, ()))
    }
    if not _valid(method, {**taken, **given}):
        wanted, taken = taken, {}
        for key, value in wanted.items():
            if _valid(method, {**taken, key: value, **given}):
                taken[key] = value
    run, tuned = from_flat(method, {**taken, **given}).run, table.get("steps", RunConfig.steps)
    # A short trial is then the start of the tuned run, and still learns when it is resumed.
    if "schedule" in taken and run.schedule_steps is None and run.steps < tuned:
        taken["schedule_steps"] = tuned
    return dataclasses.replace(from_flat(method, {**given, **taken}), preset=taken)


def resumed(
    before: RunSettings, preset: Mapping[str, Any], given: Mapping[str, Any]
) -> RunSettings:
    """Return these settings over those of a saved run, of which `preset` came from a preset.

    A preset's `actor_lr` keeps its ratio to `lr`, so that a new `lr` reaches every network.
    """
    old, settings = before.flat, from_flat(before.method, {**before.flat, **given})
    new = settings.flat
    kept = {key: value for key, value in preset.items() if old.get(key) == new.get(key)}
    if "actor_lr" in kept and "actor_lr" not in given and new["lr"] != old["lr"]:
        known = old["actor_lr"] and old["lr"]
        kept["actor_lr"] = old["actor_lr"] * new["lr"] / old["lr"] if known else None
        settings = from_flat(before.method, {**new, "actor_lr": kept["actor_lr"]})
    return dataclasses.replace(settings, preset=kept)


def _valid(method: Method, settings: Mapping[str, Any]) -> bool:
    try:
        from_flat(method, settings)
    except UserError:
        return False
    return True


def advise(settings: RunSettings, *, resuming: bool = False) -> None:
    """Warn of settings that are valid, but will not do what they seem to ask for."""
    if not resuming:  # The defaults that a stored run has may since have changed.
        _warn_of_unused(settings)
    if settings.run.steps <= settings.get("learning_starts", 0):
        _log.warning(
            "learning_starts is %(learning_starts)d and steps only %(steps)d, so this run makes no "
            "update",
            settings.flat,
        )


def _warn_of_unused(settings: RunSettings) -> None:
    """Warn of each setting that the user has changed, and that has no effect beside the others."""
    flat, defaults = settings.flat, from_flat(settings.method, {}).flat
    changed = {name for name, value in flat.items() if value != defaults[name]}
    unused: dict[str, list[str]] = {}
    for config in settings.configs.values():
        for name, needs in marks(type(config), Needs).items():
            if name not in changed or name in settings.preset or needs.switch not in flat:
                continue
            now = (
                flat[needs.switch] if isinstance(flat[needs.switch], list) else [flat[needs.switch]]
            )
            if not (set(now) & set(needs.values) if needs.values else needs.switch in changed):
                shown = " ".join(map(str, now)) or "unset"
                unused.setdefault(f"{needs.switch} is {shown}", []).append(name)
    for condition, names in unused.items():
        _log.warning("setting %s does nothing while %s", ", ".join(names), condition)


def check_schedule(settings: RunSettings, horizon: int) -> None:
    """Refuse steps past the end of a decay to 0. `horizon` is the length of the schedules."""
    decays = {settings.get("schedule"), settings.get("actor_schedule")} & {"linear", "cosine"}
    if decays and "final_lr_fraction" in settings.flat:
        check_decay(min(decays), settings["final_lr_fraction"], horizon, settings.run.steps)


def _preset(method: Method, env: str) -> dict[str, Any]:
    """A subclass has the preset of its base, but for the defaults that its own config declares."""
    if (name := builtin_ancestor(method)) is None:
        return {}
    users = [x for x in method.cls.Config.__mro__ if not x.__module__.startswith("rl_engine.")]
    declared = {key for config in users for key in inspect.get_annotations(config)}
    return {
        key: value
        for key, value in PRESETS.get(name, {}).get(env, {}).items()
        if key not in declared and declared.isdisjoint(_YIELDS_TO.get(key, ()))
    }


def _takes_store(method: Method) -> bool:
    """A store's samplers act on weights of any age, and run no code that the store names."""
    if method.for_language_models or not method.builtin:
        return False
    return method.cls.loop.collects_remotely and _corrects_staleness(method.cls)


def _corrects_staleness(algorithm: Any) -> bool:
    return algorithm.corrects_staleness or issubclass(algorithm.loop, OffPolicy)


def _check_combination(settings: RunSettings) -> None:
    env = settings.env
    if getattr(settings.algorithm, "entities", ()) and (
        env.normalize_observations or env.frame_stack > 1
    ):
        raise UserError(
            "--entities cannot be combined with --normalize-observations or --frame-stack, which "
            "would tie each entity to its slot. Scale the features in the env, and use --recurrent "
            "for memory"
        )
    if ray := settings.configs.get("ray"):
        if ray.collectors and settings.get("store") is not None:
            raise UserError("give collectors or store, not both: each says who steps the envs")
        ray._check_fits(env.num_envs)
        ray._check_staleness(settings.name, corrects=_corrects_staleness(settings.algorithm_class))


def _make(config: type, values: Mapping[str, Any]) -> Any:
    return config(**{name: values[name] for name in _names(config) & values.keys()})


def _names(config: type) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _with_hint(key: str, known: Collection[str]) -> str:
    ours = _FROM_SB3_WITH_REPLAY.get(key) if "buffer_size" in known else None
    ours = ours or _FROM_SB3.get(key)
    return f"{key!r} (it is called {ours!r} here)" if ours in known else with_suggestion(key, known)


def how_to_allow(configs: Iterable[type], names: Iterable[str]) -> str:
    """Return a sentence to follow a refusal to change `names`, if the user declared one of them."""
    for config in configs:
        users = [x for x in config.__mro__ if not x.__module__.startswith("rl_engine.")]
        own = {name for x in users for name in inspect.get_annotations(x)}
        if fixed := sorted(own.intersection(names) - changeable([config]).keys()):
            return (
                f". To let {fixed[0]} change, mark its type in {config.__name__} as "
                "rl_engine.ChangeIsReported[...] or rl_engine.MayChange[...]"
            )
    return ""
