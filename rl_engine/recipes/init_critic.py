"""Starts a run's critic from another run's, with the settings and statistics of its units."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from rl_engine import envs
from rl_engine.algorithms.actor_critic import ActorCriticConfig
from rl_engine.algorithms.critics import ActorAndCriticsConfig
from rl_engine.algorithms.sac import SoftConfig
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.errors import UserError
from rl_engine.loops.loop import RunSettings
from rl_engine.nn import Actor
from rl_engine.nn.q_networks import QTower
from rl_engine.nn.values import ValueConfig
from rl_engine.recipes.registry import Method
from rl_engine.recipes.settings import builtin_ancestor, from_flat
from rl_engine.runs import read_checkpoint

RETURNS = ("gamma", "normalize_rewards", "reward_scale", "reward_clip")
"""The settings that say what a value stands for."""
_DISCRIMINATOR = ("reward_form", "absorbing", "discriminator_sizes")
_TEMPERATURE = ("alpha", "tune_alpha", "target_entropy")
_CRITIC_PARTS = ("critic", "critics", "target_critics", "value_head")


def return_settings(source: RunSettings, method: Method) -> dict[str, Any]:
    """Return the source's discount, and its reward transforms if `method` has its rewards."""
    if "gamma" not in source.flat:
        return {}
    same_rewards = (builtin_ancestor(source.method) == "gail") == (
        builtin_ancestor(method) == "gail"
    )
    return {key: source.flat[key] for key in (RETURNS if same_rewards else ("gamma",))}


def value_settings(source: RunSettings) -> dict[str, Any]:
    """Return the settings of the source's value head, without those that it leaves unused."""
    config = source.algorithm if isinstance(source.algorithm, ValueConfig) else ValueConfig()
    used = {
        "atoms": config.value_head != "scalar",
        "value_range": config.value_head == "categorical",
        "hyperbolic_k": config.discount_heads > 1,
    }
    names = [field.name for field in dataclasses.fields(ValueConfig)]
    return {name: getattr(config, name) for name in names if used.get(name, True)}


