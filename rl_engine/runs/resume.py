"""Checks the settings of a resumed run against the marks on its configs' fields."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.settings import OnResume, marks

_log = logging.getLogger(__name__)


def changeable(configs: Iterable[type]) -> dict[str, OnResume]:
    """Return the settings of these config classes that may change, each with its rule."""
    return {name: rule for config in configs for name, rule in marks(config, OnResume).items()}


def compare(
    configs: Iterable[type], old: Mapping[str, Any], new: Mapping[str, Any], otherwise: str
) -> None:
    """Refuse or report each setting that has changed. `otherwise` says what to do instead."""
    rules = changeable(configs)
    changes = {
        name: f"{name} was {_shown(old[name])} and is now {_shown(value)}"
        for name, value in new.items()
        if old.get(name, value) != value and not _is_harmless(rules.get(name), old[name], value)
    }
    if refused := [text for name, text in changes.items() if rules.get(name) != OnResume.REPORTED]:
        raise UserError(
            f"cannot resume with other settings: {'; '.join(refused)}. Restore them, or {otherwise}"
        )
    for change in changes.values():
        note(change)


def _is_harmless(rule: OnResume | None, old: Any, new: Any) -> bool:
    if rule is OnResume.MOVED:
        return bool(old and new)
    return rule is OnResume.FREE or (rule is OnResume.SECRET and secrets.same(old, new))


def note(change: str) -> None:
    _log.warning("%s, so the run may differ from an uninterrupted one", change)


def check_decay(schedule: str, final_fraction: float, horizon: int, steps: int) -> None:
    """Refuse steps past the end of a decay to 0, which would learn nothing."""
    if schedule == "constant" or steps <= horizon:
        return
    if final_fraction == 0:
        raise UserError(
            f"the {schedule} schedule ends at {horizon:,} steps, so later ones would have a "
            f"learning rate of 0. Give --schedule-steps {steps} to stretch it over the whole run, "
            "or --schedule constant, or --final-lr-fraction to go on at a floor"
        )
    _log.warning(
        "the %s schedule ends at %s steps, so later ones stay at %g of the learning rate. To "
        "stretch it over the whole run, give --schedule-steps %d",
        schedule,
        f"{horizon:,}",
        final_fraction,
        steps,
    )


def _shown(value: Any) -> str:
    return secrets.starred(repr(value))
