"""Finds settings that are valid, but will not do what they seem to ask for."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from rl_engine.recipes._setup import Setup, exact
from rl_engine.runs import changes

_log = logging.getLogger(__name__)

_NOISY = ("gaussian", "ornstein-uhlenbeck", "parameter-noise")
# Settings that count only if another one has one of these values, or with () is not its default.
_NEEDS: dict[tuple[str, ...], tuple[str, Collection[Any]]] = {
    ("atoms",): ("value_head", ("categorical", "quantile")),
    ("value_range",): ("value_head", ("categorical",)),
    ("entity_size", "entity_heads", "entity_layers"): ("entities", ()),
    ("teacher_best", "teacher_temperature"): ("teacher", ()),
    ("keep_std",): ("init_from", ()),
    ("hyperbolic_k",): ("discount_heads", ()),
    ("priority_alpha", "priority_beta", "priority_eps"): ("prioritized", ()),
    ("hindsight_share",): ("hindsight", ()),
    ("bonus_coef", "final_bonus_coef"): ("bonus", ()),
    ("bonus_bins",): ("bonus", ("count",)),
    ("bonus_lr",): ("bonus", ("rnd",)),
    ("epsilon", "final_epsilon"): ("exploration", ("epsilon-greedy", "parameter-noise")),
    ("boltzmann_temperature", "final_boltzmann_temperature"): ("exploration", ("boltzmann",)),
    ("noise_std", "final_noise_std"): ("exploration", _NOISY),
    ("noise_reversion",): ("exploration", ("ornstein-uhlenbeck",)),
    ("parameter_noise_std",): ("exploration", ("parameter-noise",)),
    ("max_staleness", "send_steps", "ray_address"): ("collectors", ()),
    ("collector_cpus", "collector_gpus", "collector_timeout"): ("collectors", ()),
    ("main_agents", "main_exploiters", "league_exploiters"): ("scheme", ("league",)),
    ("exploiter_share", "exploiter_win_rate", "exploiter_reset"): ("scheme", ("league",)),
    ("forgotten_share",): ("scheme", ("league",)),
    ("weighting",): ("scheme", ("pfsp", "league")),
    ("target_entropy",): ("tune_alpha", (True,)),
}


def advise(setup: Setup, *, resumed: bool = False) -> None:
    settings = setup.flat
    if not resumed:  # The defaults that a stored run has may since have changed.
        _warn_of_unused(settings, exact(setup.name, {}).flat, setup.preset)
    if settings["steps"] <= settings.get("learning_starts", 0):
        _log.warning(
            "learning_starts is %(learning_starts)d and steps only %(steps)d, so this run makes no "
            "update",
            settings,
        )


def _warn_of_unused(
    settings: Mapping[str, Any], defaults: Mapping[str, Any], preset: Collection[str]
) -> None:
    changed = {name for name, value in settings.items() if value != defaults[name]}
    for names, (switch, wanted) in _NEEDS.items():
        if not (given := [name for name in names if name in changed and name not in preset]):
            continue
        if switch not in settings:  # In this algorithm, the name means something else.
            continue
        now = settings[switch] if isinstance(settings[switch], list) else [settings[switch]]
        if not (set(now) & set(wanted) if wanted else switch in changed):
            shown = " ".join(map(str, now)) or "unset"
            _log.warning("setting %s does nothing while %s is %s", ", ".join(given), switch, shown)


def check_schedule(settings: Mapping[str, Any], horizon: int) -> None:
    """Refuse steps past the end of a decay to 0. `horizon` is the length of the schedules."""
    decays = {settings["schedule"], settings.get("actor_schedule", "same")} & {"linear", "cosine"}
    if decays:
        changes.check_decay(min(decays), settings["final_lr_fraction"], horizon, settings["steps"])
