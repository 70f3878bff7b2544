"""Notices when a run's steps learn nothing, and says why."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_engine.runs import read_metrics

_log = logging.getLogger(__name__)

_EARLY = 3  # After this many such steps in a row, the run says so.


class IdleSteps:
    def __init__(self, description: Mapping[str, Any]) -> None:
        self.throughout = False
        """Whether the run has ended, and none of its steps learnt anything."""
        self._description, self._warned = description, False
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_EARLY)

    def add(self, metrics: Mapping[str, Any]) -> None:
        self._recent.append(metrics)
        due = len(self._recent) == _EARLY and not self._warned
        if due and (why := _why_idle(self._recent, self._description)):
            self._warned = True
            _log.warning("the last %d steps learnt nothing, since %s", _EARLY, why)

    def conclude(self, run: Path) -> None:
        why = _why_idle(self._recent, self._description)  # This spares most runs reading their log.
        why = why and _why_idle(read_metrics(run), self._description)
        self.throughout = bool(why)
        if why:
            _log.warning("nothing was learnt in this run, since %s", why)


def _why_idle(lines: Sequence[Mapping[str, Any]], description: Mapping[str, Any]) -> str | None:
    """Why none of these lines of metrics is of a step that learnt anything, or None if one is."""
    config = description["config"]
    # With a baseline from the group, equal rewards give advantages of 0. A KL term then only
    # pulls the model back to where it was.
    by_group = config.get("baseline", "none") != "none" and not any(description["custom"].values())
    only_rewards = by_group and not config["entropy_coef"]

    def is_flat(line: Mapping[str, Any]) -> bool:
        return line.get("flat_groups") == 1 and (only_rewards or line.get("grad_norm") == 0)

    if not lines or not all(is_flat(x) or 0 in (x.get("grad_norm"), x.get("lr")) for x in lines):
        return None
    if all(map(is_flat, lines)):
        return (
            "the groups were all flat: the completions of each prompt had equal rewards, so none "
            "was preferred. See samples.jsonl for whether the reward is right, and whether the "
            "prompts are too hard or too easy, or max_new_tokens too low"
        )
    return "the learning rate was 0" if lines[-1].get("lr") == 0 else "the gradient was 0"
