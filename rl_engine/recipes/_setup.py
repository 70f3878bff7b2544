"""One flat table of settings, dealt out to the configs of the run, the env and the algorithm."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rl_engine import algorithms
from rl_engine.collect import BonusConfig
from rl_engine.datasets import DataConfig
from rl_engine.distributed.ray import RayConfig
from rl_engine.distributed.ray.connection import check_installed
from rl_engine.distributed.store import StoreConfig
from rl_engine.distributed.store.connection import connect_within
from rl_engine.envs import AgentEnvConfig, EnvConfig
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicyConfig, RunConfig
from rl_engine.recipes import ALGORITHMS, FAMILIES, IN_ENVS, MULTI_AGENT
from rl_engine.recipes._dreamer_config import SequenceReplayConfig, SequenceUpdatesConfig
from rl_engine.recipes._mixing_config import TeamReplayConfig, TeamUpdatesConfig
from rl_engine.recipes._names import with_suggestion
from rl_engine.recipes._offline_config import (
    BatchesConfig,
    OfflineRunConfig,
    StartConfig,
    TeacherConfig,
    TransitionsConfig,
)
from rl_engine.recipes.presets import PRESETS
from rl_engine.replay.buffer import ReplayConfig
from rl_engine.user_code import absolute_spec, load_object

_FAMILY_OF = {name: family for family, members in FAMILIES.items() for name in members}
# Each family's settings beyond those of the run, the env and the algorithm, by their titles.
_FURTHER: dict[str, dict[str, type]] = {
    "adversarial": {"data": DataConfig, "start": StartConfig},
    "agents": {},
    "cloning": {
        "run": OfflineRunConfig,
        "data": DataConfig,
        "teacher": TeacherConfig,
        "updates": BatchesConfig,
    },
    "offline": {"run": OfflineRunConfig, "data": DataConfig, "updates": TransitionsConfig},
    "dreamer": {
        "updates": SequenceUpdatesConfig,
        "replay": SequenceReplayConfig,
        "bonus": BonusConfig,
    },
    "mixing": {"updates": TeamUpdatesConfig, "replay": TeamReplayConfig},
    "self_play": {},
    "on_policy": {"bonus": BonusConfig},
    "off_policy": {"updates": OffPolicyConfig, "replay": ReplayConfig, "bonus": BonusConfig},
}
for _family in ("on_policy", "off_policy"):
    _FURTHER[_family]["start"] = StartConfig
    _FURTHER[_family]["ray"] = RayConfig
# A store's samplers act on weights of any age, which only these can learn from.
STORED = (*FAMILIES["off_policy"], "impala")
_STEP_COUNTS = (  # which people write as 1e6
    *("steps", "schedule_steps", "eval_every", "checkpoint_every"),
    *("snapshot_every", "log_every", "learning_starts", "buffer_size"),
)
# Stable-Baselines3's names. By spelling alone, `n_steps` would be taken for `steps`.
_FROM_SB3 = {
    **{"total_timesteps": "steps", "n_steps": "rollout_steps", "n_envs": "num_envs"},
    **{"batch_size": "minibatch_size", "n_epochs": "epochs", "learning_rate": "lr"},
    **{"clip_range": "clip", "clip_range_vf": "value_clip", "net_arch": "hidden_sizes"},
    **{"ent_coef": "entropy_coef", "vf_coef": "value_coef"},
    **{"train_freq": "rollout_steps", "gradient_steps": "updates_per_step", "n_critics": "critics"},
    **{"exploration_initial_eps": "epsilon", "exploration_final_eps": "final_epsilon"},
    **{"target_update_interval": "target_update_every", "action_noise": "exploration"},
    **{"target_policy_noise": "target_noise", "n_quantiles": "atoms"},
    **{"policy_kwargs": "hidden_sizes", "replay_buffer_class": "hindsight"},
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


class Setup(NamedTuple):
    name: str
    run: RunConfig
    env: EnvConfig
    algorithm: Any
    preset: dict[str, Any]
    """The settings that came from a preset."""
    further: dict[str, Any]
    """The family's other configs, by their titles."""

    @property
    def family(self) -> str:
        return _FAMILY_OF[self.name]

    @property
    def collectors(self) -> int:
        """How many of Ray's workers step the envs."""
        return self.further["ray"].collectors if "ray" in self.further else 0

    @property
    def store(self) -> StoreConfig | None:
        """Those settings, if samplers step the envs."""
        config = self.further.get("store")
        return config if config and config.store else None

    @property
    def flat(self) -> dict[str, Any]:
        """Every setting, as JSON would give it back."""
        configs = self.run, self.env, self.algorithm, *self.further.values()
        parts = [dataclasses.asdict(config) for config in configs]
        return json.loads(json.dumps({name: v for part in parts for name, v in part.items()}))

    @property
    def algorithm_class(self) -> Any:
        return getattr(algorithms, IN_ENVS[self.name])


