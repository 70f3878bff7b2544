"""Which settings may change when a run is resumed. Nothing here loads torch."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Any setting that is not listed here must stay as it was."""

    free: Collection[str]
    """They say how long, where or how closely watched a run is, but not what it learns."""
    noted: Collection[str]
    """They change the step size, the rounding or the draws, so a change is reported."""
    movable: Collection[str] = ()
    """Paths. The run has a hash of what they hold, or no longer needs it."""
    secret: Collection[str] = ()
    """They may be given again for the sake of their secrets, and must otherwise be the same."""

    @property
    def names(self) -> set[str]:
        return {*self.free, *self.noted, *self.movable, *self.secret}

    def compare(self, old: Mapping[str, Any], new: Mapping[str, Any], otherwise: str) -> None:
        """Refuse or report each change. `otherwise` is what to do in place of resuming."""
        changes = {
            name: f"{name} was {_shown(old[name])} and is now {_shown(value)}"
            for name, value in new.items()
            if name not in self.free
            and old.get(name, value) != value
            and not (name in self.movable and old[name] and value)
            and not (name in self.secret and secrets.same(old[name], value))
        }
        if refused := [change for name, change in changes.items() if name not in self.noted]:
            raise UserError(
                f"cannot resume with other settings: {'; '.join(refused)}. Restore them, or "
                f"{otherwise}"
            )
        for change in changes.values():
            note(change)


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
