"""Starts a run's critic from another run's, with the settings and statistics of its units."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_engine.algorithms.actor_critic import ActorCriticConfig
from rl_engine.algorithms.critics import ActorAndCriticsConfig
from rl_engine.algorithms.sac import SoftConfig
from rl_engine.errors import UserError
from rl_engine.nn.values import ValueConfig
from rl_engine.recipes import _setup
from rl_engine.runs import read_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from rl_engine import envs

RETURNS = ("gamma", "normalize_rewards", "reward_scale", "reward_clip")
"""The settings that say what a value stands for."""
_DISCRIMINATOR = ("reward_form", "absorbing", "discriminator_sizes")
_TEMPERATURE = ("alpha", "tune_alpha", "target_entropy")
_CRITIC_PARTS = ("critic", "critics", "target_critics", "value_head")


def return_settings(source: _setup.Setup, name: str) -> dict[str, Any]:
    """The source's discount, and its reward transforms if a run of `name` has the same rewards."""
    if source.family == "cloning":
        return {}
    same_rewards = (source.name == "gail") == (name == "gail")
    return {key: source.flat[key] for key in (RETURNS if same_rewards else ("gamma",))}


def value_settings(source: _setup.Setup) -> dict[str, Any]:
    """The settings of the source's value head, without those that it leaves unused."""
    config = source.algorithm if isinstance(source.algorithm, ValueConfig) else ValueConfig()
    used = {
        "atoms": config.value_head != "scalar",
        "value_range": config.value_head == "categorical",
        "hyperbolic_k": config.discount_heads > 1,
    }
    names = [field.name for field in dataclasses.fields(ValueConfig)]
    return {name: getattr(config, name) for name in names if used.get(name, True)}


def critic_settings(source: _setup.Setup, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults with which a run of `name` has a critic like the source's."""
    if _kind_of_critic(source) != _kind_of_critic(_setup.exact(name, {})):
        return {}
    names = ["critic", *_DISCRIMINATOR, *_TEMPERATURE]
    names += ["critics", "baseline"] if name == source.name else []
    settings = {key: source.flat[key] for key in names if key in source.flat}
    values = value_settings(source)
    if any(given.get(key, values[key]) != values[key] for key in ("value_head", "discount_heads")):
        return settings
    return settings | values


def carry_over(
    run: Path,
    before: _setup.Setup,
    source_actor: Any,
    setup: _setup.Setup,
    algorithm: Any,
    wrapped: Sequence["envs.Env"],
) -> str:
    """Give `algorithm` the critic of the source in `run`, and the `wrapped` envs its statistics.

    Returns what was taken, in words, with the reason if the critic stays new.
    """
    if setup.name == "dqn":
        _load_statistics(wrapped, _statistics(_latest_state(run)))
        return "its Q-network"
    if not getattr(setup.algorithm, "baseline", True):
        return "its actor"
    obstacle = _obstacle(before, setup)
    if obstacle is None:
        obstacle = _copy(_latest_state(run), source_actor, before, setup, algorithm, wrapped)
    if obstacle:
        return f"its actor, with a new critic, since {obstacle}"
    if setup.further["start"].init_best and not shared_value_rows(algorithm.actor):
        return "its best actor, and its latest critic"
    return "its actor and its critic"


def shared_value_rows(actor: Any) -> int:
    """How many of the last outputs of the actor's MLP belong to a critic that shares it."""
    from rl_engine.nn import Actor
    from rl_engine.nn.q_networks import QTower

    if type(actor) is not Actor or isinstance(actor.tower, QTower) or actor.tower.mlp is None:
        return 0
    return actor.tower.mlp.sizes[-1] - getattr(actor.head, "features", actor.head.width)


def _kind_of_critic(setup: _setup.Setup) -> str | None:
    config = setup.algorithm
    if isinstance(config, ActorAndCriticsConfig):
        return "of actions"
    if isinstance(config, ActorCriticConfig) and getattr(config, "baseline", True):
        return "of imitation" if setup.name == "gail" else "of states"
    return None


def _obstacle(before: _setup.Setup, setup: _setup.Setup) -> str | None:
    """Why the settings rule the source's critic out, if they do."""
    if not setup.further["start"].keep_critic:
        return "keep_critic is off"
    if _kind_of_critic(before) != _kind_of_critic(setup):
        return f"that {before.name} run has none that {setup.name} can use"
    old, new = (
        {key: x.flat.get(key) for key in (*RETURNS, *_DISCRIMINATOR)} | value_settings(x)
        for x in (before, setup)
    )
    changed = [key for key in old if key in new and old[key] != new[key]]
    return f"{changed[0]} has changed" if changed else None


def _copy(
    state: Mapping[str, Any],
    source_actor: Any,
    before: _setup.Setup,
    setup: _setup.Setup,
    algorithm: Any,
    wrapped: Sequence["envs.Env"],
) -> str | None:
    """Copy the critic from the checkpoint's `state`, or else return why that cannot be done."""
    saved, statistics = state.get("algorithm", {}), _statistics(state)
    learner, learned = getattr(algorithm, "ppo", algorithm), saved.get("ppo", saved)
    holder = "networks" if hasattr(learner, "networks") else "network"
    networks, weights = getattr(learner, holder), learned.get(holder, {})
    ours, theirs = _critic_in(networks.state_dict()), _critic_in(weights)
    rows = shared_value_rows(algorithm.actor)
    if not state and (ours or setup.name == "gail"):
        return "that run has no checkpoint to read it from"
    if setup.env.normalize_rewards and "returns" not in statistics:
        return "that run has not saved the statistics of its rewards"
    shapes = [{key: x.shape for key, x in side.items()} for side in (ours, theirs)]
    if shapes[0] != shapes[1] or rows != shared_value_rows(source_actor):
        return "that run's has another shape"

    soft = all(isinstance(x.algorithm, SoftConfig) for x in (before, setup))
    if soft and setup.algorithm.tune_alpha and setup.algorithm.alpha == before.algorithm.alpha:
        theirs["log_alpha.0"] = weights["log_alpha.0"]  # The values count the entropy at this.
    networks.load_state_dict(theirs, strict=False)
    for part in ("weights", "biases") if rows else ():
        own, given = (getattr(x.tower.mlp, part)[-1].data for x in (algorithm.actor, source_actor))
        own[-rows:].copy_(given[-rows:])
    if setup.name == "gail":  # Its critic values the discriminator's rewards.
        algorithm.discriminator.load_state_dict(saved["discriminator"])
        algorithm._moments.load_state_dict(saved["moments"])
    _load_statistics(wrapped, statistics)
    return None


def _critic_in(weights: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    return {key: x for key, x in weights.items() if key.partition(".")[0] in _CRITIC_PARTS}


def _latest_state(run: Path) -> Mapping[str, Any]:
    """The source's newest checkpoint, or nothing if it has no whole one. The actor needs none."""
    try:
        found = read_checkpoint(run)
    except UserError:
        return {}
    return found[1] if found else {}


def _statistics(state: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the normalisers in a checkpoint, which also cover keys that only a critic sees."""
    from rl_engine.distributed.statistics import SharedMoments

    collector = state.get("collector", {})
    found = collector.get("statistics") or SharedMoments.saved_in(collector.get("env", {}))
    return found | SharedMoments.saved_in(state.get("rewards", {}))


def _load_statistics(wrapped: Sequence["envs.Env"], saved: Mapping[str, Any]) -> None:
    from rl_engine.distributed.statistics import SharedMoments

    for moments in map(SharedMoments, wrapped):
        moments.load_state_dict({**moments.state_dict(), **saved})