def sections(name: str) -> dict[str, type]:
    if name not in IN_ENVS:
        known = f"the algorithms for envs are {', '.join(IN_ENVS)}"
        if name in ALGORITHMS:
            from rl_engine.recipes._llm_methods import METHODS

            raise UserError(f"{known}; for {name}, use rl_engine.llm.{METHODS[name].trainer}")
        raise UserError(f"unknown algorithm {with_suggestion(str(name), IN_ENVS)}; {known}")
    own = getattr(algorithms, f"{IN_ENVS[name]}Config")
    env = AgentEnvConfig if _FAMILY_OF[name] in MULTI_AGENT else EnvConfig
    stored = {"store": StoreConfig} if name in STORED else {}
    return {"run": RunConfig, "env": env, name: own, **_FURTHER[_FAMILY_OF[name]], **stored}


def check_stored(name: str) -> None:
    if name not in STORED:
        raise UserError(
            f"{name} cannot train through a store, whose samplers act on weights of any age. "
            f"These can: {', '.join(STORED)}"
        )


def exact(name: str, settings: Mapping[str, Any]) -> Setup:
    """These settings over the defaults."""
    homes = {f.name: kind for kind in sections(name).values() for f in dataclasses.fields(kind)}
    if "store" in settings:
        check_stored(name)
    if unknown := [_with_hint(key, homes) for key in settings if key not in homes]:
        raise UserError(f"{name} has no setting {', '.join(unknown)}")
    settings = dict(settings)
    for key, value in settings.items():
        if key == "module" and isinstance(value, str):
            settings[key] = absolute_spec(value)
        elif key in _STEP_COUNTS and isinstance(value, float) and value.is_integer():
            settings[key] = int(value)
    configs = {
        title: kind(**{key: value for key, value in settings.items() if homes[key] is kind})
        for title, kind in sections(name).items()
    }
    run, env, algorithm = (configs.pop(title) for title in ("run", "env", name))
    if getattr(algorithm, "entities", ()) and (env.normalize_observations or env.frame_stack > 1):
        raise UserError(
            "entities goes with neither normalize_observations nor frame_stack, which would tie "
            "each entity to its slot. Scale the features in the env, and use recurrent for memory"
        )
    if ray := configs.get("ray"):
        if ray.collectors and settings.get("store") is not None:
            raise UserError("give collectors or store, not both: each says who steps the envs")
        ray._check_fits(env.num_envs)
        ray._check_staleness(name, corrects=name == "impala" or "replay" in configs)
    return Setup(name, run, env, algorithm, preset={}, further=configs)


def _with_hint(key: str, known: Collection[str]) -> str:
    ours = _FROM_SB3_WITH_REPLAY.get(key) if "buffer_size" in known else None
    ours = ours or _FROM_SB3.get(key)
    return f"{key!r} (it is called {ours!r} here)" if ours in known else with_suggestion(key, known)


def over_preset(name: str, env: object, given: Mapping[str, Any], *, preset: bool = True) -> Setup:
    """These settings over the env's preset, less any part of it that they rule out."""
    if given.get("init_from") is not None:
        from rl_engine.recipes._init_from import with_inherited

        given = with_inherited(name, env, given)
    table = PRESETS.get(name, {}).get(env, {}) if preset and isinstance(env, str) else {}
    collectors = given.get("collectors")
    if isinstance(collectors, int) and collectors > table.get("num_envs", EnvConfig.num_envs):
        given = {"num_envs": collectors, **given}  # one for each, unless the user says otherwise
    named = {key for key, value in given.items() if value is not None}
    taken = {
        key: value
        for key, value in table.items()
        if key not in given and named.isdisjoint(_YIELDS_TO.get(key, ()))
    }
    if not _valid(name, {**taken, **given}):
        wanted, taken = taken, {}
        for key, value in wanted.items():
            if _valid(name, {**taken, key: value, **given}):
                taken[key] = value
    run, tuned = exact(name, {**taken, **given}).run, table.get("steps", RunConfig.steps)
    # A short trial is then the start of the tuned run, and still learns when it is resumed.
    if "schedule" in taken and run.schedule_steps is None and run.steps < tuned:
        taken["schedule_steps"] = tuned
    return exact(name, {**given, **taken})._replace(preset=taken)


def resumed(before: Setup, preset: Mapping[str, Any], given: Mapping[str, Any]) -> Setup:
    """These settings over those of a saved run, of which `preset` came from a preset.

    A preset's `actor_lr` keeps its ratio to `lr`, so that a new `lr` reaches every network.
    """
    old, setup = before.flat, exact(before.name, {**before.flat, **given})
    new = setup.flat
    kept = {key: value for key, value in preset.items() if old.get(key) == new.get(key)}
    if "actor_lr" in kept and "actor_lr" not in given and new["lr"] != old["lr"]:
        known = old["actor_lr"] and old["lr"]
        kept["actor_lr"] = old["actor_lr"] * new["lr"] / old["lr"] if known else None
        setup = exact(before.name, {**new, "actor_lr": kept["actor_lr"]})
    return setup._replace(preset=kept)


def _valid(name: str, settings: Mapping[str, Any]) -> bool:
    try:
        exact(name, settings)
    except UserError:
        return False
    return True


def check_sources(setup: Setup, env: object) -> None:
    """Find the env and any module by name, so that a misspelt one starts no env or worker."""
    from rl_engine.envs.source import resolve

    if setup.collectors:
        check_installed()
    resolve(env)
    if setup.algorithm.module is not None:
        load_object(setup.algorithm.module, "module")
    if (config := setup.store) and config.store:
        connect_within(config.store, config.run_name, config.connect_seconds).close()