def critic_settings(
    source: RunSettings, method: Method, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the defaults with which a run of `method` has a critic like the source's."""
    if _kind_of_critic(source) != _kind_of_critic(from_flat(method, {})):
        return {}
    names = ["critic", *_DISCRIMINATOR, *_TEMPERATURE]
    names += (
        ["critics", "baseline"]
        if builtin_ancestor(method) == builtin_ancestor(source.method)
        else []
    )
    settings = {key: source.flat[key] for key in names if key in source.flat}
    values = value_settings(source)
    if any(given.get(key, values[key]) != values[key] for key in ("value_head", "discount_heads")):
        return settings
    return settings | values


def carry_over(
    run: Path,
    before: RunSettings,
    source_actor: Any,
    settings: RunSettings,
    algorithm: Any,
    wrapped: Sequence[envs.Env],
) -> str:
    """Give `algorithm` the critic of the source in `run`, and the `wrapped` envs its statistics.

    Returns what was taken, in words, with the reason if the critic stays new.
    """
    if builtin_ancestor(settings.method) == "dqn":
        _load_statistics(wrapped, _statistics(_latest_state(run)))
        return "its Q-network"
    if not getattr(settings.algorithm, "baseline", True):
        return "its actor"
    obstacle = _critic_obstacle(before, settings)
    if obstacle is None:
        obstacle = _copy_critic(
            _latest_state(run), source_actor, before, settings, algorithm, wrapped
        )
    if obstacle:
        return f"its actor, with a new critic, since {obstacle}"
    if settings.configs["start"].init_best and not shared_value_rows(algorithm.actor):
        return "its best actor, and its latest critic"
    return "its actor and its critic"


def shared_value_rows(actor: Any) -> int:
    """Return how many of the last outputs of the actor's MLP belong to a critic that shares it."""
    if type(actor) is not Actor or isinstance(actor.tower, QTower) or actor.tower.mlp is None:
        return 0
    return actor.tower.mlp.sizes[-1] - getattr(actor.head, "features", actor.head.width)


def _kind_of_critic(settings: RunSettings) -> str | None:
    config = settings.algorithm
    if isinstance(config, ActorAndCriticsConfig):
        return "of actions"
    if isinstance(config, ActorCriticConfig) and getattr(config, "baseline", True):
        return "of imitation" if builtin_ancestor(settings.method) == "gail" else "of states"
    return None


def _critic_obstacle(before: RunSettings, settings: RunSettings) -> str | None:
    """Return why the settings rule the source's critic out, if they do."""
    if not settings.configs["start"].keep_critic:
        return "keep_critic is off"
    if _kind_of_critic(before) != _kind_of_critic(settings):
        return f"that {before.name} run has none that {settings.name} can use"
    old, new = (
        {key: x.flat.get(key) for key in (*RETURNS, *_DISCRIMINATOR)} | value_settings(x)
        for x in (before, settings)
    )
    changed = [key for key in old if key in new and old[key] != new[key]]
    return f"{changed[0]} has changed" if changed else None


def _copy_critic(
    state: Mapping[str, Any],
    source_actor: Any,
    before: RunSettings,
    settings: RunSettings,
    algorithm: Any,
    wrapped: Sequence[envs.Env],
) -> str | None:
    """Copy the critic from the checkpoint's `state`, or else return why that cannot be done."""
    saved, statistics = state.get("algorithm", {}), _statistics(state)
    learner, learned = getattr(algorithm, "ppo", algorithm), saved.get("ppo", saved)
    holder = "networks" if hasattr(learner, "networks") else "network"
    networks, weights = getattr(learner, holder), learned.get(holder, {})
    ours, theirs = _critic_in(networks.state_dict()), _critic_in(weights)
    rows = shared_value_rows(algorithm.actor)
    if not state and (ours or builtin_ancestor(settings.method) == "gail"):
        return "that run has no checkpoint to read it from"
    if settings.env.normalize_rewards and "returns" not in statistics:
        return "that run has not saved the statistics of its rewards"
    shapes = [{key: x.shape for key, x in side.items()} for side in (ours, theirs)]
    if shapes[0] != shapes[1] or rows != shared_value_rows(source_actor):
        return "that run's has another shape"

    soft = all(isinstance(x.algorithm, SoftConfig) for x in (before, settings))
    if (
        soft
        and settings.algorithm.tune_alpha
        and settings.algorithm.alpha == before.algorithm.alpha
    ):
        theirs["log_alpha.0"] = weights["log_alpha.0"]  # The values count the entropy at this.
    networks.load_state_dict(theirs, strict=False)
    for part in ("weights", "biases") if rows else ():
        own, given = (getattr(x.tower.mlp, part)[-1].data for x in (algorithm.actor, source_actor))
        own[-rows:].copy_(given[-rows:])
    if (
        builtin_ancestor(settings.method) == "gail"
    ):  # Its critic values the discriminator's rewards.
        algorithm.discriminator.load_state_dict(saved["discriminator"])
        algorithm._moments.load_state_dict(saved["moments"])
    _load_statistics(wrapped, statistics)
    return None


def _critic_in(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: x for key, x in weights.items() if key.partition(".")[0] in _CRITIC_PARTS}


def _latest_state(run: Path) -> Mapping[str, Any]:
    """Return the source's newest checkpoint, or nothing if it has no whole one."""
    try:
        found = read_checkpoint(run)
    except UserError:
        return {}
    return found[1] if found else {}


def _statistics(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's normaliser statistics, including keys that only a critic sees."""
    collector = state.get("collector", {})
    found = collector.get("statistics") or SharedMoments.saved_in(collector.get("env", {}))
    return found | SharedMoments.saved_in(state.get("rewards", {}))


def _load_statistics(wrapped: Sequence[envs.Env], saved: Mapping[str, Any]) -> None:
    for moments in map(SharedMoments, wrapped):
        moments.load_state_dict({**moments.state_dict(), **saved})
